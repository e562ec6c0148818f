"""How much of two runs was really compared, what was not, and which of their settings differ."""

import collections
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from probe.analysis import wording
from probe.analysis.collectives import CollectiveRecord
from probe.analysis.compare import mindstudio
from probe.analysis.compare.align import module_mapping
from probe.analysis.compare.compiled_pairs import stood_for
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.final_gradients import final_gradients
from probe.analysis.compare.outcomes import Outcome, added_errors, first_other_token, measure_outcomes
from probe.analysis.compare.settings import Differences, differences
from probe.analysis.compare.shards.fits import Join
from probe.analysis.compare.state import Blame
from probe.analysis.dataflow import MODULE, OP, PARAMETER_GRAD, Dataflow
from probe.analysis.nonfinite import nan_result
from probe.analysis.result import Coverage
from probe.dtypes import is_narrow
from probe.records import Array, Flag
from probe.store import scaling
from probe.store.reader import StepReader
from probe.store.schema import NONE, Status
from probe.summary.keys import WIDTH, needs_second_sketch

_NAMES_KEPT = 1000
_ENOUGH = 0.6  # above a half, so that a forward pass alone does not vouch for a whole training step


class Uncompared(enum.Enum):
    """Why a record that was not compared does not stand in the way of "agrees": the words for one, and for several."""

    INSIDE = "lies inside a call whose result was compared", "lie inside calls whose results were compared"
    AROUND = "is a call whose inner ops were compared", "are calls whose inner ops were compared"
    MODULE = (
        "is of a module, whose ops the other run recorded instead",
        "are of modules, whose ops the other run recorded instead",
    )
    REPEAT = "repeats a call that was compared", "repeat calls that were compared"
    VIEW = "only views or casts a tensor", "only view or cast a tensor"
    UPDATE = (
        "belongs to an update, which the next step's weights check if it was recorded",
        "belong to updates, which the next step's weights check if it was recorded",
    )
    BY_CONTENT = (
        "has no counterpart, so the results that it leads to were compared instead",
        "have no counterpart, so the results that they lead to were compared instead",
    )
    OTHER_STEP = (
        "is in a step that the other run lacks, which the verdict leaves out",
        "are in steps that the other run lacks, which the verdict leaves out",
    )
    UNCHECKED = (
        f"went unchecked, which is allowed while {_ENOUGH:.0%} of each run is covered",
        f"went unchecked, which is allowed while {_ENOUGH:.0%} of each run is covered",
    )

    def said_of(self, count: int) -> str:
        return str(self.value[count != 1])


