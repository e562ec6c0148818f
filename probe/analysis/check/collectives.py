"""The half of `check` that needs all ranks: pairs their collectives, and verifies what each gave its ranks."""

import collections
import dataclasses
import math
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from probe.analysis import estimates, wording
from probe.analysis.check.hangs import HangFinder, parts_match
from probe.analysis.check.parts import REDUCTIONS, Part, is_flat
from probe.analysis.check.replicas import RankParameters, Replicas
from probe.analysis.collectives import CallKey
from probe.analysis.jobs import Workers
from probe.analysis.replay.outcome import Outcome
from probe.analysis.result import Suspect
from probe.dtypes import FORMATS, roundoff
from probe.errors import as_ranges
from probe.records import Array, Layout
from probe.store.dump import Dump

LISTED_PER_OP = 50  # one faulty kernel fails on every call; beyond this many, its failures are only counted
_MISFIT = Outcome("not_checked", "it is a collective that the ranks entered in different ways")


class CrossRankCheck:
    """Is given each file's parts, a step at a time. Pairs them across ranks, and looks for hangs and wrong results."""

    def __init__(self, dump: Dump, workers: Workers) -> None:
        self.suspects: list[tuple[int, Suspect]] = []  # each with its position in its step
        self.replicas = Replicas()
        self.paired = self.failed = 0  # calls
        self._dump, self._workers = dump, workers
        self._hangs = HangFinder(dump)
        self._open: dict[CallKey, list[Part]] = collections.defaultdict(list)
        self._parameters: list[RankParameters] = []
        self._failures: collections.Counter[str] = collections.Counter()

    def add(self, parts: Sequence[Part], parameters: RankParameters | None) -> None:
        self._hangs.follow(parts)
        if parameters is not None:
            self._parameters.append(parameters)
        for part in parts:
            self._open[part.collective.key].append(part)

    def end_step(self, step: int, *, is_last: bool) -> Iterator[tuple[Part, Outcome]]:
        """Judges the step's calls. One that lacks a rank stays open for one more step, in which that may make it."""
        calls = []
        for key, parts in list(self._open.items()):
            group = parts[0].collective.group
            if is_last or len(parts) >= len(group) or parts[0].collective.step < step:
                del self._open[key]
                calls.append(call := sorted(parts, key=lambda part: group.index(part.rank)))
                self._hangs.add(key, call)
                if len(call) > 1:
                    self.paired += 1
        yield from self._verify(calls)
        self.suspects += self.replicas.suspects(self._parameters)
        self._parameters = []
        if is_last:
            self.suspects += self._hangs.suspects()

    def _verify(self, calls: list[list[Part]]) -> Iterator[tuple[Part, Outcome]]:
        light, heavy = list[list[Part]](), list[list[Part]]()
        for call in calls:
            if parts_match(call) and len({part.rank for part in call}) == len(call):
                (heavy if reads_values(call) else light).append(call)
            else:
                yield from ((part, _MISFIT) for part in call if part.collective.receives)
        verified = [*map(verify, light), *self._workers.map(verify, heavy, "Verifying")]
        for call, outcomes in zip(light + heavy, verified, strict=True):
            judged = [(part, outcomes[part.rank]) for part in call if part.rank in outcomes]
            if failures := [(part, outcome) for part, outcome in judged if outcome.status == "failed"]:
                self._report(failures)
            yield from judged

    def _report(self, failures: list[tuple[Part, Outcome]]) -> None:
        """Adds one suspect for a call, on the rank that fared worst."""
        part, outcome = max(failures, key=lambda failure: failure[1].error)
        self.failed += 1
        self._failures[part.collective.op] += 1
        if self._failures[part.collective.op] > LISTED_PER_OP:
            return
        ranks = sorted(failed.rank for failed, _ in failures)
        reason = f"{outcome.reason} (on rank {as_ranges(ranks)})" if len(ranks) > 1 else outcome.reason
        command = shlex.join(["msprobe", "show", str(self._dump.path), part.place.name, "--step", str(part.place.step)])
        evidence = {"method": "collective", "ranks": ranks, "error": outcome.error, "explained": outcome.explained}
        suspect = dataclasses.replace(part.place, reason=reason, command=command, evidence=evidence)
        self.suspects.append((part.collective.record, suspect))


# ---- what a collective gave each rank, against what all ranks gave it ----

Outcomes = dict[int, Outcome]  # by rank

