"""Whether one call made a NaN, an Inf or a saturated value of its own, and whether a step ends in NaN."""

import shlex
from collections.abc import Iterable
from typing import Any

import numpy as np

from probe import dtypes, op_facts
from probe.analysis.collectives import rows_of_dry_runs
from probe.analysis.dataflow import Dataflow
from probe.dtypes import FORMATS
from probe.op_facts import ignored_slots
from probe.records import Record, TensorInfo, tensors_of
from probe.store.trace import Trace

HALF_LIMIT = FORMATS["float16"].largest  # where a saturating NPU leaves what overflows


def what_it_makes(record: Record, forward: Record | None) -> str | None:
    """What a record makes, such as "output 0 has 3 Inf", or None. A backward record comes with its `forward`."""
    call = forward or record
    if record.phase == "forward" and "uninitialised" in op_facts.traits(record.op):
        return None
    ignored = ignored_slots(call.op, outputs=False)
    given = [info for slot, info in tensors_of(call.inputs) if slot.partition(".")[0] not in ignored]
    if forward is not None:
        given += [info for side in (record.inputs, forward.outputs) for _, info in tensors_of(side)]
    summaries = [info._summary for info in given if info._summary is not None]
    arguments = [value for value in call.inputs.values() if isinstance(value, int | float)]
    if any(s["nan_count"] for s in summaries) or any(value != value for value in arguments):
        return None
    # A mask, or a clamp to the dtype's range, puts such values there on purpose.
    low_is_given = any(map(dtypes.looks_masked, summaries)) or dtypes.has_mask_argument(arguments)
    high_is_given = any(s["max"] == HALF_LIMIT for s in summaries) or HALF_LIMIT in arguments
    inf_is_given = low_is_given or any(abs(value) == np.inf for value in arguments)
    for slot, info in tensors_of(record.outputs):
        if info.missing or (slot in ignored_slots(record.op, outputs=True) and forward is None):
            continue
        found = []
        if info.nan_count:
            found.append("NaN" if info._is_coarse else f"{info.nan_count:,} NaN")
        if info.inf_count and not inf_is_given:
            found.append("Inf" if info._is_coarse else f"{info.inf_count:,} Inf")
        if info.dtype == "float16" and not info.inf_count and _is_pinned(info, low_is_given, high_is_given, summaries):
            found.append(f"values pinned at the float16 limit of {HALF_LIMIT:.0f}, as a saturating device leaves them")
        if found:
            name = f"the gradient of input {slot}" if record.phase == "backward" else f"output {slot}"
            return f"{name} ({info.dtype}) has {' and '.join(found)}"
    return None


def _is_pinned(info: TensorInfo, low_is_given: bool, high_is_given: bool, inputs: Iterable[Any]) -> bool:
    was_pinned = any(summary["min"] == -HALF_LIMIT for summary in inputs) or high_is_given
    return not was_pinned and (info.max == HALF_LIMIT or (info.min == -HALF_LIMIT and not low_is_given))


def nan_result(trace: Trace) -> str | None:
    """A doubt, if the program is left with a NaN in a scalar such as the loss, in a model's output or in a weight."""
    if not trace.summaries["nan_count"].any():
        return None
    flow = Dataflow(trace)
    owner, is_forward = flow.owner, ~flow.in_backward[flow.owner]
    takes_tensors = flow.records["first_output"] > flow.records["first_input"]
    is_scalar = (flow.size == 1) & np.append(flow.is_leaf_op & takes_tensors, False)[owner]
    if flow.uses_float16:  # the norm of scaled gradients may overflow by design
        is_scalar &= flow.requires_grad | ~flow.from_first_backward[owner]
    is_model = flow.is_model_call[owner]
    is_weight = np.append(flow.optimizer_steps, False)[owner] & (flow.per_row(lambda s, _: s.startswith("param.")) > 0)
    results = flow.is_output & is_forward & (is_scalar | is_model | is_weight) & (flow.statistic("nan_count") > 0)
    # An op that reads it and gives numbers either removes it, or passes it on to a later result.
    computes = flow.is_leaf_op & flow.any_row(flow.is_output & (flow.roundoff > 0))
    for row in np.flatnonzero(results & ~flow.may_be_uninitialised & ~rows_of_dry_runs(flow)).tolist():
        is_passed_on = flow.has_exact_origin[row] and not flow.is_leaf_op[owner[row]]
        readers = owner[flow.uses(int(flow.origin[row]) if is_passed_on else row)]
        if is_weight[row] or not computes[readers[readers > owner[row]]].any():
            command = shlex.join(["msprobe", "overflow_check", str(trace.reader.path.parent)])
            return f"{trace.name(owner[row])} gives NaN in step {trace.step} (`{command}` finds where it began)"
    return None
