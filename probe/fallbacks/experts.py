"""The ops of a mixture of experts: routing, sorting tokens by expert and back, and a matmul for each group."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from probe.fallbacks.activations import sigmoid_gelu
from probe.fallbacks.dtypes import Dtype, dtype_of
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
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns a copy of each token for each of its experts, in order of expert, and the row that each copy went to.

    `num_out_tokens` cuts the copies off as the end of a slice does, except that 0 keeps them all.
    """
    if padded_mode:
        raise Unsettled("padded_mode=True")
    if tokens.dim() != 2 or indices.dim() not in (1, 2) or len(indices) != len(tokens):
        shapes = f"{list(tokens.shape)} and {list(indices.shape)}"
        raise Invalid(f"tokens must have the shape [T, H] and indices [T] or [T, K], not {shapes}")
    order = indices.flatten().argsort(stable=True)
    sources = order[: num_out_tokens or None] // indices.shape[1:].numel()
    rows = widened(tokens) if tokens.requires_grad else tokens  # the gradients of a token's copies are added up
    return rounded(rows.index_select(0, sources), tokens), order.argsort().int()


@kernel
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """Brings each token's copies back, and with `probs` takes their weighted sum. A dropped copy counts as zero."""
    if padded_mode:
        raise Unsettled("padded_mode=True")
    if permuted_tokens.dim() != 2 or sorted_indices.dim() != 1:
        raise Invalid("permuted_tokens must have two axes, and sorted_indices one")
    if probs is not None and (probs.dim() != 2 or probs.numel() != len(sorted_indices)):
        raise Invalid(f"probs of shape {list(probs.shape)} must be [T, K], for {len(sorted_indices)} indices in all")
    if (sorted_indices < 0).any():
        raise Invalid("sorted_indices must not be negative")
    with_zeros = F.pad(widened(permuted_tokens), (0, 0, 0, 1))
    copies = with_zeros.index_select(0, sorted_indices.clamp(max=len(permuted_tokens)))
    if probs is not None:
        copies = (copies.unflatten(0, probs.shape) * widened(probs).unsqueeze(-1)).sum(1)
    return rounded(copies, permuted_tokens)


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
    output_dtype: Dtype | None = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    scale_dtype: int | None = None,
    per_token_scale_dtype: int | None = None,
) -> list[Tensor]:
    """`x_g @ weight_g + bias_g` for each group. `group_type` 0 cuts rows; 2 cuts the axis that is summed over."""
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
    # Replay widens x, but not a dtype that is given by its number.
    if x[0].dtype not in (dtype_of(output_dtype, x[0].dtype), torch.float64):
        raise Unsettled("an output_dtype other than that of x")
    if (activate := _ACTIVATIONS.get(act_type or 0)) is None:
        raise Unsettled(f"act_type {act_type}")
    if split_item not in (None, 0, 1, 2, 3):
        raise Invalid(f"split_item must be from 0 to 3, not {split_item}")
    if group_type not in (None, -1, 0, 2):
        raise Invalid(f"group_type must be -1, 0 or 2, not {group_type}")
    if isinstance(group_list, Tensor) and group_type is None:
        raise Invalid("a tensor as group_list needs a group_type; 0 cuts rows")
    sizes = None if group_list is None or group_type == -1 else _group_sizes(group_list, group_list_type)
    is_joined = split_item in (2, 3)
    if group_type == 2:
        refuse_given("group_type 2 with more than a product", bias=bias, act_type=act_type or None)
        return _weight_gradients(x, weight, sizes, is_joined)
    groups = x if sizes is None or len(x) > 1 else _cut(x[0], sizes, 0)
    weights = _unstacked(weight, 2)
    biases = _unstacked(bias, 1) if bias else [None] * len(groups)
    if not len(groups) == len(weights) == len(biases):
        raise Invalid(f"each of the {len(groups)} groups needs one weight, and one bias if any has")
    results = [
        rounded(activate(F.linear(widened(rows), widened(w).mT, None if b is None else widened(b))), rows)
        for rows, w, b in zip(groups, weights, biases, strict=True)
    ]
    return [torch.cat(results)] if is_joined else results


def _weight_gradients(x: Tensors, weight: Tensors, sizes: list[int] | None, is_joined: bool) -> list[Tensor]:
    """Cuts [M, K] @ [K, N] along K. In training, x is a layer's transposed input, and weight its output's gradient."""
    if len(x) > 1 or (not is_joined and len(weight) == 1 and len(sizes or ()) > 1):
        raise Unsettled("group_type 2 with several x, or with one weight and several outputs")
    if any(tensor.dim() != 2 for tensor in (*x, *weight)):
        raise Invalid("with group_type 2, x and weight must have two axes")
    if is_joined:
        if sizes is None or len(weight) > 1:
            raise Invalid("group_type 2 with a single output needs a group_list and a single weight")
        weight = _cut(weight[0], sizes, 0, "weight")
    heights = [len(w) for w in weight]
    if sizes not in (None, heights):
        raise Invalid(f"group_list gives the sizes {sizes}, but the weights have {heights} rows")
    parts = _cut(x[0], heights, 1)
    products = [rounded(widened(part) @ widened(w), part) for part, w in zip(parts, weight, strict=True)]
    return [torch.stack(products)] if is_joined else products


def _group_sizes(group_list: Tensor | Sequence[int], list_type: int | None) -> list[int]:
    if list_type not in (None, 0, 1):
        raise Unsettled(f"group_list_type {list_type}")
    entries = group_list.tolist() if isinstance(group_list, Tensor) else list(group_list)
    holds_sizes = list_type == 1 and isinstance(group_list, Tensor)
    return entries if holds_sizes else [end - start for start, end in itertools.pairwise([0, *entries])]


def _cut(tensor: Tensor, sizes: list[int], axis: int, name: str = "x") -> Tensors:
    if sum(sizes) != tensor.shape[axis] or min(sizes, default=0) < 0:
        lines = f"{tensor.shape[axis]} {'columns' if axis else 'rows'}"
        raise Invalid(f"group_list must cover the {lines} of {name} in order, but gives the sizes {sizes}")
    return torch.split(tensor, sizes, axis)


def _unstacked(tensors: Tensors, dims: int) -> Tensors:
    """One tensor with an axis more than each group's holds those of all groups."""
    return tensors[0].unbind() if len(tensors) == 1 and tensors[0].dim() == dims + 1 else tensors
