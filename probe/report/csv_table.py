"""A comparison as a table with a row for each tensor or argument: mindstudio-probe's columns, and then ours."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from probe.analysis.dataflow import MODULE, PARAMETER_GRAD, Dataflow
from probe.analysis.elementwise import IDENTICAL, agreement
from probe.analysis.equal_rows import EqualRows
from probe.analysis.grades import FileGrades, Grade, Measurement
from probe.analysis.rows import Entry, RecordTable, SlotPair, SlotValue
from probe.forms import Symbol
from probe.progress import track
from probe.records import PHASES
from probe.report.spreadsheets import Cell
from probe.report.stacks import shown_frames
from probe.store.schema import NONE

_ABSENT = "N/A"
_STATISTICS = ("max", "min", "mean", "norm")
_FROM_STATISTICS = (
    *("Max diff", "Min diff", "Mean diff", "L2norm diff"),
    *("MaxRelativeErr", "MinRelativeErr", "MeanRelativeErr", "NormRelativeErr"),
)
_FROM_TENSORS = (
    *("Cosine", "EucDist", "MaxAbsErr", "MaxRelativeErr"),
    *("One Thousandth Err Ratio", "Five Thousandths Err Ratio"),
)
_OURS = (
    "Step",
    "Rank",
    "Module",
    "Phase",
    "Source",
    "Status",
    "Relative Error",
    "Explained By Rounding",
    "Measured From",
    "Target NaN Or Inf",
    "Golden NaN Or Inf",
)


def has_tensors(graded_files: Sequence[FileGrades]) -> bool:
    """Whether the table gets the columns that need the elements."""
    readers = [reader for g in graded_files if g.partners for reader in (g.target, g.partners.golden)]
    return bool(readers) and all(reader.header.task == "tensor" for reader in readers)


def header(with_tensors: bool) -> list[str]:
    return [
        *(f"{run} {what}" for what in ("Name", "Dtype", "Tensor Shape", "Requires_grad") for run in ("NPU", "Bench")),
        *(_FROM_TENSORS if with_tensors else _FROM_STATISTICS),
        *(f"{run} {what}" for run in ("NPU", "Bench") for what in ("max", "min", "mean", "l2norm")),
        *("Requires_grad Consistent", "Result", "Err_message", "NPU_Stack_Info"),
        *(["Data_name"] if with_tensors else []),
        *_OURS,
    ]


def rows(table: RecordTable, with_tensors: bool, skip_equal: bool) -> Iterator[list[Cell]]:
    ours, theirs, equal = _Run(table.target), _Run(table.golden or table.target), EqualRows(table)
    with table.opened():
        for at in track(range(len(table.order)), "records"):
            entry = Entry._make(table.order[at].tolist())
            pairs = [pair for pair in table.slots(entry) if not (skip_equal and equal.has_slot(entry, pair))]
            if not pairs:
                continue
            grade, limit = table.grades.item(at), table.limits.item(at)
            trace, record = table.record_of(entry)
            _, _, _, phase, _, _, _, _, _, module, stack_index, *_ = trace.records[record].item()
            stack, (our_name, their_name) = trace.stack(stack_index), table.names(entry)
            place = (*table.graded.place, trace.string(module), PHASES[phase], stack.source, str(Grade(grade)))
            frames = _mindstudio_stack(shown_frames(stack.frames))
            for pair in pairs:
                our_label = ours.name(our_name, entry.target, pair.side, pair.target)
                names = our_label, theirs.name(their_name, entry.golden, pair.side, pair.golden)
                dtype, shape, needs = _type(pair.target)
                golden_dtype, golden_shape, golden_needs = _type(pair.golden)
                a, b = ours.statistics(pair.target), theirs.statistics(pair.golden)
                yield [
                    *names,
                    *(dtype, golden_dtype, shape, golden_shape, needs, golden_needs),
                    *(_from_tensors(table, pair) if with_tensors else _from_statistics(a, b, table.measurement(pair))),
                    *a,
                    *b,
                    needs == golden_needs,
                    *_result(table, entry, grade, limit, pair),
                    frames,
                    *([str(list(names))] if with_tensors else []),
                    *place,
                    *_measurement(table, pair, limit),
                    ours.nonfinite(pair.target),
                    theirs.nonfinite(pair.golden),
                ]
                frames = _ABSENT


class _Run:
    """The cells that describe one run's side of a row."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._statistics = flow.summaries[list(_STATISTICS)]  # a view
        self._nonfinite = flow.statistic("nan_count") + flow.statistic("inf_count")

    def name(self, record_name: str | None, record: int, side: str, held: SlotValue | None) -> str:
        if held is None:
            return _ABSENT
        if not held.slot[:1].isdigit():
            kind = self._flow.kind(record)
            if kind == PARAMETER_GRAD:
                return f"{record_name}.{held.slot}"
            if kind == MODULE and side == "input" and held.slot in self._parameters:
                side = "parameters"
        return f"{record_name}.{side}.{held.slot}"

    def statistics(self, held: SlotValue | None) -> Sequence[Cell]:
        """Max, min, mean and norm. A plain value stands for all four."""
        if held is not None and held.row == NONE:
            return [held.value if isinstance(held.value, int | float | str) else repr(held.value)] * 4
        if held is None or (summary := self._flow.summary_index.item(held.row)) == NONE:
            return [_ABSENT] * 4
        return list(self._statistics.item(summary))

    def nonfinite(self, held: SlotValue | None) -> int | None:
        """The number of NaN and Inf, which the statistics leave out."""
        return None if held is None or held.row == NONE else self._nonfinite.item(held.row) or None

    @functools.cached_property
    def _parameters(self) -> set[str]:
        """A dump does not tell a module's parameters from its keywords, unless they got a gradient."""
        return {"weight", "bias", *self._flow.parameter_names}


