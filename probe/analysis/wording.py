"""The pieces from which reasons are put together."""

from collections.abc import Mapping, Sequence

from probe.analysis.dataflow import PARAMETER_GRAD, Dataflow

NOT_FROM_BACKWARD = "a gradient is not what the backward pass produced (check zero_grad, accumulation and all-reduce)"


def different_random_numbers(finding: str) -> str:
    return f"different random numbers (call seed_all in both runs, with rm_dropout=True across devices): {finding}"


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


def parameter_name(flow: Dataflow, row: int) -> str:
    """With its module's path, for a row that holds a parameter or its gradient."""
    return ".".join(filter(None, (flow.module(int(flow.owner[row])), flow.slot(row).name)))


def differing_arguments(values: Mapping[str, tuple[object, object]]) -> str:
    parts = []
    for name, pair in list(values.items())[:3]:
        ours, theirs = ("not given" if value is None else f"{value!r:.60}" for value in pair)
        parts.append(f"{f'argument {name}' if name.isdigit() else name} is {ours}, and in the golden {theirs}")
    return f"a different argument: {'; '.join(parts)}"


def listed(items: Sequence[object], most: int = 4) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most:,} more" if len(items) > most else "")
