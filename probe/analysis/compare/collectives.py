"""How far off one rank's part in each collective is, and whether the parts of all ranks explain its result."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probe.analysis import wording
from probe.analysis.collectives import CollectiveRecord, rows_of_dry_runs
from probe.analysis.compare.distances import Distances, difference, scaling_hint
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.shards.fits import Join
from probe.analysis.compare.state import Candidate, Context, FromOtherRanks, History, WrongResult
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNSEEN_GAIN
from probe.errors import as_ranges
from probe.records import Flag
from probe.store.schema import NONE

_EXPLAINS_ANYTHING = 0.5  # if what a rank sent is further off than this, the result is not judged
_UNSEEN_DEPTH = 4  # how many roundings of its own a rank that was not compared may have added


class JointError(NamedTuple):
    """The error of several tensors taken as one. It is NaN if they were not compared."""

    error: float
    norm: float
    floor: float  # the relative error of storing and summarising them

    @property
    def is_discontinuous(self) -> bool:
        """Whether they differ in indices, counts or shape."""
        return math.isinf(self.error) or (self.error > 0 and not self.floor)


class CollectiveErrors(NamedTuple):
    """How far off what one rank sent and received in one collective is."""

    collective: CollectiveRecord
    sent: JointError | None
    received: JointError | None
    used_at: int  # the first record that reads the result, which for an asynchronous call comes much later
    noise: float  # the relative error that this rank had reached
    shift: int | None  # the number of the golden's call that it matches, less its own


def without_unwritten_buffers(distances: Distances, collectives: Sequence[CollectiveRecord]) -> Distances:
    """Leaves out what a buffer held before it was received into, and outputs that this rank was not sent."""
    target, is_garbage = distances.target, np.zeros(len(distances.error), bool)
    if any(collective.is_message for collective in collectives):
        is_garbage = rows_of_dry_runs(target) & ~distances.same_bits
    for collective in collectives:
        record, kept = target.records[collective.record], {*collective.sends, *collective.receives}
        is_garbage[[row for row in range(record["first_input"], record["end"]) if row not in kept]] = True
    return distances.ignoring(is_garbage)


def context_for_blame(
    expect: Expectations, collectives: Sequence[CollectiveRecord], history: History, others: FromOtherRanks
) -> Context:
    """Says which rows of this rank cannot be judged without the other ranks."""
    target, d = expect.target, expect.distances
    is_collective = np.zeros(len(target.parent), bool)
    is_collective[[collective.record for collective in collectives]] = True
    # A collective's result is judged with all its ranks. DDP fills its buckets unseen, and shows them again later.
    exempt = d.is_exempt | (is_collective[target.forward[target.owner]] & target.is_output)
    exempt[[row for collective in collectives if collective.is_bucket for row in collective.sends]] = True
    shared = d.join != Join.OWN
    if target.trace.header.is_multi_rank:
        # An op of this rank alone can be judged whatever reached it. A DTensor's op may call collectives itself.
        is_local = np.append(target.is_leaf_op & ~target.flagged(Flag.OPAQUE), False)
        is_local[target.parent[is_collective]] = False
        shared |= ~(is_local[target.owner] & target.is_output)
    candidates = tuple(_as_candidate(wrong, expect) for wrong in others.wrong_results)
    return Context(history, exempt, shared, others.reached, candidates)


def collective_errors(expect: Expectations, collectives: Sequence[CollectiveRecord]) -> list[CollectiveErrors]:
    target, found = expect.target, []
    for collective in collectives:
        if collective.sends or collective.receives:
            uses = (int(target.owner[use]) for row in collective.receives for use in target.uses(row))
            used_at = max(collective.record, min(uses, default=NONE))
            noise = expect.noise_before(int(target.records["first_input"][collective.record]), with_gradients=True)
            sent, received = (_joint_error(expect, collective.sends), _joint_error(expect, collective.receives))
            is_paired = expect.golden_of[collective.record] != NONE
            if (
                sent
                and is_paired
                and collective.pattern == "all_to_all"
                and expect.differing_arguments(collective.record)
            ):
                sent = sent._replace(error=math.inf)  # how much goes where was worked out from earlier results
            found.append(CollectiveErrors(collective, sent, received, used_at, noise, _shift(expect, collective)))
    return found


def _shift(expect: Expectations, collective: CollectiveRecord) -> int | None:
    golden, partner = expect.golden, int(expect.golden_of[collective.record])
    number = None if partner == NONE else golden.trace.detail(int(golden.records["detail"][partner])).get("sequence")
    return None if number is None else number - collective.sequence


def _out_of_step(parts: Sequence[CollectiveErrors]) -> dict[int, int]:
    """The ranks that bring to a call what belongs to another, each with the number of calls that it is ahead."""
    shifts = {part.collective.rank: part.shift for part in parts if part.shift is not None}
    counts = collections.Counter(shifts.values())
    usual = min(counts, key=lambda shift: (-counts[shift], abs(shift)), default=0)
    return {rank: shift - usual for rank, shift in shifts.items() if shift != usual}


def _joint_error(expect: Expectations, rows: Sequence[int]) -> JointError | None:
    d, at = expect.distances, list(rows)
    return JointError(math.hypot(*d.error[at]), math.hypot(*d.norm[at]), float(expect.floor[at].max())) if at else None


def wrong_result(parts: Sequence[CollectiveErrors], *, bitwise: bool) -> WrongResult | None:
    """Judges one collective by the parts of all its ranks. The first rank with a wrong result stands for them all."""
    found = _differing_results(parts)
    ranks = sorted(rank for rank, one in found.items() if (not one.input_error if bitwise else one.excess > MARGIN))
    if not ranks:
        return None
    ahead = _out_of_step(parts)
    ranks.sort(key=lambda rank: rank not in ahead)
    first, compared = found[ranks[0]], {part.collective.rank for part in parts if part.sent is not None}
    excess, uncompared = math.inf if bitwise else first.excess, tuple(sorted({*parts[0].collective.senders} - compared))
    return WrongResult(first.record, excess, first.input_error, tuple(ranks), uncompared, ahead.get(ranks[0], 0))


def _differing_results(parts: Sequence[CollectiveErrors]) -> dict[int, WrongResult]:
    """For each rank that received a differing result of one collective, how that compares with what was sent."""
    collective, sent = parts[0].collective, [part.sent for part in parts if part.sent is not None]
    if any(not one.error <= _EXPLAINS_ANYTHING * one.norm for one in sent):
        return {}  # anything may follow
    senders = len(collective.senders)
    worst = max((one.error / one.norm for one in sent if one.norm), default=0.0)
    errors = [one.error + one.floor * one.norm for one in sent]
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


def _as_candidate(wrong: WrongResult, expect: Expectations) -> Candidate:
    target, d, record = expect.target, expect.distances, wrong.record
    row = max((slot.row for slot in target.outputs(record)), key=lambda at: np.nan_to_num(d.error[at], nan=-1.0))
    result = f"{wording.tensor_name(target, row)} {difference(d, row)}"
    evidence: dict[str, object] = {"input_error": wrong.input_error}
    if len(wrong.ranks) > 1:
        result += f" on rank {as_ranges(sorted(wrong.ranks))}"
        evidence["ranks"] = sorted(wrong.ranks)
    if wrong.ahead:
        did = "skipped a collective" if wrong.ahead > 0 else "made a collective too many"
        reason = f"this rank {did}, so its part here is paired with another call of the other ranks; {result}"
        return Candidate(record, Cause.ARGUMENT, reason, row, evidence=evidence)
    if wrong.uncompared:
        origin = f"it came from rank {as_ranges(wrong.uncompared)}, whose part in this call was not compared"
        return Candidate(record, Cause.INPUT_DATA, f"{origin}: {result}", row, evidence=evidence)
    closeness = f"({wrong.input_error:.0e})" if wrong.input_error else "bit for bit"
    reason = f"the inputs of every rank agree {closeness}; {result}"
    if arguments := _differing_settings(expect, record):
        reason = f"{wording.differing_arguments(arguments)}; {reason}"
        return Candidate(record, Cause.ARGUMENT, reason, row, evidence=evidence)
    if math.isfinite(wrong.excess):
        reason += f", {wording.times(wrong.excess)} what they and {expect.dtype(record)} rounding explain"
    return Candidate(record, Cause.COMPUTATION, reason + scaling_hint(d, record, row), row, evidence=evidence)


def _differing_settings(expect: Expectations, record: int) -> dict[str, tuple[object, object]]:
    sides = ((expect.target, record), (expect.golden, int(expect.golden_of[record])))
    ours, theirs = (flow.trace.detail(int(flow.records["detail"][at])) for flow, at in sides)
    pairs = {key: (ours.get(key), theirs.get(key)) for key in ("reduce", "root", "peer", "group")}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
