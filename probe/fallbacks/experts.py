"""The two ops of a mixture of experts: routing, and a matmul for each group of rows."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from probe.fallbacks.activations import sigmoid_gelu
from probe.fallbacks.kernel import Invalid, Unsettled, kernel, refuse_given, rounded, widened

Tensors = Sequence[Tensor]

_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda y: y,
    1: F.relu,
    2: functools.partial(F.gelu, approximate="tanh"),
    4: sigmoid_gelu,
    5: F.silu,
}


@kernel
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the k largest probabilities, not renormalised, their experts, and their rows in expert-major order."""
    expert_count, row_count = x.shape[-1], x.shape[:-1].numel()
    if not 1 <= k <= expert_count:
        raise Invalid(f"k must be from 1 to the number of experts, {expert_count}, not {k}")
    # By logit, since rounding the probabilities would make ties.
    experts = x.argsort(dim=-1, descending=True, stable=True)[..., :k]
    y = widened(x).softmax(-1).gather(-1, experts)
    if finished is not None:
        experts = experts.masked_fill(finished.bool().unsqueeze(-1), expert_count)
    rows = torch.arange(k * row_count, dtype=torch.int32, device=x.device).view(k, row_count).T
    return rounded(y, x), experts.int().contiguous(), rows.reshape(y.shape).contiguous()


@kernel
def npu_grouped_matmul(
    x: Tensors,
    weight: Tensors,
    *,
    bias: Tensors | None = None,
    scale: Tensors | None = None,
    offset: Tensors | None = None,
    antiquant_scale: Tensors | None = None,
    antiquant_offset: Tensors | None = None,
    per_token_scale: Tensors | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    activation_input: Tensors | None = None,
    activation_quant_scale: Tensors | None = None,
    activation_quant_offset: Tensors | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: torch.dtype | None = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    scale_dtype: int | None = None,
    per_token_scale_dtype: int | None = None,
) -> list[Tensor]:
    refuse_given(
        "the quantised form",
        scale=scale,
        offset=offset,
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        per_token_scale=per_token_scale,
        activation_input=activation_input,
        activation_quant_scale=activation_quant_scale,
        activation_quant_offset=activation_quant_offset,
        x_dtype=x_dtype,
        weight_dtype=weight_dtype,
        scale_dtype=scale_dtype,
        per_token_scale_dtype=per_token_scale_dtype,
    )
    if not all(isinstance(tensors, list | tuple) and tensors for tensors in (x, weight)):
        raise Invalid("x and weight must be lists of tensors")
    if output_dtype not in (None, x[0].dtype) and x[0].dtype is not torch.float64:  # replay widens only tensors
        raise Unsettled("an output_dtype other than that of x")
    if (activate := _ACTIVATIONS.get(act_type or 0)) is None:
        raise Unsettled(f"act_type {act_type}")
    if split_item not in (None, 0, 1, 2, 3):
        raise Invalid(f"split_item must be from 0 to 3, not {split_item}")
    groups, weights = _groups(x, group_list, group_type, group_list_type), _unstacked(weight, 2)
    biases = _unstacked(bias, 1) if bias else [None] * len(groups)
    if not len(groups) == len(weights) == len(biases):
        raise Invalid(f"each of the {len(groups)} groups needs one weight, and one bias if any has")
    results = [
        rounded(activate(F.linear(widened(rows), widened(w).mT, None if b is None else widened(b))), rows)
        for rows, w, b in zip(groups, weights, biases, strict=True)
    ]
    return [torch.cat(results)] if split_item in (2, 3) else results


def _groups(x: Tensors, group_list: Tensor | Sequence[int] | None, cut: int | None, list_type: int | None) -> Tensors:
    if cut not in (None, -1, 0):
        raise Unsettled(f"group_type {cut}{', which cuts the K axis' * (cut == 2)}")
    if isinstance(group_list, Tensor) and cut is None:
        raise Invalid("a tensor as group_list needs a group_type; 0 cuts rows")
    if group_list is None or len(x) > 1 or cut == -1:
        return x
    if list_type not in (None, 0, 1):
        raise Unsettled(f"group_list_type {list_type}")
    entries = group_list.tolist() if isinstance(group_list, Tensor) else list(group_list)
    holds_sizes = list_type == 1 and isinstance(group_list, Tensor)
    sizes = entries if holds_sizes else [end - start for start, end in itertools.pairwise([0, *entries])]
    if sum(sizes) != len(x[0]) or min(sizes, default=0) < 0:
        raise Invalid(f"group_list must cover the {len(x[0])} rows of x in order, but gives the sizes {sizes}")
    return torch.split(x[0], sizes)


def _unstacked(tensors: Tensors, dims: int) -> Tensors:
    """One tensor with an axis more than each group's holds those of all groups."""
    return tensors[0].unbind() if len(tensors) == 1 and tensors[0].dim() == dims + 1 else tensors
