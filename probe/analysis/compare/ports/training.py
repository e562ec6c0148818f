"""Judges the gradients and the update of two programs, whose parameters may be transposed or fused."""

import collections
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probe.analysis import estimates, tolerances, wording
from probe.analysis.compare.outcomes import Outcome
from probe.analysis.compare.ports import search
from probe.analysis.compare.ports.matches import LOST_DIRECTION, Matches
from probe.analysis.compare.ports.stretches import Mismatch, blame_stretch
from probe.analysis.compare.ports.values import Values
from probe.analysis.compare.state import Candidate, PairedParameters
from probe.analysis.compare.training import updates_by_hand
from probe.analysis.dataflow import PARAMETER_GRAD, Dataflow
from probe.analysis.grades import Measurement
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, rounding_noise
from probe.dtypes import is_narrow
from probe.records import Array
from probe.store.schema import NONE

_OTHER_SIZE = 2.0  # two norms that are estimated from sketches are never this factor apart by chance


class Parameter(NamedTuple):
    """The rows of one trained tensor."""

    name: str
    weight: int
    gradient: int  # as the optimizer is given it, or else as the backward pass left it
    updated: int = NONE


class _Group(NamedTuple):
    """Parameters of the target that together are some of the golden."""

    ours: Sequence[Parameter]
    theirs: Sequence[Parameter]
    is_in_order: bool = False  # one on each side, with the same order of elements, so that sketches can be compared


