"""Which step and rank of the golden goes with which of the target, and what the verdict must say of the rest."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from probe.analysis.compare.step_contents import Step, Work
from probe.analysis.compare.step_order import StepOrder, is_aside, line_up
from probe.config.schema import Numbers, as_numbers, parse_value
from probe.errors import ProbeError, as_ranges
from probe.store.dump import Dump, died_after
from probe.store.header import PRECISION_PROBE
from probe.store.reader import StepReader
from probe.store.schema import Status

_RUNS = ("target", "golden")


@dataclass(frozen=True)
class Chosen:
    """The steps and ranks of the target to which the user has limited a comparison."""

    steps: Numbers
    ranks: Numbers

    @classmethod
    def parse(cls, step: Any, rank: Any, target: Dump) -> "Chosen | None":
        """Refuses a number or a range that the target has nothing of."""
        steps, ranks = (
            Numbers() if value is None else parse_value(f"The {noun}", as_numbers, value)
            for noun, value in (("step", step), ("rank", rank))
        )
        files = [file for part in (target, *target.others.values()) for file in part.files()]
        for noun, numbers in (("step", steps), ("rank", ranks)):
            present = sorted({getattr(file, noun) for file in files})
            for wanted in (Numbers((span,)) for span in numbers.ranges):
                if not any(number in wanted for number in present):
                    raise ProbeError(f"{target.path} has no {noun} {wanted}. It has {noun} {as_ranges(present)}.")
        chosen = cls(steps, ranks)
        if not any(map(chosen.files_of, (target, *target.others.values()))):
            raise ProbeError(f"{target.path} has no file for {chosen}. Leave out the step or the rank.")
        return chosen if steps.ranges or ranks.ranges else None

    def files_of(self, dump: Dump) -> list[StepReader]:
        return [file for file in dump.files() if file.step in self.steps and file.rank in self.ranks]

    def __str__(self) -> str:
        parts = (("step", self.steps), ("rank", self.ranks))
        return " of ".join(f"{noun} {numbers}" for noun, numbers in parts if numbers.ranges)


@dataclass(frozen=True)
class FilePairs:
    """The files that are compared, and those that are left."""

    files: list[tuple[StepReader, StepReader]]
    left: tuple[list[StepReader], list[StepReader]]  # of the target, and of the golden
    notes: list[str]
    doubts: list[str]  # each rules out "agrees"
    runs: tuple[list[Step], list[Step]]
    order: StepOrder

    @property
    def steps(self) -> list[dict[str, int]]:
        """For the JSON."""
        return [{"target": ours.number, "golden": theirs.number} for ours, theirs in self.order.pairs]

    @functools.cached_property
    def begin_apart(self) -> bool:
        """Whether the runs had done different things before the first pair, as a resumed run and a whole one have."""
        if any(ours.number != theirs.number for ours, theirs in self.order.pairs):
            return True
        # A run that numbers its steps from its checkpoint lacks earlier ones that it was told to record.
        return any(run[0].number and run[0].file.header.chosen_steps({run[0].number - 1}) for run in self.runs)

    def notes_on_batch(self, number: int) -> list[str]:
        """For a step of the target whose data differs: whether one run has had the other's batch at another time."""
        pair = next(pair for pair in self.order.pairs if pair[0].number == number)
        if Step.has_data_of(*pair):
            return []
        for side in (0, 1):
            for step in filter(pair[side].has_data_of, self.runs[1 - side]):
                return [
                    f"step {pair[side].number} of the {_RUNS[side]} has the data of the {_RUNS[1 - side]}'s "
                    f"step {step.number}, and not that of its step {pair[1 - side].number}"
                ]
        return []


def is_sharded(job: Dump, whole: Dump) -> bool:
    """Whether one run had several ranks and the other was a single process."""
    has_sketches = all(file.header.tool.always_sketches for dump in (job, whole) for file in dump.files())
    return has_sketches and job.world_size > 1 and whole.world_size == len(whole.ranks) == 1


