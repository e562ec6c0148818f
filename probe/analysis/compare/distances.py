"""How far each tensor of the target is from its partner in the golden. Knows nothing about tolerances."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from probe.analysis import estimates
from probe.analysis.compare import loss_scale, mindstudio
from probe.analysis.compare.align import Alignment
from probe.analysis.compare.renames import without_wrappers
from probe.analysis.dataflow import OP, Dataflow, Slot, groups
from probe.analysis.estimates import SKETCH_RESOLUTION
from probe.dtypes import FORMATS
from probe.op_facts import ignored_slots
from probe.rank_lists import unpacked
from probe.records import Array, Layout
from probe.store.schema import NONE
from probe.store.tensor_names import TensorName
from probe.summary.keys import extreme_limit

_BLOCK = 1 << 16


class Distances:
    """Arrays over the target's rows. `error` is NaN where nothing was compared, and infinite where the two tensors
    differ in shape or in their number of NaN, Inf or mask values. Where `is_coarse`, it is only a lower bound."""

    def __init__(self, target: Dataflow, golden: Dataflow, alignment: Alignment) -> None:
        self.target, self.golden, self.golden_of = target, golden, alignment.golden_of
        self.partner = np.full(len(target.owner), NONE)
        self.same_shape, self.same_dtype = np.ones((2, len(self.partner)), bool)
        self.is_ignored = np.zeros(len(self.partner), bool)  # its elements mean nothing
        self.is_term = np.zeros(len(self.partner), bool)  # its error is that of its sum over ranks, and not its own
        self._pair_rows()
        self._pair_named_rows(alignment)
        self.is_ignored |= loss_scale.divide_out(target, golden, self.partner)
        self.roundoff = np.maximum(target.roundoff, golden.roundoff[self.partner])
        self.norm = np.maximum(target.statistic("sketched_norm"), self._golden("sketched_norm"))
        self.same_bits = (target.digests == golden.digests[self.partner]) & self.same_shape & self.same_dtype
        self.same_bits &= (target.scale == golden.scale[self.partner]) | (self.norm == 0)
        self.is_exact = np.zeros(len(self.partner), bool)
        self.is_across_tools = mindstudio.is_peers(target) != mindstudio.is_peers(golden)
        self.is_coarse = estimates.rows_without_sketch(target) | estimates.rows_without_sketch(golden)[self.partner]
        self.is_coarse &= self.partner != NONE
        if not (estimates.has_checksums(target) and estimates.has_checksums(golden)):
            self.same_bits &= ~self.is_coarse
        self.error = self._measure()
        with np.errstate(all="ignore"):
            self.relative = np.where(self.error == 0, 0.0, self.error / self.norm)
            self.shift = self._measure_coarsely() if self.is_coarse.any() else self.relative  # see `coarse.Estimate`
            self.accumulated = mindstudio.accumulated_gradients(target, golden, self.shift)
            self.is_ignored[self.accumulated] = True
            self.error[self.accumulated] = self.relative[self.accumulated] = self.shift[self.accumulated] = np.nan
            self.stretch = np.nan_to_num(
                (target.statistic("sketched_norm") - self._golden("sketched_norm")) / self.norm
            )

    def values(self, row: int) -> tuple[Array, Array] | None:
        """The elements of a tensor and its partner, if both were kept."""
        sides = ((self.target, row), (self.golden, int(self.partner[row])))
        blobs = [int(flow.trace.tensors["blob"][at]) if at != NONE else NONE for flow, at in sides]
        if NONE in blobs or not self.same_shape[row] or self.is_coarse[row]:
            return None
        ours, theirs = (flow.values(at) for flow, at in sides)
        return ours, theirs

    def _golden(self, statistic: str) -> Array:
        column: Array = self.golden.statistic(statistic)[self.partner]
        return column

    def _pair_rows(self) -> None:
        ours = np.flatnonzero(self.golden_of != NONE)
        a, b = self.target.records[ours], self.golden.records[self.golden_of[ours]]
        for form, start in (("inputs", "first_input"), ("outputs", "first_output")):
            _, forms = np.unique(a[form].astype(np.int64) << 32 | b[form], return_inverse=True)
            for members in groups((forms << 32 | a["op"]) * 2 + a["phase"]):
                first = members[0]
                left, right = self.target.layouts(int(a[form][first])), self.golden.layouts(int(b[form][first]))
                is_forward_op = a["kind"][first] == OP and not a["phase"][first]
                ignored = ignored_slots(self.target.op(ours[first]), form == "outputs") if is_forward_op else set()
                for offset, (name, _) in enumerate(left):
                    if name in ignored or name.partition(".")[0] in ignored:
                        self.is_ignored[a[start][members] + offset] = True
                for i, j in _pair_slots(left, right):
                    self._pair(a[start][members] + i, b[start][members] + j, left[i][1], right[j][1])

    def _pair_named_rows(self, alignment: Alignment) -> None:
        for record, names in alignment.slot_pairs.items():
            for our_name, their_name in names:
                ours = _find_slot(self.target, record, our_name)
                theirs = _find_slot(self.golden, int(self.golden_of[record]), their_name)
                if ours and theirs:
                    self._pair(ours.row, theirs.row, ours.layout, theirs.layout)
                else:
                    missing = their_name if ours else our_name
                    alignment.unknown_names.append(f"slot {missing.slot} of {missing.record}")

    def _pair(self, rows: Any, partners: Any, ours: Layout, theirs: Layout) -> None:
        self.partner[rows] = partners
        self.same_shape[rows] = (
            squeezed(ours.value_shape) == squeezed(theirs.value_shape) or not ours.size + theirs.size
        )
        self.same_dtype[rows] = ours.value_dtype == theirs.value_dtype
        dtypes = {ours.value_dtype, theirs.value_dtype}
        if "bool" in dtypes and dtypes & FORMATS.keys():  # one mask, spelt in two ways
            self.is_ignored[rows] = True

    def _measure(self) -> Array:
        target, golden = self.target, self.golden
        self.is_ignored |= (target.may_be_uninitialised | golden.may_be_uninitialised[self.partner]) & ~self.same_bits
        # A call that hands its input back has no node, and shows the gradient of all uses rather than its own.
        hands_back_in_one = target.hands_back != golden.hands_back[self.golden_of]
        self.is_ignored |= hands_back_in_one[target.owner] & (self.partner != NONE)
        known = (target.summary_index != NONE) & (golden.summary_index[self.partner] != NONE) & ~self.is_ignored
        masked = target.statistic("inf_count") + target.statistic("extreme_count")
        alike = self.same_shape & (target.statistic("nan_count") == self._golden("nan_count"))
        alike &= masked == self._golden("inf_count") + self._golden("extreme_count")
        alike |= self.is_coarse & self.same_shape
        error = np.where(known, np.where(alike, 0.0, np.inf), np.nan)
        rows = np.flatnonzero(known & alike & ~self.same_bits & ~self.is_coarse)
        for block in np.split(rows, range(_BLOCK, len(rows), _BLOCK)):
            ours = target.trace.summaries["sketch"][target.summary_index[block]].astype(np.float64)
            ours -= golden.trace.summaries["sketch"][golden.summary_index[self.partner[block]]]
            error[block] = estimates.sketch_norms(ours)
        # Bits that differ are never reported as no difference, even if it is too small for the sketch.
        unseen = rows[self.same_dtype[rows] | (self.roundoff[rows] > 0)]
        error[unseen] = np.maximum(error[unseen], self.norm[unseen] * SKETCH_RESOLUTION / 4)
        self._measure_exactly(rows, error)
        self._measure_extremes(rows[masked[rows] > 0], error)
        return error

    def _measure_coarsely(self) -> Array:
        rows, shift = np.flatnonzero(self.is_coarse & (self.error == 0) & ~self.same_bits), self.relative.copy()
        self.error[rows], shift[rows] = estimates.from_statistics(self.target, self.golden, rows, self.partner[rows])
        self.relative[rows] = np.where(self.error[rows] == 0, 0.0, self.error[rows] / self.norm[rows])
        return shift

    def _measure_exactly(self, rows: Array, error: Array) -> None:
        ours, theirs = self.target.trace.tensors["blob"][rows], self.golden.trace.tensors["blob"][self.partner[rows]]
        kept = (ours != NONE) & (theirs != NONE)
        rows, keys = rows[kept], ours[kept].astype(np.int64) << 32 | theirs[kept]
        with self.target.trace.reader.opened(), self.golden.trace.reader.opened():
            for members in groups(keys):
                values = self.values(int(rows[members[0]]))
                assert values is not None
                error[rows[members]] = math.sqrt(sum(_squared_norm(x - y) for x, y in comparable_blocks(*values)))
        self.is_exact[rows] = True

    def _measure_extremes(self, rows: Array, error: Array) -> None:
        """The sketch leaves out huge values. Negative ones are masks, but positive ones may be real."""
        ours, theirs = self.target.statistic("max")[rows], self._golden("max")[rows]
        huge = (np.minimum(ours, theirs) >= 2.0**56) & (np.maximum(ours, theirs) < FORMATS["bfloat16"].largest)
        gap = np.abs(ours - theirs) / np.maximum(np.maximum(ours, theirs), 1.0)
        error[rows[huge & (gap > 8 * self.roundoff[rows] + 1e-4)]] = np.inf


def comparable_blocks(ours: Array, theirs: Array) -> Iterator[tuple[Array, Array]]:
    """Both tensors as floats, a block at a time, with zeros where either holds NaN, Inf or a mask value."""
    limits = [extreme_limit(values.dtype.name) for values in (ours, theirs)]
    narrow = all(values.dtype.name in ("float32", "float16", "bfloat16") for values in (ours, theirs))
    flat = [v.reshape(-1).view(v.real.dtype) if v.dtype.kind == "c" else v.reshape(-1) for v in (ours, theirs)]
    for start in range(0, min(map(len, flat)), _BLOCK):
        x, y = (v[start : start + _BLOCK].astype(np.float32 if narrow else np.float64, copy=False) for v in flat)
        if not all(-limit < v.min() and v.max() < limit for v, limit in zip((x, y), limits, strict=True)):
            usable = (np.abs(x) < limits[0]) & (np.abs(y) < limits[1])
            x, y = np.where(usable, x, 0), np.where(usable, y, 0)
        yield x, y


def _squared_norm(values: Array) -> float:
    squares = float(np.einsum("i,i->", values, values))
    return squares if 1e-24 < squares < math.inf else float(np.square(values, dtype=np.float64).sum())


def _find_slot(flow: Dataflow, record: int, name: TensorName) -> Slot | None:
    slots = flow.outputs(record) if name.is_output else flow.inputs(record)
    wanted = name.slot_in(flow.trace, record)
    return next((slot for slot in slots if slot.name == wanted), None)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _pair_slots(left: list[tuple[str, Layout]], right: list[tuple[str, Layout]]) -> list[tuple[int, int]]:
    """By name. What is left pairs by shape, in order: a module's argument may be "0" here and "x" there."""
    free = {without_wrappers(name): j for j, (name, _) in enumerate(right)}
    pairs = {i: free.pop(key) for i, (name, _) in enumerate(left) if (key := without_wrappers(name)) in free}
    for i, (_, layout) in enumerate(left):
        if i not in pairs and (key := next((k for k, j in free.items() if right[j][1].shape == layout.shape), "")):
            pairs[i] = free.pop(key)
    return list(pairs.items())