_PASSED = Outcome("passed", "it is what the ranks' inputs give")
_BY_TOTALS = dataclasses.replace(_PASSED, remark="collective records were checked only by totals; tensors show more")
_LACKS_RANKS = Outcome("not_checked", "it is a collective, and another rank's part in it was not recorded")
_LACKS_RESULT = Outcome("not_checked", "it is a collective whose inputs or result were not recorded")
_NEEDS_VALUES = Outcome("not_checked", "it is a collective that statistics cannot verify")
_UNKNOWN = Outcome("not_checked", "it is a collective whose arithmetic is not known")

_SUMMARY_NOISE = 64 * 2.0**-24  # sketches, sums and norms are accumulated in float32, a tile at a time
_SKETCH_SPREAD = 1.5  # a distance of sketches is within 0.76 to 1.24 of the true one
_FOLDS: dict[str | None, Any] = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def reads_values(parts: Sequence[Part]) -> bool:
    """Whether verifying it means reading tensors, which is worth a worker."""
    sides = (side for part in parts for side in (part.sent, part.received))
    return parts[0].collective.pattern in REDUCTIONS and all(side.blobs is not None for side in sides)


def verify(parts: Sequence[Part]) -> Outcomes:
    """An outcome for each rank that received something. The parts must match, and be in the group's order."""
    collective, receivers = parts[0].collective, [part for part in parts if part.collective.receives]
    senders = [part for part in parts if part.collective.sends]
    outcomes = {part.rank: _LACKS_RESULT for part in receivers}
    receivers = [part for part in receivers if part.received.summaries is not None]
    if not receivers:
        return outcomes
    if not set(collective.senders) <= {part.rank for part in parts}:
        outcomes |= {part.rank: _LACKS_RANKS for part in receivers}
    elif len(senders) == len(collective.senders) and all(part.sent.summaries is not None for part in senders):
        with np.errstate(all="ignore"):
            outcomes |= (_reduction if collective.pattern in REDUCTIONS else _move)(senders, receivers)
    if collective.pattern in ("all_reduce", "all_gather", "broadcast"):
        outcomes |= _unequal_results(receivers, outcomes)
    return outcomes


def _unequal_results(receivers: list[Part], outcomes: Outcomes) -> Outcomes:
    """Every rank must get the same bits, which needs none of the inputs."""
    ranks_by_result: dict[bytes, list[int]] = collections.defaultdict(list)
    for part in receivers:
        assert part.received.summaries is not None
        ranks_by_result[part.received.summaries["digest"].tobytes()].append(part.rank)
    if any(outcomes[part.rank].status == "failed" for part in receivers):
        return {}
    usual = max(ranks_by_result.values(), key=len)
    reason = f"its result is not the same as on rank {as_ranges(sorted(usual))}, as every rank's must be"
    odd = [rank for ranks in ranks_by_result.values() if ranks is not usual for rank in ranks]
    return dict.fromkeys(odd, Outcome("failed", reason))


# ---- collectives that only move data ----


def _move(senders: list[Part], receivers: list[Part]) -> Outcomes:
    if any(part.digests is None for part in (*senders, *receivers)):
        return _moved_totals(senders, receivers)
    collective = senders[0].collective
    sent = np.array([part.digests[0] for part in senders if part.digests])  # by sender, then piece
    outcomes = {}
    for part in receivers:
        assert part.digests is not None
        is_personal = collective.pattern in ("scatter", "all_to_all")
        expected = sent[:, collective.group.index(part.rank), None] if is_personal else sent
        got = part.digests[1]
        # `all_gather_coalesced` alone lists its results by rank first, and not by tensor.
        is_by_rank = part.collective.op == "all_gather_coalesced" and not is_flat(collective)
        got = got.reshape(len(senders), -1) if is_by_rank else got.reshape(-1, len(senders)).T
        wrong = [senders[at].rank for at in np.flatnonzero((got != expected).any(axis=1))]
        reason = f"what it received is not what rank {as_ranges(sorted(wrong))} sent"
        outcomes[part.rank] = Outcome("failed", reason, error=math.inf) if wrong else _PASSED
    return outcomes