def _type(held: SlotValue | None) -> tuple[Cell, Cell, Cell]:
    if held is None:
        return _ABSENT, _ABSENT, _ABSENT
    if held.row == NONE:
        return f"<class '{'str' if isinstance(held.value, str) else type(held.value).__name__}'>", "[]", _ABSENT
    return f"torch.{held.value.dtype}", _shape(held.value.shape), held.value.requires_grad


@functools.lru_cache(maxsize=1024)
def _shape(shape: tuple[int, ...]) -> str:
    return str(list(shape))


def _from_statistics(ours: Sequence[Any], theirs: Sequence[Any], measurement: Measurement | None) -> list[Cell]:
    if ours[0] is _ABSENT or theirs[0] is _ABSENT or measurement is Measurement.SHARDS:
        return [_ABSENT] * 8
    if ours == theirs:
        return [0] * 8
    if isinstance(ours[0], str) or isinstance(theirs[0], str):
        return ["Diff"] * 8
    gaps = [0 if a == b else a - b for a, b in zip(ours, theirs, strict=True)]
    return [*gaps, *map(_percentage, gaps, theirs)]


def _percentage(gap: float, golden: float) -> Cell:
    if not gap or math.isnan(gap):
        return gap
    return f"{abs(gap / golden) * 100}%" if golden else math.inf


def _from_tensors(table: RecordTable, pair: SlotPair) -> Sequence[Cell]:
    if pair.error == 0 and table.measurement(pair) is not Measurement.STATISTICS:
        return IDENTICAL
    if pair.target is None or pair.golden is None or NONE in (pair.target.row, pair.golden.row):
        return ["unsupported"] * 6
    if (values := table.values(pair)) is None:
        return [_ABSENT] * 6
    return agreement(*values) if values[0].squeeze().shape == values[1].squeeze().shape else ["shape unmatched"] * 6


def _result(table: RecordTable, entry: Entry, grade: int, limit: float, pair: SlotPair) -> tuple[str, str]:
    """What a suspect made is an error. What only follows from it, or could not be compared, is a warning."""
    ours, theirs = pair.target, pair.golden
    is_plain = pair.either.row == NONE
    differs = is_plain and _differ(ours, theirs)
    if grade == Grade.SUSPECT and (
        differs or (pair.side == "output" and (pair.error != 0 or not limit > 0)) or pair.error > limit
    ):
        return _finding("error", table.graded.remarks[entry.target])
    if math.isinf(pair.error):
        level = "error" if grade >= Grade.DIFFERS else "warning"
        return _finding(level, "the two differ in shape, or in their number of NaN, Inf or mask values")
    if (NONE in entry or not is_plain) and (ours is None or theirs is None):
        return _finding("warning", f"only the {'target' if ours else 'golden'} has it")
    if grade == Grade.NOT_JUDGED and not is_plain and math.isnan(pair.error):
        return _finding("warning", "it could not be compared")
    if differs:
        return _finding("warning", "the argument differs")
    if pair.error > limit and grade == Grade.INHERITS:
        return _finding("warning", "it inherits the error of a suspect")
    if pair.error > limit:
        return _finding("warning", "it differs by more than rounding explains")
    return "pass", "[]"


def _differ(ours: SlotValue | None, theirs: SlotValue | None) -> bool:
    """Devices, dtypes and objects say nothing about the numbers."""
    a, b = (None if held is None else held.value for held in (ours, theirs))
    return a != b and repr(a) != repr(b) and not isinstance(a, Symbol) and not isinstance(b, Symbol)


def _finding(level: str, message: str) -> tuple[str, str]:
    return level, str([f"{level}: {message}"])


def _measurement(table: RecordTable, pair: SlotPair, limit: float) -> tuple[Cell, Cell, Cell]:
    if (measurement := table.measurement(pair)) is None:
        return None, None, None
    explained = float(f"{limit:.3g}") if pair.side == "output" and not math.isnan(limit) else None
    return float(f"{pair.error:.6g}"), explained, measurement.name.lower()


@functools.lru_cache(maxsize=1024)
def _mindstudio_stack(frames: tuple[str, ...]) -> str:
    """Innermost first, without the frames by which torch calls a module, which would double the table's size."""
    frames = tuple(frame for frame in frames if "torch/nn/modules/module.py" not in frame)
    spelt = [re.sub(r"^(.*):(\d+) in (.*)$", r"File \1, line \2, in \3", frame) for frame in reversed(frames)]
    return str(spelt) if spelt else _ABSENT