class Training:
    """The parameters of one step, paired by their weights. Those with constant weights pair by their gradients."""

    def __init__(self, ours: Matches, theirs: Matches, known: Sequence[PairedParameters]) -> None:
        """`known` is from the first step, when the weights had not yet drifted apart."""
        self._ours, self._theirs = ours, theirs
        self._target, self._golden = ours.values, theirs.values
        self.doubts: list[str] = []  # each rules out "agrees"
        self.groups: list[_Group] = []
        self._mistakes: list[Candidate] = []
        flows = self._target.flow, self._golden.flow
        for what, (mine, other) in {
            "a backward pass": [flow.is_backward.any() for flow in flows],
            "an optimizer's step": [flow.optimizer_steps.any() for flow in flows],
        }.items():
            if mine != other:
                self.doubts.append(f"only the {'target' if mine else 'golden'} has {what}")
        self._has_updates = all(flow.optimizer_steps.any() for flow in flows)
        if all(flow.is_backward.any() for flow in flows):
            find = _of_optimizers if self._has_updates else _of_backward_passes
            self._pair(find(self._target), find(self._golden), known)
            self._find_missing_step()
        self._errors = [self._distance(group, "gradient") for group in self.groups]

    # ---- pairing ----

    def _pair(self, mine: list[Parameter], other: list[Parameter], known: Sequence[PairedParameters]) -> None:
        ours, theirs = self._ours, self._theirs
        by_name = {p.name: p for p in mine}, {p.name: p for p in other}
        for names, their_names, is_in_order in known:
            if by_name[0].keys() >= {*names} and by_name[1].keys() >= {*their_names}:
                self.groups.append(
                    _Group([by_name[0][n] for n in names], [by_name[1][n] for n in their_names], is_in_order)
                )
        mine, other = self._unpaired(mine, 0), self._unpaired(other, 1)
        by_weight = _by_value(self._target, mine, "weight"), _by_value(self._golden, other, "weight")
        for weight, parameters in by_weight[0].items():
            if weight in ours.parts:
                self._add_if_whole(parameters, [p for part in ours.parts[weight] for p in by_weight[1].get(part, [])])
            elif ours.is_match[weight] and (partners := by_weight[1].get(int(ours.partner[weight]), [])):
                if len(parameters) == len(partners) == 1:
                    self.groups.append(_Group(parameters, partners, not ours.is_reordered[weight]))
                elif 1 in (len(parameters), len(partners)):
                    self._add_lost_tie(parameters, partners)
        for weight, parts in theirs.parts.items():
            self._add_if_whole([p for part in parts for p in by_weight[0].get(part, [])], by_weight[1].get(weight, []))
        by_gradient = _by_value(self._golden, self._unpaired(other, 1), "gradient")
        for parameter in self._unpaired(mine, 0):
            value = int(self._target.of_row[parameter.gradient])
            if ours.is_match[value] and by_gradient.get(int(ours.partner[value])):
                partner = by_gradient[int(ours.partner[value])].pop()
                self.groups.append(_Group([parameter], [partner], not ours.is_reordered[value]))
        rest = self._unpaired(mine, 0), self._unpaired(other, 1)
        if any(rest) and not self._add_if_whole(*rest):
            self._explain_rest(*rest)

    def names(self) -> list[PairedParameters]:
        return [
            PairedParameters([p.name for p in ours], [p.name for p in theirs], is_in_order)
            for ours, theirs, is_in_order in self.groups
        ]

    def _unpaired(self, parameters: list[Parameter], side: int) -> list[Parameter]:
        paired = {parameter for group in self.groups for parameter in (group.theirs if side else group.ours)}
        return [parameter for parameter in parameters if parameter not in paired]

    def _add_if_whole(self, mine: list[Parameter], other: list[Parameter]) -> bool:
        sizes = self._target.flow.size[[p.gradient for p in mine]], self._golden.flow.size[[p.gradient for p in other]]
        if is_whole := bool(mine and sizes[0].sum() == sizes[1].sum()):
            self.groups.append(_Group(mine, other))
        return is_whole

    def _add_lost_tie(self, mine: list[Parameter], other: list[Parameter]) -> None:
        tied, apart, names = ("golden", "target", mine) if len(other) == 1 else ("target", "golden", other)
        reason = f"{' and '.join(p.name for p in names[:2])} are one parameter in the {tied}, and two in the {apart}"
        self._add_mistake(mine[0].weight, reason)

    def _explain_rest(self, mine: list[Parameter], other: list[Parameter]) -> None:
        """For parameters whose sizes do not add up to those that the other run has left."""
        sides = ("target", self._ours, self._theirs, mine), ("golden", self._theirs, self._ours, other)
        for run, side, opposite, parameters in sides:
            trained = {int(opposite.values.of_row[p.weight]) for p in (other if side is self._ours else mine)}
            for parameter in parameters:
                weight = int(side.values.of_row[parameter.weight])
                wholes = [whole for whole, parts in opposite.parts.items() if weight in parts]
                partners = [int(side.partner[weight])] if side.is_match[weight] else side.parts.get(weight, wholes)
                if partners and not trained.issuperset(partners):
                    row = parameter.weight if side is self._ours else int(self._target.row[partners[0]])
                    verb = "is trained" if self._has_updates else "gets a gradient"
                    self._add_mistake(row, f"{parameter.name} {verb} only in the {run}")
                    return
        names = [parameter.name for parameter in mine or other]
        self.doubts.append(f"the gradients of {wording.listed(names, most=2)} have no counterpart")

    def _find_missing_step(self) -> None:
        flows = {"target": self._target.flow, "golden": self._golden.flow}
        for run, other in (("target", "golden"), ("golden", "target")):
            if flows[run].optimizer_steps.any() and not self._has_updates and not updates_by_hand(flows[other]):
                reason = f"the optimizer takes a step in the {run}, and none in the {other} while it is recorded"
                self._mistakes.append(Candidate(len(flows["target"].records) - 1, Cause.TRAINING_STATE, reason, NONE))

    def _add_mistake(self, weight: int, reason: str) -> None:
        record = int(self._target.record[self._target.of_row[weight]])
        self._mistakes.append(Candidate(record, Cause.TRAINING_STATE, reason, NONE))

    # ---- measuring ----

    def _summaries(self, group: _Group, field: str) -> Iterator[tuple[Array, Array]]:
        """For each run, the summaries and sizes of one tensor of each of its parameters."""
        for values, parameters in ((self._target, group.ours), (self._golden, group.theirs)):
            at = values.of_row[[getattr(parameter, field) for parameter in parameters]]
            yield values.summaries[at], values.size[at]

    def _distance(self, group: _Group, field: str) -> tuple[float, float]:
        """The relative error, and the larger norm."""
        ours, theirs = self._summaries(group, field)
        norm = float(max(np.linalg.norm(summaries["sketched_norm"]) for summaries, _ in (ours, theirs)))
        if len({bool((s["nan_count"] + s["inf_count"]).any()) for s, _ in (ours, theirs)}) > 1:
            return math.inf, norm
        if group.is_in_order:
            return estimates.sketch_distance(ours[0][0], theirs[0][0]), norm
        a, b = (search.profiles(search.joined(summaries, sizes), sizes.sum()) for summaries, sizes in (ours, theirs))
        return min(float(np.linalg.norm(a - b)), 1.0), norm

    def _updates(self, group: _Group) -> tuple[float, float, float]:
        """The norms of the two updates, and the error of the target's. An update's sketch is after less before."""
        before, after = self._summaries(group, "weight"), self._summaries(group, "updated")
        ours, theirs = (
            b["sketch"].astype(np.float64) - a["sketch"] for (a, _), (b, _) in zip(before, after, strict=True)
        )
        norms = [float(np.linalg.norm(estimates.sketch_norms(sketches))) for sketches in (ours, theirs)]
        if group.is_in_order:
            return norms[0], norms[1], estimates.sketch_norm(ours[0] - theirs[0])
        # The sum of a tensor is one more number of a sketch, and the only one that does not depend on order.
        sums = [
            float(((b["mean"] - a["mean"]) * sizes).sum())
            for (a, sizes), (b, _) in zip(
                self._summaries(group, "weight"), self._summaries(group, "updated"), strict=True
            )
        ]
        by_sums = abs(sums[0] - sums[1]) * max(norms) / (max(norms) + max(map(abs, sums)) or 1.0)
        return norms[0], norms[1], max(by_sums, max(norms) - _OTHER_SIZE * min(norms))

    def outcomes(self) -> Iterator[Outcome]:
        finite = [(error * norm, norm) for error, norm in self._errors if math.isfinite(error)]
        if not finite:
            return
        error, norm = np.linalg.norm(finite, axis=0)
        first, are_in_order = self.groups[0].ours[0], all(group.is_in_order for group in self.groups)
        measurement = Measurement.SKETCH if are_in_order else Measurement.STATISTICS
        yield Outcome("gradients", float(error / (norm or 1.0)), first.gradient, None, measurement)
        if self._has_updates:
            ours, theirs, error = np.linalg.norm([self._updates(group) for group in self.groups], axis=0)
            if (size := max(ours, theirs)) > 0:
                weights = np.linalg.norm([self._distance(group, "weight")[1] for group in self.groups])
                resolution = float(estimates.SKETCH_RESOLUTION * weights / size)
                yield Outcome("update", float(error / size), first.updated, None, measurement, resolution)

    # ---- judging ----

    def fault(self) -> Candidate | None:
        return next(iter(self._mistakes), None) or self._wrong_gradient() or self._wrong_update()

    def _is_matrix(self, group: _Group) -> bool:
        return len(self._target.flow.slot(group.ours[0].gradient).layout.shape) > 1

    def _is_summed_narrowly(self, group: _Group) -> bool:
        """In 16 bits, torch adds up the gradients of a norm's parameters and of an embedding in that dtype."""
        ops = map(self._target.op, self._terms(group.ours[0]))
        return not self._is_matrix(group) or "gather" in map(tolerances.rule_name, ops)

    def _terms(self, parameter: Parameter) -> list[int]:
        """The gradients that ops gave for a parameter. There are several if it is shared."""
        return self._gradients_of_ops.get(int(self._target.of_row[parameter.weight]), [])

    @functools.cached_property
    def _gradients_of_ops(self) -> dict[int, list[int]]:
        found = collections.defaultdict(list)
        for weight, gradient in _differentiated_leaves(self._target):
            found[int(self._target.of_row[weight])].append(int(self._target.of_row[gradient]))
        return found

    def _wrong_gradient(self) -> Candidate | None:
        target, golden, wrong = self._target, self._golden, []
        sizes = [target.flow.size[[p.gradient for p in group.ours]].sum() for group in self.groups]
        spreads = [norm / math.sqrt(size or 1) for (_, norm), size in zip(self._errors, sizes, strict=True)]
        typical = float(np.median(spreads)) if spreads else 0.0
        for group, (error, _), spread in zip(self.groups, self._errors, spreads, strict=True):
            value, partner = int(target.of_row[group.ours[0].gradient]), int(golden.of_row[group.theirs[0].gradient])
            limit = max(self._ours.limit_for(int(target.of_row[p.gradient]), partner) for p in group.ours)
            if is_narrow(target.coarsest[value]) and self._is_summed_narrowly(group):
                limit = LOST_DIRECTION
            # The gradient of a bias may be zero in theory. It is then all noise, on the scale of the others.
            scale = spread if self._is_matrix(group) and spread > typical * limit else max(spread, typical)
            if error * spread > limit * scale or math.isinf(error):
                names = wording.listed([parameter.name for parameter in group.ours], most=2)
                size = f"differs by {error:.0e}, where rounding explains {limit:.0e}"
                size = size if math.isfinite(error) else "has NaN or Inf in one run only"
                wrong.append(self._traced(group, Mismatch(value, partner, error, f"the gradient of {names} {size}")))
        if not wrong:
            return None
        first = min(wrong)
        if target.upstream[first.ours]:
            return blame_stretch(self._ours, self._theirs, first)
        reason = f"{wording.NOT_FROM_BACKWARD}: {first.finding}"
        return Candidate(int(target.record[first.ours]), Cause.CHANGED_TENSOR, reason, int(target.row[first.ours]))

    def _traced(self, group: _Group, mismatch: Mismatch) -> Mismatch:
        """No op makes an accumulated gradient. It is followed back through its first term that is off."""
        if self._target.upstream[mismatch.ours]:
            return mismatch
        ours = self._ours
        for term in self._terms(group.ours[0]):
            if ours.is_off[[term, *self._target.upstream[term]]].any() and self._target.upstream[term]:
                return mismatch._replace(ours=term, theirs=int(ours.partner[term]))
        return mismatch

    def _wrong_update(self) -> Candidate | None:
        if not self._has_updates:
            return None
        flows = self._target.flow, self._golden.flow
        step, their_step = (int(np.flatnonzero(flow.optimizer_steps)[0]) for flow in flows)
        is_same_class = flows[0].op(step) == flows[1].op(their_step)
        if is_same_class and (
            settings := _differing_settings(flows[0].arguments(step), flows[1].arguments(their_step))
        ):
            return Candidate(step, Cause.ARGUMENT, wording.differing_arguments(settings), NONE)
        # Adam moves a vector whose gradient is all noise as far as any other, so only matrices are judged.
        matrices = [
            (group, error)
            for group, (error, _) in zip(self.groups, self._errors, strict=True)
            if self._is_matrix(group)
        ]
        if not matrices:
            return None
        updates = np.array([self._updates(group) for group, _ in matrices])
        ours, theirs, _ = np.linalg.norm(updates, axis=0)
        first = matrices[0][0]
        unit = float(max(flows[0].roundoff[first.ours[0].updated], flows[1].roundoff[first.theirs[0].updated]))
        if is_narrow(flows[0].roundoff[first.ours[0].updated]) and _OTHER_SIZE * ours < theirs:
            reason = f"updates round away: the weights move by {ours / theirs:.0%} of what the golden's do"
            return Candidate(step, Cause.LOST_PRECISION, reason, NONE)
        for (group, _), (ours, theirs, error) in zip(matrices, updates, strict=True):
            value = int(self._target.of_row[group.ours[0].gradient])
            _, norm = self._distance(group, "weight")
            # Adam's first steps follow the gradient's sign, which noise turns in that share of the elements.
            noise = math.sqrt(self._ours.noise[value] + rounding_noise(self._target.coarsest[value]))
            expected = 2 * noise * max(ours, theirs) + (rounding_noise(unit) + estimates.SKETCH_RESOLUTION) * norm
            if error > MARGIN * expected:
                size = f"differs by {error / max(ours, theirs):.0e}"
                reason = f"the gradients agree, yet the update of {group.ours[0].name} {size}"
                if not is_same_class:
                    reason += f"; the golden's optimizer is {flows[1].op(their_step).split('.')[1]}"
                return Candidate(int(flows[0].owner[group.ours[0].updated]), Cause.TRAINING_STATE, reason, NONE)
        return None


