"""Tells a flip, a discrete result that changed on a near tie, from a wrong choice."""

import math
from typing import Any, NamedTuple

import numpy as np

from probe import op_facts
from probe.analysis import wording
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.state import Candidate, Flip
from probe.analysis.dataflow import Dataflow, Slot
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN
from probe.records import DECISIONS_KEPT, Array
from probe.store.schema import NONE

_FEW_FLIPS = 8  # a summary cannot tell this many from chance, however exact the inputs
_UNLIKELY = 0.01  # where fewer flips than this are to be expected, several take exact ties, or a fault
_UNLIKELY_DRAW = 3e-4  # the same for a single draw, of which a run makes thousands
_REPEATED = -3e38  # a margin below this marks an index that was given twice
_PICKS_ONE = ("argmax", "argmin", "max", "min")
_TIE_DENSITY = 30  # choices that flip, for each unit of relative error; about 5 for the maximum of normal values


class Decision(NamedTuple):
    """One slice of an argmax, a top-k, a sort or a draw, or one element of a comparison."""

    margin: float  # the lead of what was chosen; negative for a wrong choice, and NaN for a draw
    chosen: int | None  # the first index


class Change(NamedTuple):
    """A decision that the two runs took differently."""

    place: int
    target: int
    golden: int
    margin: float  # the larger of the two runs'


def decisions(flow: Dataflow, record: int) -> dict[int, Decision]:
    """The closest decisions of a call, by their place in it. Empty if the dump has none."""
    if record == NONE or not flow.traits(record) & {"chooses", "compares"}:
        return {}
    with flow.trace.reader.opened():
        arrays = {name: read().tolist() for name, read in flow.trace.attachments(record).items()}
    count = max(map(len, arrays.values()), default=0)
    margins, chosen = arrays.get("margins", [math.nan] * count), arrays.get("chosen", [None] * count)
    return dict(zip(arrays.get("places", range(count)), map(Decision, margins, chosen), strict=False))


def changes(d: Distances, record: int) -> list[Change]:
    """Those that both runs have kept. A dump without decisions shows only a choice that is the op's whole result."""
    partner = int(d.golden_of[record])
    ours, theirs = decisions(d.target, record), decisions(d.golden, partner)
    if not (ours and theirs):
        ours, theirs = _only_choice(d.target, record), _only_choice(d.golden, partner)
    return [
        Change(place, one.chosen, other.chosen, max(one.margin, other.margin))
        for place, one in sorted(ours.items())
        if (other := theirs.get(place)) and one.chosen is not None and other.chosen not in (None, one.chosen)
    ]


def _only_choice(flow: Dataflow, record: int) -> dict[int, Decision]:
    for slot in flow.outputs(record) if record != NONE else ():
        if slot.layout.size == 1 and not flow.roundoff[slot.row] and (summary := flow.summary(slot.row)) is not None:
            return {0: Decision(math.nan, int(summary["max"]))}
    return {}


def facts_of(change: Change) -> dict[str, Any]:
    """For the JSON."""
    margin = None if math.isnan(change.margin) else change.margin
    return {"target": change.target, "golden": change.golden, "margin": margin}


def wrong_choice(expect: Expectations, row: int) -> Candidate | None:
    """If one run's op has passed over a better element of its own input. No noise explains that."""
    record = int(expect.target.owner[row])
    sides = {"target": (expect.target, record), "golden": (expect.golden, int(expect.golden_of[record]))}
    for run, (flow, at) in sides.items():
        wrong = [(one.margin, place) for place, one in decisions(flow, at).items() if one.margin < 0]
        if wrong:
            margin, place = min(wrong)
            count = f"at least {len(wrong)}" if len(wrong) == DECISIONS_KEPT else len(wrong)
            mistake = (
                "repeats an index" if margin < _REPEATED else f"passes over an element that is better by {-margin:.3g}"
            )
            reason = (
                f"it chooses wrongly from its own input, in the {run}, in {count} of its slices; "
                f"in slice {place} it {mistake}"
            )
            return Candidate(record, Cause.COMPUTATION, reason, row, [record])
    return None


