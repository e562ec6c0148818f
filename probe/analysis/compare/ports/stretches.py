"""Places a difference: the ops between the last match and the first value that should match and does not."""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from probe import op_facts
from probe.analysis import tolerances, wording
from probe.analysis.compare.ports.matches import Matches
from probe.analysis.compare.ports.values import Source, Values
from probe.analysis.compare.state import Candidate
from probe.analysis.dataflow import MODULE, Dataflow
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNSEEN_GAIN
from probe.forms import Symbol
from probe.store.schema import NONE

_LINES_SHOWN = 3
_LINES_KEPT = 50


class Mismatch(NamedTuple):
    """A value of each run that should be the same, and is not. If only one run goes on to it, the other is NONE."""

    ours: int
    theirs: int
    error: float  # relative
    finding: str  # such as "the output of lm_head differs by 2e-01"


@dataclass(frozen=True)
class Stretch:
    """What one run computed a value from, back to the values that match."""

    matches: Matches
    unproven: list[int]  # in order, up to that value
    reached: list[int]  # the matches

    @classmethod
    def before(cls, matches: Matches, end: int, error: float) -> "Stretch":
        if end == NONE:
            return cls(matches, [], [])
        values, unproven, reached = matches.values, [end], []
        seen = {end}
        for value in unproven:
            for at in values.upstream[value]:
                if at in seen:
                    continue
                seen.add(at)
                is_in_doubt = matches.is_reordered[at] and not matches.is_proof[at]
                # Under 16-bit noise, the error may have begun to grow in a value that still passed.
                is_in_doubt |= matches.growth[at] > MARGIN / 2 and MARGIN * UNSEEN_GAIN * matches.error[at] > error
                if at in matches.matches_in_parts:
                    continue
                if matches.is_match[at] and not is_in_doubt:
                    reached.append(at)
                elif (
                    values.is_weight[at]
                    or _is_scaled_term(values, at, value)
                    or not MARGIN * matches.bound[at] < min(error, 1.0)
                ):
                    unproven.append(at)
        return cls(matches, sorted(unproven), sorted(reached))

    @property
    def values(self) -> Values:
        return self.matches.values

    def steps(self) -> list[int]:
        """The values that its ops made, leaving out masks, tables and weights that are only moved."""
        values = self.values
        made = [value for value in self.unproven if values.maker[value] != NONE or self._is_unseen_work(value)]
        return [
            value
            for value in made
            if values.is_activation[value]
            or values.is_after_backward[value]
            or (values.source[value] & Source.WEIGHTS and not self._is_moved_weight(value))
        ]

    def computing_steps(self) -> list[int]:
        flow = self.values.flow
        return [value for value in self.steps() if not flow.traits(self.record(value)) & {"view", "cast"}]

    def record(self, value: int) -> int:
        """The op that made a value. If that was not recorded, the module in which it must have run."""
        values, flow = self.values, self.values.flow
        record = int(values.record[value])
        if values.maker[value] != NONE or flow.is_output[values.row[value]] or flow.parent[record] == NONE:
            return record
        return int(flow.parent[record])

    def _is_unseen_work(self, value: int) -> bool:
        values = self.values
        return bool(values.upstream[value] and not values.is_after_backward[value] and not values.sees_all_ops)

    def _is_moved_weight(self, value: int) -> bool:
        values = self.values
        return bool(values.is_moved[value]) and all(
            values.size[at] == values.size[value] for at in values.upstream[value]
        )

    def lines(self) -> list[str]:
        flow = self.values.flow
        return list(dict.fromkeys(filter(None, (_source(flow, self.record(value)) for value in self.steps()))))

    def describe(self) -> str:
        """Such as "mul, add in layers.0 (model.py:12, 14)"."""
        flow, records = self.values.flow, [self.record(value) for value in self.computing_steps() or self.steps()]
        if not records:
            return "nothing"
        ops = list(dict.fromkeys(_short_name(flow, record) for record in records))
        module = f" in {flow.module(records[0])}" if flow.module(records[0]) else ""
        lines = f" ({_joined_lines(self.lines())})" if self.lines() else ""
        return f"{wording.listed(ops, most=3)}{module}{lines}"