def _differing_settings(ours: dict[str, object], theirs: dict[str, object]) -> dict[str, tuple[object, object]]:
    """The numeric settings of two optimizers that differ, whichever group of parameters has them."""
    settings = [collections.defaultdict[str, set[object]](set) for _ in range(2)]
    for found, arguments in zip(settings, (ours, theirs), strict=True):
        for slot, value in arguments.items():
            if np.array(value).dtype.kind in "if":
                found[slot.partition(".")[2]].add(tuple(np.array(value, np.float32).ravel().tolist()))
    differing = sorted(
        name for name in settings[0].keys() & settings[1].keys() if settings[0][name] != settings[1][name]
    )
    return {name: (ours.get(f"group0.{name}"), theirs.get(f"group0.{name}")) for name in differing}


def _by_value(values: Values, parameters: list[Parameter], field: str) -> dict[int, list[Parameter]]:
    found = collections.defaultdict(list)
    for parameter in parameters:
        found[int(values.of_row[getattr(parameter, field)])].append(parameter)
    return found


def _of_optimizers(values: Values) -> list[Parameter]:
    flow, found = values.flow, []
    for step in np.flatnonzero(flow.optimizer_steps).tolist():
        given, made = ({slot.name: slot.row for slot in slots} for slots in (flow.inputs(step), flow.outputs(step)))
        for slot, row in given.items():
            kind, _, name = slot.partition(".")
            if kind == "grad" and (weight := f"param.{name}") in given:
                found.append(Parameter(name, given[weight], row, made.get(weight, given[weight])))
    return found


