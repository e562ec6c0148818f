"""What tells one step of a run from another: how far it got, the weights that it read, and the data it was given."""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probe.analysis import estimates
from probe.analysis.dataflow import MODULE, OP, Dataflow
from probe.dtypes import is_narrow
from probe.records import Array
from probe.store import scaling
from probe.store.reader import StepReader
from probe.store.schema import NONE, Status
from probe.store.trace import Trace

_SAMPLED = 32  # tensors of each kind
_SAME_FLOATS = 0.02  # a few roundings to bfloat16; two batches are about 1 apart
_SAME_INTEGERS = 1e-6
_EQUAL = 1e-9  # stands for a distance of 0, which has no logarithm


class Work(enum.IntEnum):
    """How far a step got."""

    NOTHING = 0  # it never called the model
    FORWARD = 1
    BACKWARD = 2
    UPDATE = 3


class _Sample(NamedTuple):
    """The first few distinct tensors of a kind. They are found by content, so their names and order may differ."""

    summaries: Array
    sizes: Array
    roundoffs: Array

    @classmethod
    def of(cls, flow: Dataflow, rows: Array) -> "_Sample":
        rows = rows[(flow.summary_index[rows] != NONE) & (flow.size[rows] > 0)]
        rows = rows[np.sort(np.unique(flow.digests[rows], return_index=True)[1])[:_SAMPLED]]
        return cls(flow.summaries[flow.summary_index[rows]], flow.size[rows], flow.roundoff[rows])

    def nearest(self, other: "_Sample") -> Array:
        """For each tensor, the relative distance to the nearest of its size in `other`. Infinite if there is none."""
        ours, theirs = self.summaries[:, None], other.summaries[None, :]
        with np.errstate(all="ignore"):
            distances = estimates.sketch_norms(ours["sketch"].astype(np.float64) - theirs["sketch"])
            distances /= np.maximum(np.maximum(ours["sketched_norm"], theirs["sketched_norm"]), _EQUAL)
            # mindstudio-probe's statistics have no sketch.
            span = np.maximum(ours["max"] - ours["min"], np.abs(ours["max"]) + _EQUAL)
            gaps = (np.abs(ours["max"] - theirs["max"]) + np.abs(ours["min"] - theirs["min"])) / span
        distances = np.where(np.isnan(distances), gaps, distances)
        is_comparable = (self.sizes[:, None] == other.sizes) & ~np.isnan(distances)
        return np.asarray(np.where(is_comparable, distances, np.inf).min(axis=1, initial=np.inf))

    def lies_within(self, other: "_Sample") -> bool:
        limits = np.where(self.roundoffs > 0, _SAME_FLOATS, _SAME_INTEGERS)
        return bool(len(limits) and (self.nearest(other) <= limits).all())

    def equals(self, other: "_Sample") -> bool:
        return np.array_equal(self.summaries["digest"], other.summaries["digest"])


class _Contents(NamedTuple):
    work: Work
    weights: _Sample
    data: _Sample
    updates: float | None  # the optimizer's own count of its earlier steps
    is_narrow: bool
    devices: frozenset[str]


class Step:
    """One step of a run. Its contents are those of one rank's file, and are read when they are first asked for."""

    def __init__(self, files: Sequence[StepReader], rank: int) -> None:
        self.number = files[0].step
        self.file = next((file for file in files if file.rank == rank), files[0])
        self.is_complete = all(file.status is Status.COMPLETE for file in files)

    @functools.cached_property
    def _contents(self) -> _Contents:
        flow = Dataflow(Trace(self.file))
        is_parameter = _parameters(flow)
        weights = _weights(flow, is_parameter)
        return _Contents(
            _work(flow),
            _Sample.of(flow, weights),
            _Sample.of(flow, _data(flow, is_parameter)),
            _updates(flow),
            bool(is_narrow(flow.roundoff.max())),
            frozenset(flow.slot(row).layout.device.partition(":")[0] for row in weights[:1].tolist()),
        )

    @property
    def work(self) -> Work:
        return self._contents.work

    @property
    def has_dummy_data(self) -> bool:
        """Whether the model was given nothing but constants, such as zeros."""
        data = self._contents.data
        return bool((data.sizes > 1).any() and (data.summaries["max"] == data.summaries["min"]).all())

    def has_data_of(self, other: "Step") -> bool:
        """One of the two may have more, such as a mask, or a warm-up pass within the step."""
        ours, theirs = self._contents.data, other._contents.data
        return ours.lies_within(theirs) or theirs.lies_within(ours)

    def has_weights_of(self, other: "Step") -> bool:
        """Bit for bit."""
        return self._contents.weights.equals(other._contents.weights)

    def repeats(self, other: "Step") -> bool:
        data = self._contents.data
        is_same = self.work == other.work and self.has_weights_of(other) and data.equals(other._contents.data)
        return is_same and len(data.sizes) > 0

    def has_update_count_of(self, other: "Step") -> bool:
        return self._contents.updates is not None and self._contents.updates == other._contents.updates

    def is_as_trained_as(self, other: "Step") -> bool:
        """Whether only a cast can lie between their weights."""
        limit = max(self._contents.weights.roundoffs.max(initial=0), other._contents.weights.roundoffs.max(initial=0))
        is_near = self.has_weights_of(other) or self.weight_distance(other) <= limit
        return is_near and self._contents.updates == other._contents.updates

    def weight_distance(self, other: "Step") -> float:
        """A geometric mean, so that a few wrong weights count for little. It is 1 if none can be compared."""
        distances = self._contents.weights.nearest(other._contents.weights)
        distances = distances[np.isfinite(distances)]
        return float(np.exp(np.log(distances + _EQUAL).mean())) if distances.size else 1.0

    def rounds_like(self, other: "Step") -> bool:
        """Whether both ran in float32 or better on one kind of device, so that training keeps their weights close."""
        ours, theirs = self._contents, other._contents
        return not ours.is_narrow and not theirs.is_narrow and ours.devices == theirs.devices