@dataclass
class CoverageCounts:
    """Counts of records, for one file or summed over many. Each pair of values is for the target and the golden."""

    compared: int = 0
    unreadable: int = 0  # paired, but with a tensor that one run has no summary of
    with_lone_tensors: int = 0  # paired, but with a tensor that only one run has
    set_aside: int = 0  # unpaired only because a loss scale overflowed, or a step was skipped
    all_bits_equal: bool = True
    unmatched: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))  # the first few, of each run
    unmatched_counts: list[int] = field(default_factory=lambda: [0, 0])
    _unmatched_ops: tuple[collections.Counter[str], ...] = field(
        default_factory=lambda: (collections.Counter(), collections.Counter())
    )
    _reasons: tuple[collections.Counter[Uncompared], ...] = field(
        default_factory=lambda: (collections.Counter(), collections.Counter())
    )
    _paired: int = 0
    _covered: list[int] = field(default_factory=lambda: [0, 0])
    _totals: list[int] = field(default_factory=lambda: [0, 0])

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.compared, *self.unmatched_counts)

    @property
    def is_enough(self) -> bool:
        return self.compared > 0 and all(self._covered[side] >= _ENOUGH * self._totals[side] for side in (0, 1))

    @property
    def are_related(self) -> bool:
        """Whether the runs make the same calls, be it on other shapes."""
        return self.is_enough or self._paired + self.set_aside >= _ENOUGH * max(self._totals)

    def all_covered(self) -> "CoverageCounts":
        """For two programs, whose inner steps need not pair. Each result that was not compared is a doubt instead."""
        reasons = tuple(collections.Counter({Uncompared.BY_CONTENT: count}) for count in self.unmatched_counts)
        return replace(self, _covered=list(self._totals), _reasons=reasons)

    def why_enough(self) -> str:
        """For "agrees", a sentence on the target's records that were not compared, or if it has none, the golden's."""
        side = 0 if self.unmatched_counts[0] else 1
        reasons = [(reason, count) for reason in Uncompared if (count := self._reasons[side][reason])]
        if not reasons:
            return ""
        total = self.unmatched_counts[side]
        others = f"the golden's other {total:,}" if side else f"the other {total:,}"
        if len(reasons) == 1:
            return f"That is enough: {others} {reasons[0][0].said_of(total)}."
        *parts, last = (f"{count:,} {reason.said_of(count)}" for reason, count in reasons)
        return f"That is enough: of {others} records, {', '.join(parts)}, and {last}."

    def notes(self) -> list[str]:
        return [
            f"not compared in the {run}: {wording.listed([f'{n:,} {op}' for op, n in ops.most_common()], most=3)}"
            for run, ops in zip(("target", "golden"), self._unmatched_ops, strict=True)
            if ops
        ]

    def add(self, other: "CoverageCounts") -> None:
        self.compared += other.compared
        self.unreadable += other.unreadable
        self.with_lone_tensors += other.with_lone_tensors
        self.set_aside += other.set_aside
        self.all_bits_equal &= other.all_bits_equal
        self._paired += other._paired
        for side in (0, 1):
            self.unmatched[side].extend(other.unmatched[side][: _NAMES_KEPT - len(self.unmatched[side])])
            self.unmatched_counts[side] += other.unmatched_counts[side]
            self._unmatched_ops[side].update(other._unmatched_ops[side])
            self._reasons[side].update(other._reasons[side])
            self._covered[side] += other._covered[side]
            self._totals[side] += other._totals[side]

    def count_unpaired_files(self, side: int, files: Sequence[StepReader]) -> None:
        count = sum(file.length("records") for file in files)
        self.unmatched_counts[side] += count
        self._reasons[side][Uncompared.OTHER_STEP] += count

    def count_file(self, d: Distances) -> None:
        target, golden = d.target, d.golden
        paired, known = d.golden_of != NONE, ~np.isnan(d.error)
        meaningful = (d.partner != NONE) & ~d.is_ignored

        def any_row(rows: Array) -> Array:
            return np.append(target.any_row(rows), False)

        # A meta tensor has no elements to miss.
        has_elements = target.per_row(lambda _, layout: layout.device != "meta") > 0
        unreadable = any_row(meaningful & ~known & has_elements)
        misshapen = any_row(meaningful & ~d.same_shape & target.is_output)
        one_sided = any_row(~d.is_ignored) & ~any_row(d.partner != NONE)
        unassembled = any_row((d.join == Join.NONE) & target.is_output)
        compared = paired & ~unreadable & ~misshapen & ~one_sided & ~unassembled
        golden_compared = np.zeros(len(golden.records) + 1, bool)
        golden_compared[d.golden_of[compared]] = True
        self.compared += int(compared.sum())
        self.unreadable += int((paired & unreadable).sum())
        self.all_bits_equal &= bool(d.same_bits[known].all()) and not any(one.error for one in final_gradients(d))
        sizes = [flow.records["end"] - flow.records["first_input"] for flow in (target, golden)]
        partnered = np.bincount(target.owner[d.partner != NONE], minlength=len(paired))[paired]
        lone = (partnered < sizes[0][paired[:-1]]) | (partnered < sizes[1][d.golden_of[paired]])
        self.with_lone_tensors += int(lone.sum())
        self._paired += int(paired.sum())
        ours, theirs = d.tools
        golden_paired = np.isin(np.arange(len(golden_compared)), d.golden_of[paired])
        sides = (target, paired, compared, compared), (golden, golden_paired, golden_compared, stood_for(d, compared))
        for side, of_run in enumerate(sides):
            left_out = np.zeros(len(of_run[1]), bool) if d.set_aside.updates is None else d.set_aside.updates[side]
            flow = of_run[0]
            of_modules = (flow.of_kind(MODULE) | flow.of_kind(PARAMETER_GRAD)) & (not d.pairs_modules)
            excuses_views = ours.records_every_op != theirs.records_every_op
            self._add_side(side, *of_run, d.kinds[side], left_out, of_modules, excuses_views)

    def _add_side(
        self,
        side: int,
        flow: Dataflow,
        paired: Array,
        compared: Array,
        vouched_for: Array,
        kinds: Array,
        left_out: Array,
        of_modules: Array,
        excuses_views: bool,
    ) -> None:
        """A record is covered if it or a call around it was compared, or if that holds of another like it.

        Those that are `left_out`, or `of_modules` that the other run's level does not record, count neither way.
        """
        is_checked = compared | vouched_for
        is_checked |= _inside(flow, is_checked)
        # Modules are of one kind if they have one path, which all outermost ones do, whatever their class.
        likeness = kinds << 32 | np.where(flow.records["kind"] == OP, 0, flow.records["op"])
        is_repeat = np.isin(likeness, likeness[is_checked[:-1]]) | flow.flagged(Flag.RECOMPUTED)
        # Only one of the two tools may record these.
        is_excused = np.append(flow.ops_with("view", "index", "cast") & excuses_views, False)
        covered = np.append(is_repeat, False) | is_excused
        # A view or a cast that only one run makes changes no value, so it counts neither way.
        is_idle = ~covered[:-1] & flow.ops_with("view", "cast") & ~paired[:-1]
        self._covered[side] += int((covered & ~left_out & ~of_modules).sum())
        self._totals[side] += len(flow.records) - int((is_idle | (left_out | of_modules)[:-1]).sum())
        is_unexplained = ~compared
        is_unexplained[NONE] = False
        for reason, applies in (  # the first that applies
            (Uncompared.UPDATE, left_out),
            (Uncompared.MODULE, of_modules),
            (Uncompared.INSIDE, is_checked),
            (Uncompared.VIEW, is_excused | np.append(is_idle, False)),
            (Uncompared.REPEAT, covered),
            (Uncompared.AROUND, _around(flow, compared)),
            (Uncompared.UNCHECKED, True),
        ):
            self._reasons[side][reason] += int((is_unexplained & applies).sum())
            is_unexplained &= np.logical_not(applies)
        left = np.flatnonzero(~compared[:-1])
        self.unmatched_counts[side] += len(left)
        ops, counts = np.unique(flow.records["op"][left], return_counts=True)
        self._unmatched_ops[side].update(dict(zip(map(flow.trace.string, ops.tolist()), counts.tolist(), strict=True)))
        room = _NAMES_KEPT - len(self.unmatched[side])
        self.unmatched[side].extend(
            f"step{flow.trace.step}/rank{flow.trace.rank}/{flow.trace.name(i)}" for i in left[:room].tolist()
        )