def pair_files(target: Dump, golden: Dump, *, one_for_all: bool = False, chosen: Chosen | None = None) -> FilePairs:
    """With `one_for_all`, the golden's only rank goes with every rank of the target.

    The `chosen` steps find their partners among all. What was not chosen is then dropped from both runs.
    """
    ranks = {rank: rank for rank in target.ranks}
    if one_for_all or len(target.ranks) == len(golden.ranks) == 1:
        ranks = dict.fromkeys(ranks, golden.ranks[0])
    rank = min(ranks, key=lambda ours: (ranks[ours] not in golden.ranks, ours))
    runs = _steps_of(target, rank), _steps_of(golden, ranks[rank])
    order, our_files, their_files = line_up(*runs), target.files(), golden.files()
    if chosen is not None:
        order = order._replace(pairs=[pair for pair in order.pairs if pair[0].number in chosen.steps])
        our_files = chosen.files_of(target)
        steps = {theirs.number for _, theirs in order.pairs} if chosen.steps.ranges else set(golden.steps)
        their_ranks = {*filter(chosen.ranks.__contains__, golden.ranks), *(ranks[file.rank] for file in our_files)}
        their_files = [file for file in their_files if file.step in steps and file.rank in their_ranks]
    partners = {ours.number: theirs.number for ours, theirs in order.pairs}
    found = ((file, golden.file(partners.get(file.step, -1), ranks[file.rank])) for file in our_files)
    files = [(ours, theirs) for ours, theirs in found if theirs is not None]
    paired = {id(file) for pair in files for file in pair}
    left = [f for f in our_files if id(f) not in paired], [f for f in their_files if id(f) not in paired]

    lone_ranks = list(_lone_ranks(files, left))
    notes = [*_renumbering(order), *lone_ranks, *_lone_steps(files, left)]
    doubts = [*lone_ranks, *_doubts_on_the_start(order)]
    if chosen is not None:
        notes.append(f"the verdict speaks only for {chosen}")
        doubts += _chosen_but_absent(chosen, our_files, partners)
    if chosen is None or not chosen.steps.ranges:
        doubts += _late_deaths(files, left, (target, golden))
        doubts += [*_mostly_unpaired(order, runs[0]), *_gaps(order, runs), *_early_ends(order, runs, (target, golden))]
    return FilePairs(files, left, notes, doubts, runs, order)


def _steps_of(dump: Dump, rank: int) -> list[Step]:
    return [Step(list(files), rank) for _, files in itertools.groupby(dump.files(), lambda file: file.step)]


# ---- notes ----


def notes_on_same_recording(target: Dump, golden: Dump) -> Iterator[str]:
    """If all files of one are files of the other, or copies of them."""
    ours, theirs = (
        {(f.step, f.rank, f.header.run if f.header.tool == PRECISION_PROBE else f.path.resolve()) for f in dump.files()}
        for dump in (target, golden)
    )
    if ours <= theirs or theirs <= ours:
        yield "the target and the golden are the same recording, so this says nothing about two runs; check the paths"


def _renumbering(order: StepOrder) -> Iterator[str]:
    if any(ours.number != theirs.number for ours, theirs in order.pairs):
        ours, theirs = (as_ranges(pair[side].number for pair in order.pairs) for side in (0, 1))
        yield f"step {ours} of the target was paired with step {theirs} of the golden"


def _lone_steps(files: Sequence[tuple[StepReader, StepReader]], left: Sequence[list[StepReader]]) -> Iterator[str]:
    for side, run in enumerate(_RUNS):
        ranks, steps = {pair[side].rank for pair in files}, {pair[side].step for pair in files}
        if lone := sorted({file.step for file in left[side] if file.rank in ranks} - steps):
            yield f"only the {run} has step {as_ranges(lone)}, which was not compared"


# ---- doubts ----


def _lone_ranks(files: Sequence[tuple[StepReader, StepReader]], left: Sequence[list[StepReader]]) -> Iterator[str]:
    for side, run in enumerate(_RUNS):
        ranks, steps = {pair[side].rank for pair in files}, {pair[side].step for pair in files}
        if lone := sorted({file.rank for file in left[side]} - ranks):
            yield f"only the {run} has rank {as_ranges(lone)}"
        by_step = collections.defaultdict(list)
        for file in left[side]:
            if file.rank in ranks and file.step in steps:
                by_step[file.step].append(file.rank)
        for step, lone in by_step.items():
            yield f"only the {run} has rank {as_ranges(lone)} of step {step}"