def _is_scaled_term(values: Values, term: int, total: int) -> bool:
    """A norm vouches for its input only up to a factor. The factor shows when that input is added to something."""
    ops = [op_facts.base_name(values.op(value) or ".") for value in (term, total)]
    return bool(values.is_activation[term]) and ops[0] in ("mul", "div") and ops[1] == "add"


def blame_stretch(ours: Matches, theirs: Matches, mismatch: Mismatch) -> Candidate:
    target, golden = ours.values, theirs.values
    mine, other = (
        Stretch.before(ours, mismatch.ours, mismatch.error),
        Stretch.before(theirs, mismatch.theirs, mismatch.error),
    )
    row = NONE if mismatch.ours == NONE else int(target.row[mismatch.ours])
    evidence: dict[str, Any] = {"lines": mine.lines()[:_LINES_KEPT], "golden_lines": other.lines()[:_LINES_KEPT]}
    ops = sorted({mine.record(value) for value in mine.computing_steps()})

    def candidate(record: int, cause: Cause, reason: str) -> Candidate:
        return Candidate(record, cause, reason, row, ops, evidence)

    if data := _differing_data(mine):
        what = wording.tensor_name(target.flow, int(target.row[data[0]]))
        reason = f"different input data: {what} matches no tensor of the golden, and {mismatch.finding}"
        return candidate(int(target.record[data[0]]), Cause.INPUT_DATA, reason)
    head = _head(mine)
    counterpart = _counterpart(mine, head, other)
    if lacking := _lacking_ops(mine, head, other, counterpart):
        reason = f"the golden goes on from this result to {lacking.ops.describe()}, and the target does not"
        return candidate(lacking.after, Cause.COMPUTATION, f"{reason}; then {mismatch.finding}")
    reason = (
        f"{mismatch.finding}; since the last match the target runs {mine.describe()}, "
        f"and the golden runs {other.describe()}"
    )
    if head == NONE:
        return candidate(int(target.record[mismatch.ours]), Cause.COMPUTATION, reason)
    record = mine.record(head)
    if counterpart != NONE:
        evidence["golden_name"] = golden.flow.trace.name(other.record(counterpart))
    if target.flow.is_random(record):
        return candidate(record, Cause.RANDOM_NUMBERS, wording.different_random_numbers(reason))
    if weights := _differing_weight(mine, head, other, counterpart):
        return candidate(record, Cause.WEIGHTS, f"different weights: {weights}; {reason}")
    if counterpart != NONE and (remark := _differing_call(mine, head, other, counterpart)):
        return candidate(record, Cause.ARGUMENT, f"{remark}; {reason}")
    if target.summaries["nan_count"][head] + target.summaries["inf_count"][head] and math.isinf(mismatch.error):
        return candidate(record, Cause.OVERFLOW, reason)
    return candidate(record, Cause.COMPUTATION, f"{reason}{_unmatched_table(mine)}")


def _differing_data(stretch: Stretch) -> list[int]:
    values, steps = stretch.values, set(stretch.steps())
    given = [value for value in stretch.unproven if values.is_given[value] and not values.is_weight[value]]
    # What a script hands from one module to the next is no data, and nor is a mask or a list of positions.
    given = [value for value in given if not values.source[value] & Source.WEIGHTS]
    first = min(steps - {*given}, default=NONE)
    is_read_first = [value for value in given if first == NONE or value in values.upstream[first]]
    is_only_input = first == NONE or not any(values.is_activation[at] for at in stretch.reached)
    return is_read_first if is_only_input else []


def _head(stretch: Stretch) -> int:
    """The step to blame: the first, unless that call is right elsewhere and a later one in its module is new."""
    values, flow = stretch.values, stretch.values.flow
    steps = stretch.computing_steps() or stretch.steps()
    if not steps:
        return NONE

    def call(record: int) -> tuple[int, int, str]:
        return int(flow.records["op"][record]), int(flow.records["inputs"][record]), _source(flow, record)

    if _weights_read(stretch, steps[0]):
        return steps[0]
    matches = stretch.matches
    is_right = (matches.is_proof | np.isfinite(matches.bound)) & (values.maker != NONE)
    is_right[stretch.unproven] = False
    proven = set(map(call, values.maker[is_right].tolist()))
    module = flow.parent[stretch.record(steps[0])]
    beside = (value for value in steps if flow.parent[stretch.record(value)] == module)
    return next((value for value in beside if call(stretch.record(value)) not in proven), steps[0])