def _inside(flow: Dataflow, records: Array) -> Array:
    """The records within the calls of these, at any depth and in the same phase."""
    found = np.zeros(len(records), bool)
    for phase in (0, 1):
        in_phase = np.append(flow.records["phase"] == phase, False)
        encloses = np.zeros(len(records), bool)
        encloses[flow.forward[records & in_phase]] = True
        encloses[NONE] = False
        while (inner := np.flatnonzero(encloses[flow.parent] & ~encloses)).size:
            encloses[inner] = True
        found |= in_phase & encloses[flow.parent]
    return found


def _around(flow: Dataflow, records: Array) -> Array:
    """The records whose calls enclose one of these, at any depth and in the same phase."""
    found = np.zeros(len(records), bool)
    for phase in (0, 1):
        in_phase = np.append(flow.records["phase"] == phase, False)
        encloses = np.zeros(len(records), bool)
        calls = flow.parent[records & in_phase]
        while (calls := calls[(calls != NONE) & ~encloses[calls]]).size:
            encloses[calls] = True
            calls = flow.parent[calls]
        found |= in_phase & encloses[flow.forward]
    return found


@dataclass(frozen=True)
class FileCoverage:
    """What was compared of one pair of files, and what limits that."""

    file: StepReader  # the target's
    counts: CoverageCounts
    settings: Differences
    unknown_names: set[str]  # what the mappings name, and this file lacks
    mapping: dict[str, str]  # the modules that were paired, if any have other names
    typical_error: float
    should_stay_close: bool  # nothing is narrower than float32, and no flip has changed what the model is given
    outcomes: list[Outcome]
    other_token: dict[str, Any] | None
    added_errors: dict[str, float]  # by module
    is_coarse: bool  # some tensors are known only by max, min, mean and norm
    was_cut_short: bool
    notes: list[str]
    doubts: list[str]  # each rules out "agrees"