def _doubts_on_the_start(order: StepOrder) -> Iterator[str]:
    if order.may_have_skipped is not None and order.pairs:
        run, other = _RUNS[order.may_have_skipped], _RUNS[1 - order.may_have_skipped]
        yield (
            f"the {run} lacks the {other}'s first steps, and its weights do not show that it was resumed, so it may "
            f"have skipped a batch (if not, record only the {other}'s later steps, with --step)"
        )


def _chosen_but_absent(chosen: Chosen, files: Sequence[StepReader], partners: Mapping[int, int]) -> Iterator[str]:
    for step, of_step in itertools.groupby(files, lambda file: file.step):
        present = list(of_step)
        header = present[0].header
        wanted = header.chosen_ranks({rank for rank in range(header.world_size) if rank in chosen.ranks})
        if step not in partners and chosen.steps.ranges:
            yield f"step {step} of the target has no partner"
        elif header.is_multi_rank and (absent := sorted(wanted - {file.rank for file in present})):
            yield f"rank {as_ranges(absent)} of step {step} is missing from the target"


def _mostly_unpaired(order: StepOrder, target: Sequence[Step]) -> Iterator[str]:
    """Warm-ups do not count, nor do the steps before the golden was resumed."""
    paired = {ours.number for ours, _ in order.pairs}
    lone = [step for step in target if step.number not in paired and step not in order.passed_over]
    if len(lone) > len(paired):
        yield "most steps of the target have no partner"


def _gaps(order: StepOrder, runs: Sequence[Sequence[Step]]) -> Iterator[str]:
    """A step in which nothing ran has no file. If the other run did real work at that point, a batch was left out."""
    for side, run in enumerate(runs):
        positions = {step: position for position, step in enumerate(run)}
        for before, after in itertools.pairwise(order.pairs):
            own, other = after[side], after[1 - side]
            between = run[positions[before[side]] + 1 : positions[own]]
            lacking = {other.number - own.number + step.number for step in between if not is_aside(step, own)}
            header = other.file.header
            has_gaps = header.config.get("dump_enable") is not None or header.config.get(
                "request_id"
            )  # as it was told to
            if not has_gaps and (empty := sorted(header.chosen_steps(lacking))):
                yield f"the {_RUNS[1 - side]} has nothing in step {as_ranges(empty)}, unlike the {_RUNS[side]}"


def _early_ends(order: StepOrder, runs: Sequence[Sequence[Step]], dumps: Sequence[Dump]) -> Iterator[str]:
    """A run that dies between two steps leaves only whole files. It shows by lacking steps that it was to record."""
    for last, side in itertools.product(order.pairs[-1:], (0, 1)):
        end, other_end = last[side], last[1 - side]
        is_whole_run = end.file.path.parent.parent == dumps[side].path  # and not one step that the user picked
        if not is_whole_run or not all(_is_empty(step, end) for step in runs[side] if step.number > end.number):
            continue
        later = {end.number + step.number - other_end.number: step for step in runs[1 - side]}
        chosen = end.file.header.chosen_steps({number for number in later if number > end.number})
        if not all(_is_empty(later[number], other_end) for number in chosen):
            yield (
                f"the {_RUNS[side]} ends after step {end.number} and the {_RUNS[1 - side]} goes on, so it may have "
                "died (if it was meant to end there, record it with --step)"
            )


def _late_deaths(
    files: Sequence[tuple[StepReader, StepReader]], left: Sequence[list[StepReader]], dumps: Sequence[Dump]
) -> Iterator[str]:
    """A run that fails after the last compared step, at a point that the other run was to record too."""
    for last, side in itertools.product(files[-1:], (0, 1)):
        end, other_end = last[side], last[1 - side]
        deaths = [file.step + 1 for file in dumps[side].files() if died_after(file)]
        deaths += [file.step for file in left[side] if file.status is Status.INTERRUPTED and file.step > end.step]
        is_whole_run = all(file.path.parent.parent == dump.path for file, dump in zip(last, dumps, strict=True))
        if is_whole_run and other_end.header.chosen_steps({other_end.step + step - end.step for step in deaths}):
            step = min(deaths) - 1
            yield f"the {_RUNS[side]} ends after step {step} with an error (to judge only that far, give --step)"


def _is_empty(step: Step, earlier: Step) -> bool:
    """As what a program does after its last update is. A program without modules has no other steps."""
    return step.work is Work.NOTHING and is_aside(step, earlier)
