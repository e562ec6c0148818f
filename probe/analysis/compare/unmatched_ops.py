"""Judges a stretch of ops that the two runs do not share, such as eager against fused attention, by its result."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from probe import op_facts
from probe.analysis import estimates, tolerances, wording
from probe.analysis.compare.distances import difference, scaling_hint
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.state import Candidate, Upstream
from probe.analysis.dataflow import OP, Dataflow
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, MARGIN_AFTER_FAULT, UNSEEN_GAIN, rounding_noise
from probe.records import Array
from probe.store.schema import NONE

_MAX_RECORDS = 512


@dataclass
class _Stretch:
    """What lies between a tensor and the nearest compared tensors upstream, in one run."""

    flow: Dataflow
    reached: list[int] = field(default_factory=list)  # the compared rows
    unproduced: list[int] = field(default_factory=list)  # the rows at which it ends without one, such as weights
    records: list[int] = field(default_factory=list)  # nearest first
    computing: list[int] = field(default_factory=list)  # those that do more than show or cast numbers
    roundoff: float = 0.0
    may_jump: bool = False  # a choice or a singular op lies on the way, so a small error can become any error

    @classmethod
    def walk(cls, flow: Dataflow, rows: list[int], is_compared: Array) -> "_Stretch":
        stretch, todo, seen = cls(flow), list(rows), set(rows)
        while todo and len(stretch.records) < _MAX_RECORDS:
            row = todo.pop()
            if is_compared[row]:
                stretch.reached.append(row)
                continue
            following = stretch._enter(row) if flow.is_output[row] else flow.sources(row)
            if not following and not flow.is_output[row]:
                stretch.unproduced.append(row)
            todo += [source for source in following if source not in seen]
            seen.update(following)
        return stretch

    def _enter(self, output: int) -> list[int]:
        flow, record = self.flow, int(self.flow.owner[output])
        inputs = [slot.row for slot in flow.all_inputs(record)]
        takes_floats, op = bool(flow.roundoff[inputs].any()), flow.op(record)
        rule = tolerances.rule_for(op)
        jumps = not flow.roundoff[output] or rule.jumps or rule.is_ill_conditioned
        self.may_jump |= takes_floats and jumps
        self.roundoff = max(self.roundoff, flow.roundoff[[output, *inputs]].max())
        if record not in self.records:
            self.records.append(record)
            only_shows = flow.traits(record) & {"view", "cast"} or op_facts.base_name(op) == "__getitem__"
            if not only_shows and (takes_floats or flow.is_random(record)):
                self.computing.append(record)
        return inputs

    def ops(self) -> str:
        return wording.listed(list(dict.fromkeys(map(self.flow.op, sorted(self.computing))))) or "nothing"


class UnmatchedOps:
    """Examines a tensor whose producer has no partner, or which is a sum of gradients."""

    def __init__(self, expect: Expectations) -> None:
        self._expect = expect
        self._target, self._golden, self._distances = expect.target, expect.golden, expect.distances
        self._is_compared = ~np.isnan(self._distances.error)
        self._golden_is_compared = np.zeros(len(self._golden.owner), bool)
        self._golden_is_compared[self._distances.partner[self._is_compared]] = True
        self.rewritten_modules: set[int] = set()  # the records of those that reach the golden's result by another route

    def adds_up(self, row: int, terms: list[int]) -> bool:
        """Whether these are all the terms of a gradient. Sketches are linear, so either run can show that."""
        return _is_sum(self._target, row, terms, 8 * self._expect.floor[row]) or self._adds_up_in_golden(row, terms)

    def _adds_up_in_golden(self, row: int, terms: list[int]) -> bool:
        tolerance, partner = 8 * self._expect.floor[row], int(self._distances.partner[row])
        theirs = self._golden.gradient_terms(partner)
        return len(theirs) == len(terms) and _is_sum(self._golden, partner, theirs, tolerance)

    def examine(self, row: int, sources: list[int], upstream: Upstream) -> Candidate | None:
        target, expect, d = self._target, self._expect, self._distances
        record, margin = int(target.owner[row]), MARGIN_AFTER_FAULT if upstream.after_fault else MARGIN
        direct = float((d.error[sources] + expect.floor[sources] * d.norm[sources]).sum())
        if d.error[row] <= margin * direct:  # the common case: a sum of gradients, all of them compared
            return None
        ours = _Stretch.walk(target, sources, self._is_compared)
        theirs = _Stretch.walk(self._golden, self._golden.sources(int(d.partner[row])), self._golden_is_compared)
        computes = bool(ours.computing or theirs.computing)
        container = expect.paired_container((ours.computing or ours.records or [record])[0])
        if theirs.computing and not ours.computing:  # the target lacks ops, so the golden knows where they belong
            container = self._container_of_golden(theirs.computing[0])
        if any(map(expect.is_discontinuous, ours.reached)) or (upstream.has_flipped and not computes):
            return None
        if any(stretch.flow.in_optimizer(at) for stretch in (ours, theirs) for at in stretch.computing):
            return None  # the step is judged as a whole

        elsewhere = [self._errors_by_digest.get(digest, 0.0) for digest in target.digests[ours.unproduced].tolist()]
        incoming = max([float(d.relative[ours.reached].max(initial=0.0)), *elsewhere])
        if computes and container != NONE:  # its weights, say, may be compared nowhere else
            incoming = max(incoming, expect.error_entering(container, row))
        # Ops that stand against none must all but hand their input on, so no jump explains an unrelated result.
        is_one_sided = not ((ours.computing and theirs.computing) or upstream.has_flipped or upstream.after_fault)
        is_other = (
            is_one_sided
            and d.roundoff[row]
            and incoming < tolerances.PARTED
            and d.relative[row] > 2 * tolerances.UNRELATED
        )
        if incoming and (ours.may_jump or theirs.may_jump) and not is_other:
            return None
        expected = self._expected_error(row, ours, theirs, incoming)
        excess = float(d.error[row] / expected) if expected else math.inf
        # Swapped operands, say, leave the result of the op that reads them alone.
        is_harmless = not target.is_output[row] and expect.output_error[record] * d.norm[row] <= margin * expected
        if not excess > margin or (is_harmless and d.relative[row] > 0.5):
            return None
        size = difference(d, row)
        if math.isfinite(excess):
            size += f", {wording.times(excess)} what the inputs' error ({incoming:.0e}) and rounding explain"
        if computes and expect.is_rewrite(container, row):
            self.rewritten_modules.add(container)
            return None
        if computes:
            return self._blame_ops(row, container, ours, theirs, size)
        name = wording.tensor_name(target, row)
        if target.is_backward[target.owner[sources[0]]] and not target.in_backward[record]:
            return Candidate(record, Cause.CHANGED_TENSOR, f"{wording.NOT_FROM_BACKWARD}: {name} {size}", row)
        if len(sources) > 1:
            if upstream.after_fault and not self._adds_up_in_golden(row, sources):
                return None  # there a term went through a custom backward, which has been blamed
            if (writer := self._overwriter(row, sources)) != NONE:
                what = f"{name} of {target.trace.name(record)} {size}"
                reason = f"it writes its result over the gradient that it was given, which is needed again: {what}"
                return Candidate(writer, Cause.CHANGED_TENSOR, reason, row)
            reason = f"autograd summed {name} from terms that agree, yet it {size}"
            return Candidate(record, Cause.COMPUTATION, reason, row)
        return Candidate(record, Cause.ARGUMENT, f"{name} is another tensor or view than in the golden: it {size}", row)

    @functools.cached_property
    def _errors_by_digest(self) -> dict[int, float]:
        """The relative errors of the data and weights that are compared somewhere, where they are also judged."""
        target, d = self._target, self._distances
        rows = (
            (target.origin == NONE)
            & ~target.in_backward[target.owner]
            & ~target.is_output
            & (d.roundoff > 0)
            & (target.digests != 0)
        )
        rows &= (d.relative > 0) & (d.relative < tolerances.UNRELATED)
        return dict(zip(target.digests[rows].tolist(), d.relative[rows].tolist(), strict=True))

    def _overwriter(self, row: int, terms: list[int]) -> int:
        """The backward record that was given one of the terms, and whose result is in the sum instead of that."""
        target, tolerance = self._target, 8 * self._expect.floor[row]
        is_given = (target.is_backward & target.of_kind(OP))[target.owner] & ~target.is_output
        for term in terms:
            others = [other for other in terms if other != term]
            for record in target.owner[:row][(is_given & (target.digests == target.digests[term]))[:row]].tolist():
                if any(_is_sum(target, row, [*others, slot.row], tolerance) for slot in target.outputs(record)):
                    return int(record)
        return NONE

    def _container_of_golden(self, record: int) -> int:
        golden, outer = self._golden, int(self._golden.parent[record])
        while outer != NONE and not (partners := np.flatnonzero(self._expect.golden_of == outer)).size:
            outer = int(golden.parent[outer])
        if outer == NONE:
            return NONE
        backward = self._target.backward_of(int(partners[0])) if golden.in_backward[record] else NONE
        return int(partners[0]) if backward == NONE else backward

    def _expected_error(self, row: int, ours: _Stretch, theirs: _Stretch, incoming: float) -> float:
        target, d = self._target, self._distances
        noise = rounding_noise(max(d.roundoff[row], ours.roundoff, theirs.roundoff)) + self._expect.floor[row]
        expected = (incoming + noise) * d.norm[row]
        rules = [tolerances.rule_for(side.flow.op(record)) for side in (ours, theirs) for record in side.computing]
        is_backward = target.is_backward[target.owner[row]]
        passed_on = [r for r in ours.reached if target.is_backward[target.owner[r]] == is_backward]
        if is_backward and any(rule.has_kink for rule in rules):
            expected += math.sqrt(incoming) * d.norm[row]
        if all(rule.is_mild for rule in rules):
            return float(max(expected, (d.error[passed_on] + noise * d.norm[passed_on]).sum()))
        if not incoming and not is_backward and (gain := _attention_gain(ours, theirs)) is not None:
            return float(gain * expected)
        if is_backward and d.norm[row]:  # a gradient far smaller than the one it came from has lost digits
            largest = (d.norm[passed_on] / np.sqrt(np.maximum(target.size[passed_on], 1))).max(initial=0.0)
            expected *= max(2.0, largest * math.sqrt(target.size[row]) / d.norm[row])
        return float(UNSEEN_GAIN * expected)

    def _unscaled_collective(self, ours: _Stretch) -> int:
        """If the target uses a collective's result as it is, that is where the golden's further ops are missing."""
        makers = {int(self._target.owner[row]) for row in ours.reached}
        is_alone = len(makers) == 1 and not ours.computing
        return min(makers) if is_alone and "collective" in self._target.traits(min(makers)) else NONE

    def _blame_ops(self, row: int, container: int, ours: _Stretch, theirs: _Stretch, size: str) -> Candidate:
        target, cause, hint = self._target, Cause.COMPUTATION, ""
        if any(stretch.flow.is_random(record) for stretch in (ours, theirs) for record in stretch.computing):
            cause, hint = Cause.RANDOM_NUMBERS, ", drawing random numbers (call seed_all with rm_dropout=True)"
        elif len(ours.computing) == 1 and not theirs.computing and target.op(ours.computing[0]).endswith("_"):
            cause, hint = Cause.CHANGED_TENSOR, ", and so changes a tensor between its producer and its consumer"
        if len(ours.computing) == 1 or container == NONE:
            blamed = min(ours.computing, default=int(target.owner[row]))
        else:
            blamed = container
        if (collective := self._unscaled_collective(ours)) != NONE:
            blamed, size = collective, size + scaling_hint(self._distances, collective, row)
        reason = f"the target runs {ours.ops()} where the golden runs {theirs.ops()}{hint}; the result {size}"
        if cause is Cause.COMPUTATION and not all(tool.records_every_op for tool in self._distances.tools):
            ops = (ours if ours.computing else theirs).ops()
            reason = f"the two dumps do not both have a usable record of {ops}, but the result {size}"
        return Candidate(blamed, cause, reason, row, sorted(ours.computing))


def _attention_gain(*stretches: _Stretch) -> float | None:
    """For attention that one run spells out. It amplifies a rounding by as much as its scores are large."""
    scores = []
    for stretch in stretches:
        for record in stretch.computing:
            name = tolerances.rule_name(stretch.flow.op(record))
            if name not in ("attention", "softmax", "matrix_product", "elementwise_product", "linear"):
                return None
            if name == "softmax":
                scores.append(stretch.flow.summary(stretch.flow.inputs(record)[0].row))
    peaks = [abs(float(summary["max"])) for summary in scores if summary is not None]
    return min(max(0.5, *peaks), UNSEEN_GAIN) if peaks else None


def _is_sum(flow: Dataflow, row: int, terms: list[int], tolerance: float) -> bool:
    rows = np.array([row, *terms])
    indices = flow.summary_index[rows]
    if NONE in indices.tolist() or len(set(flow.size[rows].tolist())) > 1:
        return False
    sketches, norms = flow.summaries["sketch"][indices], flow.summaries["sketched_norm"][indices].tolist()
    rest = sketches[1:].sum(axis=0, dtype=np.float64) - sketches[0]
    return bool(estimates.sketch_norm(rest) <= tolerance * sum(norms[1:]))
