"""Charts for a suspect whose tensors were kept: the values on both sides, and where in the tensor they differ."""

from typing import NamedTuple

import numpy as np

from probe.analysis.elementwise import ErrorMap, Histograms, agreement, error_map, histograms
from probe.analysis.result import Suspect
from probe.analysis.rows import RecordTable, SlotPair, elements
from probe.dtypes import NEARLY_INFINITE
from probe.records import Array


class CloseUp(NamedTuple):
    """The charts of one suspect."""

    tensor: str  # "output.0"
    labels: tuple[str, str]  # of the two histograms
    histograms: Histograms
    errors: ErrorMap | None  # None if the shapes differ


def close_up(table: RecordTable, suspect: Suspect) -> CloseUp | None:
    if suspect.index is None:
        return None
    view = _close_up(table, suspect, list(table.slots(table.entry(suspect.index))))
    is_one_number = view is not None and view.errors is not None and view.errors.shape == (1,) * len(view.errors.shape)
    return None if is_one_number else view  # the table of its arguments has said all


def _close_up(table: RecordTable, suspect: Suspect, slots: list[SlotPair]) -> CloseUp | None:
    if table.graded.command == "overflow_check":
        return _of_overflow(table, slots)
    if table.graded.command == "check":
        return _of_replay(table, suspect)
    return _of_comparison(table, suspect, slots)


def _of_comparison(table: RecordTable, suspect: Suspect, slots: list[SlotPair]) -> CloseUp | None:
    """The tensor that the reason speaks of, or else the output that differs most."""

    def interest(pair: SlotPair) -> tuple[bool, bool, float]:
        return f"{suspect.name}.{_name(pair)}" == suspect.evidence.get("tensor"), pair.side == "output", pair.error

    for pair in sorted((pair for pair in slots if pair.error > 0), key=interest, reverse=True):
        if (values := table.values(pair)) is not None:
            return _side_by_side(_name(pair), "golden", *values)
    return None


def _of_replay(table: RecordTable, suspect: Suspect) -> CloseUp | None:
    from probe.analysis.replay import float64_result  # imports torch

    assert suspect.index is not None
    trace, slot = table.target.trace, suspect.evidence.get("slot")
    if slot is None or (reference := float64_result(trace, suspect.index, slot)) is None:
        return None
    recorded = trace.record(suspect.index).outputs[slot].numpy()
    if recorded.shape == reference.shape and np.isfinite(judged := suspect.evidence["error"]):
        size = np.linalg.norm(reference[np.abs(reference) < NEARLY_INFINITE])
        if agreement(recorded, reference).distance < judged * size / 2:
            return None  # what failed is the result of `--device`, which is not in the dump
    return _side_by_side(f"output.{slot}", "float64", recorded, reference)


def _of_overflow(table: RecordTable, slots: list[SlotPair]) -> CloseUp | None:
    """What went in beside what came out."""
    flow = table.target

    def severity(pair: SlotPair) -> tuple[bool, float]:
        summary = flow.summary(pair.either.row)
        if summary is None:
            return False, 0.0
        return bool(summary["nan_count"] + summary["inf_count"]), max(summary["max"], -summary["min"])

    ranked = sorted(slots, key=severity, reverse=True)
    given, made = (next((pair for pair in ranked if pair.side == side), None) for side in ("input", "output"))
    if made is None or (values := elements(flow, made.target)) is None or not values.size:
        return None
    source = elements(flow, given.target) if given else None
    labels = _name(made), _name(given) if given and source is not None else ""
    return CloseUp(_name(made), labels, histograms(values, source), error_map(values, None))


def _side_by_side(tensor: str, label: str, ours: Array, theirs: Array) -> CloseUp:
    same_kind = np.iscomplexobj(ours) == np.iscomplexobj(theirs)
    fits = ours.size and same_kind and ours.squeeze().shape == theirs.squeeze().shape
    return CloseUp(tensor, ("target", label), histograms(ours, theirs), error_map(ours, theirs) if fits else None)


def _name(pair: SlotPair) -> str:
    return f"{pair.side}.{pair.either.slot}"