def difference(distances: Distances, row: int) -> str:
    """A predicate, such as "differs by 4e-04"."""
    target, golden, partner = distances.target, distances.golden, int(distances.partner[row])
    if not distances.same_shape[row]:
        ours, theirs = list(target.slot(row).layout.shape), list(golden.slot(partner).layout.shape)
        return f"has the shape {ours}, and in the golden {theirs}"
    if math.isfinite(distances.relative[row]):
        return f"differs by {distances.relative[row]:.0e}"
    return f"has {_special_values(target, row)}, and in the golden {_special_values(golden, partner)}"


def _special_values(flow: Dataflow, row: int) -> str:
    summary = flow.summary(row)
    assert summary is not None
    kinds = {"nan_count": "NaN", "inf_count": "Inf", "extreme_count": f"near the limit (max {summary['max']:.3g})"}
    return (
        ", ".join(f"{summary[key]:,} {kind}" for key, kind in kinds.items() if summary[key]) or "only ordinary values"
    )


def scaling_hint(d: Distances, collective: int, row: int) -> str:
    size = len(unpacked(d.target.trace.detail(int(d.target.records["detail"][collective])).get("group", [])))
    is_scaled = math.isclose(abs(d.stretch[row]), d.relative[row], rel_tol=0.3)
    if size < 2 or not is_scaled or not math.isclose(abs(d.stretch[row]), 1 - 1 / size, rel_tol=0.01):
        return ""
    meant = "a sum where a mean" if d.stretch[row] > 0 else "a mean where a sum"
    return f"; it is off by the number of ranks, like {meant} was meant"
