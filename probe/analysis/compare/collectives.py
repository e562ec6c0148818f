"""How far off one rank's part in each collective is, and whether the parts of all ranks explain its result."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probe.analysis import wording
from probe.analysis.collectives import CollectiveRecord, rows_of_dry_runs
from probe.analysis.compare.distances import Distances, difference, scaling_hint
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.state import Candidate, WrongResult
from probe.analysis.result import Cause
from probe.analysis.tolerances import UNSEEN_GAIN
from probe.store.dump import as_ranges
from probe.store.schema import NONE

_UNRELATED = 0.5  # a relative error at which inputs no longer agree in any sense
_UNSEEN_DEPTH = 4  # how many roundings of its own a rank that was not compared may have added


class JointError(NamedTuple):
    """Some tensors, taken as one. The error is NaN if they were not compared."""

    error: float
    norm: float
    floor: float  # the relative error of storing and summarising them

    @property
    def is_discontinuous(self) -> bool:
        """Whether they differ in indices, counts or shape."""
        return math.isinf(self.error) or (self.error > 0 and not self.floor)


class CollectiveErrors(NamedTuple):
    collective: CollectiveRecord
    sent: JointError | None
    received: JointError | None
    used_at: int  # the first record that reads the result, which for an asynchronous call comes much later
    noise: float  # the relative error that this rank had reached
    shift: int | None  # the number of the golden's call that it matches, less its own


def ignore_garbage(distances: Distances, collectives: Sequence[CollectiveRecord]) -> None:
    """What a buffer held before it was received into is no more than chance, as is a result that is not delivered."""
    target, is_garbage = distances.target, np.zeros(len(distances.error), bool)
    if any(collective.is_message for collective in collectives):
        is_garbage = rows_of_dry_runs(target) & ~distances.same_bits
    for collective in collectives:
        record, kept = target.records[collective.record], {*collective.sends, *collective.receives}
        is_garbage[[row for row in range(record["first_input"], record["end"]) if row not in kept]] = True
    distances.is_ignored |= is_garbage
    distances.error[is_garbage] = distances.relative[is_garbage] = np.nan


def collective_errors(expectations: Expectations, collectives: Sequence[CollectiveRecord]) -> list[CollectiveErrors]:
    target, found = expectations.target, []
    for collective in collectives:
        if collective.sends or collective.receives:
            uses = (int(target.owner[use]) for row in collective.receives for use in target.uses(row))
            used_at = max(collective.record, min(uses, default=NONE))
            noise = expectations.noise_before(
                int(target.records["first_input"][collective.record]), with_gradients=True
            )
            sent, received = (
                _joint_error(expectations, collective.sends),
                _joint_error(expectations, collective.receives),
            )
            is_paired = expectations.golden_of[collective.record] != NONE
            if (
                sent
                and is_paired
                and collective.pattern == "all_to_all"
                and expectations.differing_arguments(collective.record)
            ):
                sent = sent._replace(error=math.inf)  # how much goes where was worked out from earlier results
            found.append(CollectiveErrors(collective, sent, received, used_at, noise, _shift(expectations, collective)))
    return found


def _shift(expectations: Expectations, collective: CollectiveRecord) -> int | None:
    golden, partner = expectations.golden, int(expectations.golden_of[collective.record])
    number = None if partner == NONE else golden.trace.detail(int(golden.records["detail"][partner])).get("sequence")
    return None if number is None else number - collective.sequence


def out_of_step(parts: Sequence[CollectiveErrors]) -> dict[int, int]:
    """The ranks that bring to a call what belongs to another, each with the number of calls that it is ahead."""
    shifts = {part.collective.rank: part.shift for part in parts if part.shift is not None}
    counts = collections.Counter(shifts.values())
    usual = min(counts, key=lambda shift: (-counts[shift], abs(shift)), default=0)
    return {rank: shift - usual for rank, shift in shifts.items() if shift != usual}


def _joint_error(expectations: Expectations, rows: Sequence[int]) -> JointError | None:
    d, at = expectations.distances, list(rows)
    return (
        JointError(math.hypot(*d.error[at]), math.hypot(*d.norm[at]), float(expectations.floor[at].max()))
        if at
        else None
    )


def accusations(parts: Sequence[CollectiveErrors]) -> dict[int, WrongResult]:
    """For each rank that received a differing result of one collective, how that compares with what was sent."""
    collective, sent = parts[0].collective, [part.sent for part in parts if part.sent is not None]
    if any(not load.error <= _UNRELATED * load.norm for load in sent):
        return {}  # anything may follow
    senders = len(collective.senders)
    worst = max((load.error / load.norm for load in sent if load.norm), default=0.0)
    errors = [load.error + load.floor * load.norm for load in sent]
    # In a sum, errors that share a sign add up in full, and so does the rounding of each term.
    passed_on = sum(errors) if collective.reduce in ("sum", "avg", "premul_sum") else math.hypot(*errors)
    passed_on /= senders if collective.reduce == "avg" else 1
    absent = max(senders - len(sent), 0)
    found = {}
    for part in parts:
        if part.received is None or not part.received.error > 0:
            continue
        error, norm, floor = part.received
        expected = passed_on + floor * norm * math.sqrt(senders)
        if collective.reduce in ("product", "prod", "premul_sum"):
            expected += senders * (worst + floor) * norm
        if absent:  # taken to be as noisy as the ranks that were compared
            expected += passed_on * absent / max(len(sent), 1)
            expected += UNSEEN_GAIN * (max(worst, part.noise) + _UNSEEN_DEPTH * floor) * norm
        excess = error / expected if expected else math.inf
        found[part.collective.rank] = WrongResult(part.collective.record, excess, worst)
    return found


def unheard_senders(parts: Sequence[CollectiveErrors]) -> tuple[int, ...]:
    heard = {part.collective.rank for part in parts if part.sent is not None}
    return tuple(sorted({*parts[0].collective.senders} - heard))


def as_candidate(wrong: WrongResult, expectations: Expectations) -> Candidate:
    target, d, record = expectations.target, expectations.distances, wrong.record
    row = max((slot.row for slot in target.outputs(record)), key=lambda at: np.nan_to_num(d.error[at], nan=-1.0))
    result = f"{wording.tensor_name(target, row)} {difference(d, row)}"
    candidate = Candidate(record, Cause.COMPUTATION, "", row, evidence={"input_error": wrong.input_error})
    if len(wrong.ranks) > 1:
        result += f" on rank {as_ranges(sorted(wrong.ranks))}"
        candidate.evidence["ranks"] = sorted(wrong.ranks)
    if wrong.ahead:
        deed = "skipped a collective" if wrong.ahead > 0 else "made a collective too many"
        reason = f"this rank {deed}, so its part here is paired with another call of the other ranks; {result}"
        return dataclasses.replace(candidate, cause=Cause.ARGUMENT, reason=reason)
    if wrong.unheard:
        origin = f"it came from rank {as_ranges(wrong.unheard)}, whose part in this call was not compared"
        return dataclasses.replace(candidate, cause=Cause.INPUT_DATA, reason=f"{origin}: {result}")
    closeness = f"({wrong.input_error:.0e})" if wrong.input_error else "bit for bit"
    reason = f"the inputs of every rank agree {closeness}; {result}"
    if arguments := _differing_settings(expectations, record):
        reason = f"{wording.differing_arguments(arguments)}; {reason}"
        return dataclasses.replace(candidate, cause=Cause.ARGUMENT, reason=reason)
    if math.isfinite(wrong.excess):
        reason += f", {wording.times(wrong.excess)} what they and {expectations.dtype(record)} rounding explain"
    return dataclasses.replace(candidate, reason=reason + scaling_hint(d, record, row))


def _differing_settings(expectations: Expectations, record: int) -> dict[str, tuple[object, object]]:
    sides = ((expectations.target, record), (expectations.golden, int(expectations.golden_of[record])))
    ours, theirs = (flow.trace.detail(int(flow.records["detail"][at])) for flow, at in sides)
    pairs = {key: (ours.get(key), theirs.get(key)) for key in ("reduce", "root", "peer", "group")}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