def as_flip(
    expect: Expectations, output: Slot, floats: list[Slot], inherited: float, *, has_flipped: bool
) -> Flip | Candidate | None:
    """A flip if near ties explain how a discrete result changed. `inherited` is the relative error of an argument.

    None leaves the op to be judged like any other.
    """
    target, d, record = expect.target, expect.distances, int(expect.target.owner[output.row])
    values = [slot.row for slot in target.outputs(record) if d.roundoff[slot.row] and slot != output]
    if "quantises" in target.traits(record):
        values = []  # its other output is a scale, and not the elements that it chose
    passed_on = d.error[floats[0].row] * np.sqrt(target.size[values] / floats[0].layout.size)
    explained = np.maximum(passed_on, (expect.input_error[record] + expect.floor[values]) * d.norm[values])
    if (d.error[values] > MARGIN * explained).any():
        return None  # `topk` and `sort` show by their values whether they chose equal elements
    # How far the inputs may have moved. `topk` and `sort` may also break an exact tie either way.
    rows = [slot.row for slot in floats]
    moved = inherited + max(d.relative[rows] + np.where(bool(values) | ~d.same_bits[rows], expect.floor[rows], 0.0))
    if not moved:
        return None
    margin = _margin_of_change(d, record, output)
    if margin is None:
        return _by_count(expect, output, floats, moved, is_ranking=bool(values))
    noise = moved * max(_magnitude(d, row) for row in rows)
    if margin > MARGIN * noise and not has_flipped:  # an earlier flip puts its error into a few elements
        reason = (
            f"it chooses otherwise than the golden, and not on a near tie: the margin is {margin:.3g}, "
            f"{wording.times(margin / noise)} the noise of its input, so a few elements of that are far off"
        )
        return Candidate(record, Cause.AMPLIFICATION, reason, output.row)
    if "chooses" in target.traits(record) and margin >= 0:  # its margins have checked it against its own input
        return Flip(is_reported=True)
    return _by_count(expect, output, floats, moved, is_ranking=bool(values))


def _margin_of_change(d: Distances, record: int, output: Slot) -> float | None:
    """At least one decision that changed had this margin or more, in one of the runs. None if that is unknown."""
    sides = decisions(d.target, record), decisions(d.golden, int(d.golden_of[record]))
    margins = [sorted(one.margin for one in side.values()) for side in sides]
    if not all(margins) or math.isnan(margins[0][0]):
        return None
    # If n elements of a comparison changed, the widest of them is at least the nth closest. A sketch may overcount.
    changed = int(d.error[output.row] ** 2 / 2) if output.layout.dtype == "bool" else 1
    closest = [side[min(max(changed, 1), len(side)) - 1] for side in margins]
    if op_facts.base_name(d.target.op(record)) in _PICKS_ONE:
        closest += [change.margin for change in changes(d, record)]
    return max(closest)


def _magnitude(d: Distances, row: int) -> float:
    """That of the largest elements, whose errors are the largest too. A mask's fill does not count."""
    summary = d.target.summary(row)
    assert summary is not None
    ends: Array = np.abs([summary["max"], summary["min"]])
    return float(max(ends[ends <= d.norm[row] * 1.01].max(initial=0.0), d.norm[row] / math.sqrt(d.target.size[row])))


def _by_count(expect: Expectations, output: Slot, floats: list[Slot], moved: float, *, is_ranking: bool) -> Flip | None:
    """Without margins: whether no more elements changed than near ties are likely to allow."""
    target, d, size = expect.target, expect.distances, output.layout.size
    record, is_bool = int(target.owner[output.row]), output.layout.dtype == "bool"
    chosen_from, result = (expect.operand(slot, "float64") for slot in (floats[0], output))
    # The squared error over that of one changed choice counts the changes.
    step = 1.0 if is_bool else max(2 * result.spread**2, 1e-3 * result.rms**2, 1e-30)
    rivals = output.layout.shape[-1] if output.layout.shape and (is_ranking or "argsort" in target.op(record)) else 1
    crowding = chosen_from.rms / chosen_from.spread if chosen_from.norm else 1.0
    changed, likely = min(d.error[output.row] ** 2 / step, size), _TIE_DENSITY * moved * crowding * rivals * size
    if changed > _FEW_FLIPS + likely:
        return None
    name, is_random = target.trace.name(record), target.is_random(record)
    if is_random and likely < _UNLIKELY_DRAW:
        return Flip(True, f"{name} draws otherwise from all but equal inputs, so its generator may be in another state")
    is_replayed = target.has_values[[slot.row for slot in floats]].all() and not is_random
    if likely < _UNLIKELY and changed > 1 and not (is_replayed or is_bool or is_ranking):
        return Flip(True, f"only a replay (--task tensor) can tell whether {name} differs just in its ties")
    return Flip(is_reported=True)