def _moved_totals(senders: list[Part], receivers: list[Part]) -> Outcomes:
    """A sketch depends on where its elements lie, so only what the order does not change is left."""
    gathers = senders[0].collective.pattern in ("all_gather", "gather")
    if not gathers and len(receivers) < len(senders):
        return {part.rank: _LACKS_RESULT for part in receivers}
    sent, outcomes = _totals([part.sent for part in senders]), Outcomes()
    # After a gather each rank holds all that was sent. Otherwise the receivers hold it between them.
    holders = [[part] for part in receivers] if gathers else [receivers]
    for sharing in holders:
        got = _totals([part.received for part in sharing])
        noise = _SUMMARY_NOISE * sent["norm"] * np.array([1, math.sqrt(sent["size"])])
        is_right = all(got[name] == sent[name] for name in ("max", "min", "odd"))
        is_right &= not (np.abs([got[name] - sent[name] for name in ("norm", "sum")]) > noise).any()
        figures = ", ".join(f"{name} {got[name]:.6g} for {sent[name]:.6g}" for name in ("norm", "sum", "max", "min"))
        failure = Outcome("failed", f"the elements received are not those that were sent: {figures}", error=math.inf)
        outcomes |= {part.rank: _BY_TOTALS if is_right else failure for part in sharing}
    return outcomes


def _totals(sides: Sequence[Any]) -> dict[str, float]:
    summaries = np.concatenate([side.summaries for side in sides])
    sizes = np.array([_real_size(layout) for side in sides for layout in side.layouts])
    odd = summaries["nan_count"] + summaries["inf_count"]
    return {
        "size": float(sizes.sum()),
        "odd": float(odd.sum()),
        "max": float(np.fmax.reduce(summaries["max"], initial=-math.inf)),
        "min": float(np.fmin.reduce(summaries["min"], initial=math.inf)),
        "norm": float(np.hypot.reduce(summaries["norm"])),
        "sum": float(np.nansum(summaries["mean"] * (sizes - odd))),
    }


def _real_size(layout: Layout) -> int:
    return layout.size * (2 if layout.value_dtype.startswith("complex") else 1)


# ---- reductions ----


def _reduction(senders: list[Part], receivers: list[Part]) -> Outcomes:
    collective = senders[0].collective
    if collective.reduce not in _FOLDS or senders[0].sent.layouts[0].storage != "strided":
        return {part.rank: _UNKNOWN for part in receivers}
    by_tensor = _from_values if reads_values([*senders, *receivers]) else _from_summaries
    one_each = collective.pattern == "reduce_scatter" and not is_flat(collective)  # its k-th input is for the k-th rank
    outcomes: dict[int, list[Outcome]] = collections.defaultdict(list)
    for index in range(len(senders[0].sent.layouts)):
        takers = [part for part in receivers if not one_each or part.rank == collective.group[index]]
        for rank, outcome in by_tensor(senders, index, takers, 0 if one_each else index).items():
            outcomes[rank].append(outcome)
    severity = {"failed": 2, "not_checked": 1, "passed": 0}
    return {rank: max(found, key=lambda one: (severity[one.status], one.error)) for rank, found in outcomes.items()}


def _from_values(senders: list[Part], index: int, receivers: list[Part], slot: int) -> Outcomes:
    """Holds one rank's tensor at a time. The bound on each element holds for any order of summation."""
    collective, dtype = senders[0].collective, senders[0].sent.layouts[index].value_dtype
    fold, rounds = _FOLDS[collective.reduce], dtype in FORMATS and collective.reduce not in ("max", "min")
    if collective.reduce == "avg" and not rounds:
        return {part.rank: _UNKNOWN for part in receivers}
    expected = magnitude = np.zeros(0)
    for count, part in enumerate(senders):
        values = _widened(part.sent.values(part.reader, index), dtype)
        expected = fold(expected, values) if count else values
        magnitude = (fold(magnitude, np.abs(values)) if count else np.abs(values)) if rounds else magnitude
    # Where a partial sum may overflow, or backends differ on NaN, any result is left to `overflow_check`.
    is_open = ~(magnitude <= FORMATS[dtype].largest) if rounds else expected != expected
    divisor = len(senders) if collective.reduce == "avg" else 1
    allowed = np.zeros(expected.size)
    if rounds:
        expected = expected / divisor
        allowed = len(senders) * (roundoff(dtype) * magnitude / divisor + FORMATS[dtype].smallest) * 1.01
    outcomes = {}
    for part in receivers:
        got = _widened(part.received.values(part.reader, slot), dtype)
        start = collective.group.index(part.rank) * got.size if got.size < expected.size else 0
        own = slice(start, start + got.size)
        got, want, limit = (values[~is_open[own]] for values in (got, expected[own], allowed[own]))
        error = np.where(got == want, 0.0, np.abs(got.astype(np.result_type(got, 0.0)) - want))
        is_right = bool(((got == want) | (error < limit)).all())
        scale = float(np.linalg.norm(want[np.isfinite(want)].astype(error.dtype, copy=False) if not rounds else want))
        figures = (float(np.linalg.norm(values)) / (scale or 1) for values in (error, limit))
        outcomes[part.rank] = _reduction_outcome(senders, dtype, is_right, *figures)
    return outcomes