def coverage_of(expect: Expectations, calls: Sequence[CollectiveRecord], blame: Blame) -> FileCoverage:
    target, golden, d = expect.target, expect.golden, expect.distances
    notes, doubts = [], [*d.doubts, *mindstudio.empty_dumps(d)]
    if any(call.has_raised or (target.trace.lost_its_end and not call.is_finished) for call in calls):
        notes.append("a collective of the target never ended; `msprobe check` on the target tells why")
    if target.trace.header.config.get("force_eager") and not golden.is_compiled.any():
        notes.append(
            "the target ran without its compiler; if it goes wrong only when compiled, the compiler is to blame"
        )
    for run, trace in (("target", target.trace), ("golden", golden.trace)):
        notes += [f"{run}: {note['message']}" for note in trace.notes if note["kind"] != scaling.NOTE]
        if trace.lost_its_end:
            where = f" on rank {trace.rank}" if trace.header.is_multi_rank else ""
            doubts.append(f"step {trace.step} of the {run} is incomplete{where}")
        if trace.lacks_records:
            doubts.append(f"the probe failed to record part of the {run}")
        if (nan := nan_result(trace)) is not None:
            doubts.append(f"in the {run}, {nan}")
    errors = target.largest(np.where(d.roundoff > 0, d.relative, 0.0), outputs=True)  # indices have no size
    errors = errors[~target.is_backward & (errors > 0) & np.isfinite(errors)]
    counts = CoverageCounts(set_aside=d.set_aside.records)
    counts.count_file(d)
    return FileCoverage(
        file=target.trace.reader,
        counts=counts,
        settings=differences(target, golden),
        unknown_names=set(d.unknown_names),
        mapping=module_mapping(d),
        typical_error=float(np.median(errors)) if errors.size else 0.0,
        should_stay_close=not is_narrow(expect.roundoff.max()) and not blame.history.flips.has_changed_inputs,
        outcomes=measure_outcomes(d, blame.context.exempt),
        other_token=first_other_token(d),
        added_errors=added_errors(expect),
        is_coarse=bool(d.is_coarse.any()),
        was_cut_short=any(flow.trace.reader.status is not Status.COMPLETE for flow in (target, golden)),
        notes=[*notes, *d.set_aside.notes, *_beyond_old_dumps(d, blame)],
        doubts=[*doubts, *d.set_aside.doubts],
    )


def _beyond_old_dumps(d: Distances, blame: Blame) -> Iterator[str]:
    """What a dump of format 1 cannot show, where that may matter."""
    if all(flow.trace.reader.version > 1 for flow in (d.target, d.golden)):
        return
    if blame.flips and not d.is_exact.any():
        yield "a dump of format 1 has no margins, so a flip is judged only by how many choices changed"
    sizes = d.target.size[(d.error > 0) & ~d.is_exact & ~d.is_coarse]
    if any(map(needs_second_sketch, np.unique(sizes).astype(int).tolist())):
        yield f"a dump of format 1 can miss a fault in one channel of an axis that is a multiple of {WIDTH}"