def _work(flow: Dataflow) -> Work:
    was_skipped = any(mark.stage is scaling.Stage.SKIPPED for mark in scaling.read_marks(flow.trace.reader))
    if flow.optimizer_steps.any() or was_skipped:
        return Work.UPDATE
    if flow.is_backward.any():
        return Work.BACKWARD
    calls_a_module = flow.of_kind(MODULE).any() or (flow.records["parent"] != NONE).any()
    return Work.FORWARD if calls_a_module else Work.NOTHING


def _forward_inputs(flow: Dataflow, records: Array) -> Array:
    return np.asarray((records & ~flow.in_backward)[flow.owner] & ~flow.is_output)


def _parameters(flow: Dataflow) -> Array:
    """The rows in which parameters are read. Where modules have no records, they are the leaves that ops train."""
    if not flow.of_kind(MODULE).any():
        is_first = np.isin(np.arange(len(flow.owner)), flow.records["first_input"])
        is_leaf = flow.requires_grad & (flow.origin == NONE)
        return np.asarray(_forward_inputs(flow, flow.of_kind(OP)) & is_leaf & ~is_first)
    names = flow.parameter_names | {"weight", "bias"}
    is_named = flow.per_row(lambda slot, _: slot.rpartition(".")[2] in names) > 0
    return np.asarray(_forward_inputs(flow, flow.of_kind(MODULE)) & is_named)


def _weights(flow: Dataflow, is_parameter: Array) -> Array:
    """The trained matrices, if there are any. A frozen one never moves, and noise may be all that moves a vector."""
    is_matrix = flow.per_row(lambda _, layout: len(layout.shape) > 1) > 0
    for is_better in (flow.requires_grad, is_matrix):
        if (is_parameter & is_better).any():
            is_parameter = is_parameter & is_better
    return np.flatnonzero(is_parameter)


def _data(flow: Dataflow, is_parameter: Array) -> Array:
    """What the model was given in each of its calls. The model is the outermost module with the most records."""
    calls = np.flatnonzero(flow.is_model_call & ~flow.in_backward)
    if calls.size:
        contents = np.bincount(_outermost(flow), minlength=len(flow.parent))
        stems = flow.records["stem"][calls]
        calls = calls[stems == stems[contents[calls].argmax()]]
    else:  # its first op will do
        ops = np.flatnonzero(flow.any_row(_forward_inputs(flow, flow.of_kind(OP)) & ~is_parameter))
        inside = ops[flow.records["parent"][ops] != NONE]
        calls = (inside if inside.size else ops)[:1]
    return np.flatnonzero(np.isin(flow.owner, calls) & ~flow.is_output & ~is_parameter)


def _outermost(flow: Dataflow) -> Array:
    """For each record, the outermost call around it, or itself."""
    outermost = np.arange(len(flow.records))
    while (inner := np.flatnonzero(flow.parent[outermost] != NONE)).size:
        outermost[inner] = flow.parent[outermost[inner]]
    return outermost


def _updates(flow: Dataflow) -> float | None:
    for record in np.flatnonzero(flow.optimizer_steps)[:1].tolist():
        for slot in flow.inputs(record):
            if slot.name.startswith("step.") and (summary := flow.summary(slot.row)) is not None:
                return float(summary["max"])
    return None