def _of_backward_passes(values: Values) -> list[Parameter]:
    """Each parameter with its last gradient. One that two modules share is listed once."""
    flow, found = values.flow, dict[str, Parameter]()
    for record in np.flatnonzero(flow.of_kind(PARAMETER_GRAD)).tolist():
        call = int(flow.parent[record])
        weights = {slot.name: slot.row for slot in flow.inputs(call)} if call != NONE else {}
        for slot in flow.outputs(record):
            name = ".".join(filter(None, (flow.module(record), slot.name)))
            if (weight := weights.get(slot.name, _differentiated(flow, int(flow.producer[slot.row])))) != NONE:
                found[name] = Parameter(name, weight, slot.row)
    if not found:  # without modules, each op's gradient for a tensor that no op made
        for weight, gradient in _differentiated_leaves(values):
            value = int(values.of_row[weight])
            found[str(value)] = Parameter(values.name(value), weight, gradient)
    distinct: dict[Hashable, Parameter] = {}
    for name, parameter in found.items():
        weight, gradient = values.of_row[[parameter.weight, parameter.gradient]].tolist()
        distinct[(weight, gradient) if values.is_telling[weight] else name] = parameter
    return list(distinct.values())


def _differentiated_leaves(values: Values) -> Iterator[tuple[int, int]]:
    """The rows of each tensor that no op made, and of the gradient that an op gave for it."""
    flow = values.flow
    for row in np.flatnonzero(flow.is_output & (flow.is_backward & values.is_leaf)[flow.owner]).tolist():
        if (leaf := _differentiated(flow, row)) != NONE and not values.upstream[values.of_row[leaf]]:
            yield leaf, row


def _differentiated(flow: Dataflow, gradient: int) -> int:
    """The forward input whose gradient an op's backward record gave in this row."""
    if gradient == NONE or (forward := int(flow.forward[flow.owner[gradient]])) == NONE:
        return NONE
    name = flow.slot(gradient).name
    return next((slot.row for slot in flow.inputs(forward) if slot.name == name), NONE)