def _widened(values: Array, dtype: str) -> Array:
    """Integers stay as they are, so that they wrap as they did."""
    flat = values.reshape(-1)
    if dtype not in FORMATS:
        return flat
    return (flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat).astype(np.float64)


def _from_summaries(senders: list[Part], index: int, receivers: list[Part], slot: int) -> Outcomes:
    collective, layout, count = senders[0].collective, senders[0].sent.layouts[index], len(senders)
    sent = np.array([part.sent.summaries[index] for part in senders if part.sent.summaries is not None])
    got = {part.rank: part.received.summaries[slot] for part in receivers if part.received.summaries is not None}
    dtype, size, is_cut = layout.value_dtype, _real_size(layout), is_flat(collective)
    if not size:
        return dict.fromkeys(got, _PASSED)
    if collective.reduce in ("max", "min") and not is_cut and not (sent["nan_count"] + sent["inf_count"]).any():
        extreme = _FOLDS[collective.reduce].reduce(sent[collective.reduce])
        reason = f"its result is not the {collective.reduce} of the inputs, which reaches {extreme:.6g}"
        passed, failed = _PASSED if size == 1 else _BY_TOTALS, Outcome("failed", reason, error=math.inf)
        return {rank: passed if result[collective.reduce] == extreme else failed for rank, result in got.items()}
    is_linear = collective.reduce == "sum" or (collective.reduce == "avg" and dtype in FORMATS)
    if not is_linear or not _stays_ordinary(sent, dtype) or (is_cut and len(got) < count):
        return dict.fromkeys(got, _NEEDS_VALUES)
    divisor = count if collective.reduce == "avg" else 1
    roundings = min(count - 1, 2 * math.sqrt(count))  # they are independent, so add in squares
    if divisor > 1:
        roundings += 1
    allowed = (_SKETCH_SPREAD * roundings * roundoff(dtype) + _SUMMARY_NOISE) * sent["norm"].sum() / divisor
    allowed += count * math.sqrt(size) * (FORMATS[dtype].smallest if dtype in FORMATS else 0) + 2.0**-120
    if is_cut:  # each rank's piece has moved to the start of its tensor, so its sketch is another
        scale = float(np.hypot.reduce([result["norm"] for result in got.values()])) or 1
        total = sum(result["mean"] for result in got.values()) / count
        error = abs(total - sent["mean"].sum() / divisor) * math.sqrt(size)  # at most the norm of the error
        outcome = _reduction_outcome(senders, dtype, error <= allowed, error / scale, allowed / scale)
        return dict.fromkeys(got, _BY_TOTALS if outcome.status == "passed" else outcome)
    expected = sent["sketch"].sum(axis=0, dtype=np.float64) / divisor
    scale, outcomes = estimates.sketch_norm(expected) or 1, {}
    for rank, result in got.items():
        is_finite = not result["nan_count"] + result["inf_count"]
        error = estimates.sketch_norm(result["sketch"] - expected) if is_finite else math.inf
        outcomes[rank] = _reduction_outcome(senders, dtype, error <= allowed, error / scale, allowed / scale)
    return outcomes


def _stays_ordinary(sent: Array, dtype: str) -> bool:
    """Whether every element and every partial sum is in its sketch."""
    if (sent["nan_count"] + sent["inf_count"] + sent["extreme_count"]).any() or dtype == "bool":
        return False
    largest = min(FORMATS[dtype].largest * 0.9, 2.0**55) if dtype in FORMATS else min(np.iinfo(dtype).max, 2.0**55)
    return bool(np.maximum(sent["max"], -sent["min"]).sum() <= largest)


def _reduction_outcome(senders: list[Part], dtype: str, is_right: bool, error: float, allowed: float) -> Outcome:
    error = math.inf if math.isnan(error) else error
    if is_right:
        return dataclasses.replace(_PASSED, error=error, explained=allowed)
    what = f"the {senders[0].collective.reduce} of the inputs of all {len(senders):,} ranks"
    reason = f"its result differs from {what} by {error:.1e}"
    if math.isinf(error):
        reason = f"its result has NaN or Inf, and {what} has not"
    elif error > allowed > 0 and dtype in FORMATS:
        reason += f", {wording.times(error / allowed)} what {dtype} rounding explains"
    elif allowed:
        reason += f", and in some elements by more than {dtype} rounding explains"
    return Outcome("failed", reason, error=error, explained=allowed)
