"""The pieces from which reasons are put together."""

import math
from collections.abc import Mapping, Sequence

from probe.analysis.dataflow import PARAMETER_GRAD, Dataflow
from probe.analysis.distances import Distances
from probe.rank_lists import unpacked

NOT_FROM_BACKWARD = "a gradient is not what the backward pass produced (check zero_grad, accumulation and all-reduce)"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if 10 <= ratio < 1e7 else f"{ratio:.2g}x"


def tensor_name(flow: Dataflow, row: int) -> str:
    record, slot = int(flow.owner[row]), flow.slot(row).name
    if flow.kind(record) == PARAMETER_GRAD:
        return f"the gradient of {slot}"
    if flow.is_backward[record]:
        return f"the gradient of {'input' if flow.is_output[row] else 'output'} {slot}"
    if flow.is_output[row]:
        return "output" if len(flow.outputs(record)) == 1 else f"output {slot}"
    return f"input {slot}"


def difference(distances: Distances, row: int) -> str:
    """A predicate, such as "differs by 4e-04"."""
    target, golden, partner = distances.target, distances.golden, int(distances.partner[row])
    if not distances.same_shape[row]:
        ours, theirs = list(target.slot(row).layout.shape), list(golden.slot(partner).layout.shape)
        return f"has the shape {ours}, and in the golden {theirs}"
    if math.isfinite(distances.relative[row]):
        return f"differs by {distances.relative[row]:.0e}"
    return f"has {_oddities(target, row)}, and in the golden {_oddities(golden, partner)}"


def differing_arguments(values: Mapping[str, tuple[object, object]]) -> str:
    parts = []
    for name, pair in list(values.items())[:3]:
        ours, theirs = ("not given" if value is None else f"{value!r:.60}" for value in pair)
        parts.append(f"{f'argument {name}' if name.isdigit() else name} is {ours}, and in the golden {theirs}")
    return f"a different argument: {'; '.join(parts)}"


def listed(items: Sequence[object], most: int = 4) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def _oddities(flow: Dataflow, row: int) -> str:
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