def _counterpart(mine: Stretch, head: int, other: Stretch) -> int:
    """The step of the golden that does what the target's does: with the same weight, or else by the same op."""
    if head == NONE:
        return NONE
    weights = {int(mine.matches.partner[at]) for at in mine.values.upstream[head] if mine.values.is_weight[at]}
    steps = other.steps()
    same_weight = (value for value in steps if weights.intersection(other.values.upstream[value]))
    name = op_facts.base_name(mine.values.op(head))
    same_op = (value for value in steps if name and op_facts.base_name(other.values.op(value)) == name)
    return next(same_weight, next(same_op, NONE))


class _Lacking(NamedTuple):
    ops: Stretch  # of the golden
    after: int  # the target's record that they would have followed


def _lacking_ops(mine: Stretch, head: int, other: Stretch, counterpart: int) -> _Lacking | None:
    """Ops with which only the golden finishes a module, as with an adapter that the target has not merged."""
    golden, flow = other.values, other.values.flow
    if head != NONE and counterpart == NONE:
        return None
    extra = [value for value in other.computing_steps() if head == NONE or value < counterpart]
    starts = [at for at in other.reached if golden.is_activation[at] and golden.maker[at] != NONE]
    read = {at for value in other.steps() for at in golden.upstream[value]}
    starts = [at for at in starts if at in read]
    if not extra or not starts:
        return None
    if head != NONE:
        module = int(flow.parent[other.record(extra[0])])
        while module != NONE and not any(flow.is_inside(int(golden.maker[at]), module) for at in starts):
            module = int(flow.parent[module])
        if module == NONE or flow.is_inside(other.record(counterpart), module):
            return None
        starts = [at for at in starts if flow.is_inside(int(golden.maker[at]), module)]
    record = int(mine.values.record[other.matches.partner[starts[-1]]])
    return _Lacking(Stretch(other.matches, extra, starts), record)


def _weights_read(stretch: Stretch, step: int) -> list[int]:
    """The weights of a step that the other run lacks, whole and in parts."""
    values, found = stretch.values, []
    for value in values.upstream[step]:
        while values.is_moved[value] and len(values.upstream[value]) == 1 and not values.is_activation[value]:
            value = values.upstream[value][0]
        if values.is_weight[value] and values.is_telling[value] and not stretch.matches.is_accounted_for[value]:
            found.append(value)
    return found


def _differing_weight(mine: Stretch, head: int, other: Stretch, counterpart: int) -> str:
    target, golden, matches = mine.values, other.values, mine.matches
    for weight in _weights_read(mine, head):
        described = f"{target.name(weight)}, {list(target.shape(weight))},"
        if (partner := int(matches.partner[weight])) != NONE:
            return f"{described} differs from the golden's {golden.name(partner)} by {matches.error[weight]:.0e}"
        return f"{described} is none of the golden's, whole or fused"
    weights = [at for at in target.upstream[head] if target.is_weight[at]]
    if counterpart == NONE:
        return _weight_from_elsewhere(matches, weights, other)
    theirs = [at for at in golden.upstream[counterpart] if golden.is_weight[at]]
    if len(weights) != len(theirs):
        return ""
    for weight in (at for at in weights if matches.is_match[at]):
        partner = int(matches.partner[weight])
        if like := [at for at in theirs if golden.size[at] == golden.size[partner] and partner not in theirs]:
            return f"{target.name(weight)} is the golden's {golden.name(partner)}, and not its {golden.name(like[0])}"
        if matches.is_reordered[weight] and target.op(head) == golden.op(counterpart):
            return f"{target.name(weight)} has the elements of the golden's {golden.name(partner)} in another order"
    return ""


def _weight_from_elsewhere(matches: Matches, weights: list[int], other: Stretch) -> str:
    """For a step that the golden spells in another way: a weight of a module that the golden has not come to."""
    golden, steps = other.values, other.steps()
    places = {golden.flow.module(other.record(value)) for value in steps}
    for weight in (at for at in weights if matches.is_match[at] and steps):
        partner = int(matches.partner[weight])
        is_read = any(partner in golden.upstream[value] for value in other.unproven)
        if not is_read and golden.flow.module(int(golden.record[partner])) not in places:
            return f"{matches.values.name(weight)} is the golden's {golden.name(partner)}, which is used elsewhere"
    return ""


def _differing_call(mine: Stretch, head: int, other: Stretch, counterpart: int) -> str:
    """How two calls of one op differ in what they are given."""
    target, golden, matches = mine.values, other.values, mine.matches
    given = [at for at in target.upstream[head] if target.is_activation[at] and at in mine.reached]
    wanted = [at for at in golden.upstream[counterpart] if golden.is_activation[at]]
    rules = {tolerances.rule_name(op).removesuffix("_added") for op in (target.op(head), golden.op(counterpart))}
    if len(rules) > 1:
        return ""
    partners = {int(matches.partner[value]) for value in given}
    unread = [at for at in wanted if at not in partners and other.matches.partner[at] not in given]
    for value in given:
        is_known = matches.partner[value] in wanted or value in other.matches.partner[wanted]
        if not is_known and not matches.is_reordered[value] and unread:
            read, instead = _bare(golden, int(matches.partner[value])), _bare(golden, unread[0])
            return f"it reads the golden's {read} in the place of its {instead}"
    if target.op(head) != golden.op(counterpart) or not given:
        return ""
    ours, theirs = target.flow.arguments(mine.record(head)), golden.flow.arguments(other.record(counterpart))
    keywords: dict[str, str] = {}
    for flow, record in ((target.flow, mine.record(head)), (golden.flow, other.record(counterpart))):
        keywords |= flow.trace.detail(int(flow.records["detail"][record])).get("keywords", {})
    differing = {
        keywords.get(slot, slot): (ours[slot], theirs[slot])
        for slot in ours.keys() & theirs.keys()
        if ours[slot] != theirs[slot]
        and isinstance(ours[slot], float | bool | str)
        and not isinstance(theirs[slot], Symbol)
    }
    return wording.differing_arguments(dict(sorted(differing.items()))) if differing else ""


def _unmatched_table(stretch: Stretch) -> str:
    """A remark on a table, such as that of rotary angles, which the stretch reads and no match has vouched for."""
    values, steps = stretch.values, stretch.steps()
    read = {at for value in steps for at in values.upstream[value]} - {*steps}
    for value in sorted(read.intersection(stretch.unproven)):
        while values.is_moved[value] and len(values.upstream[value]) == 1:
            value = values.upstream[value][0]
        if values.is_telling[value] and not values.source[value] and not stretch.matches.is_match[value]:
            return f"; it also reads {values.name(value)}, which matches nothing"
    return ""


def _bare(values: Values, value: int) -> str:
    """A value by the module that made it, which says more than the count in an op's name."""
    module = values.flow.module(int(values.record[value]))
    return values.name(value).removeprefix("the ") + (f" ({module})" if module else "")


def _source(flow: Dataflow, record: int) -> str:
    return flow.trace.stack(int(flow.records["stack"][record])).source


def _short_name(flow: Dataflow, record: int) -> str:
    if flow.kind(record) == MODULE and flow.has_contents[record]:
        return "ops that were not recorded"
    name = op_facts.base_name(flow.op(record)).strip("_")
    return f"the backward of {name}" if flow.is_backward[record] else name


def _joined_lines(lines: Iterable[str]) -> str:
    """The first few, with each file named once."""
    lines, by_file = list(lines), collections.defaultdict(list)
    for line in lines[:_LINES_SHOWN]:
        file, _, number = line.rpartition(":")
        by_file[file].append(number)
    text = "; ".join(f"{file}:{', '.join(numbers)}" for file, numbers in by_file.items())
    return f"{text}, ..." if len(lines) > _LINES_SHOWN else text
