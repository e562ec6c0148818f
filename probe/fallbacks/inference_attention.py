"""The attention of inference: over a whole prompt, and for one step of decoding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from probe.fallbacks.attention import Attention, joined
from probe.fallbacks.kernel import Invalid, Unsettled, kernel, refuse_given
from probe.fallbacks.layouts import (
    check_key_heads,
    chosen_layout,
    from_bnsd,
    packed_sequences,
    split_heads,
    unpaged,
    valid_lengths,
)
from probe.fallbacks.masks import Sparsity

_LAYOUTS = ("BSH", "BSND", "BNSD")


@kernel
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    deq_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    deq_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    sparse_mode: int = 0,
) -> Tensor:
    """Each batch item is cut to its valid lengths before the mask's rule applies. Padded query rows give zeros."""
    refuse_given("an argument that the formula omits", pse_shift=pse_shift, padding_mask=padding_mask)
    refuse_given(
        "the quantised form",
        deq_scale1=deq_scale1,
        quant_scale1=quant_scale1,
        deq_scale2=deq_scale2,
        quant_scale2=quant_scale2,
        quant_offset2=quant_offset2,
    )
    mode = sparse_mode - 10 if sparse_mode >= 10 else sparse_mode  # 10 to 14 only ask for higher precision
    if not 0 <= mode <= 4:
        raise Unsettled(f"sparse_mode {sparse_mode}")
    if mode >= 2 and atten_mask is None:
        raise Invalid(f"sparse_mode {sparse_mode} needs the 2048 x 2048 template as atten_mask")
    layout, _, out_layout = chosen_layout(input_layout, (*_LAYOUTS, "BNSD_BSND", "TND")).partition("_")
    q, k, v = split_heads(query, key, value, num_heads, layout)
    check_key_heads(k, num_key_value_heads or num_heads)
    mask = atten_mask.unsqueeze(1) if atten_mask is not None and atten_mask.dim() == 3 else atten_mask
    whole = Attention(q, k, v, scale_value, Sparsity(mode, mask, pre_tokens, next_tokens))
    if layout == "TND":
        spans = packed_sequences(actual_seq_lengths, actual_seq_lengths_kv, len(query), len(key))
        return from_bnsd(joined([part.explicit() for part in whole.sequences(spans)], len(query)), layout)
    row_counts = valid_lengths(actual_seq_lengths, len(q), q.shape[2])
    keys = [slice(0, length) for length in valid_lengths(actual_seq_lengths_kv, len(k), k.shape[2])]
    return from_bnsd(_item_by_item(whole, row_counts, keys), out_layout or layout)


@kernel
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:
    """Here `actual_seq_lengths` counts valid keys. With `block_table`, key and value are pools of pages."""
    refuse_given("an argument that the formula omits", pse_shift=pse_shift, padding_mask=padding_mask)
    refuse_given(
        "the quantised form",
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        dequant_scale1=dequant_scale1,
        quant_scale1=quant_scale1,
        dequant_scale2=dequant_scale2,
        quant_scale2=quant_scale2,
        quant_offset2=quant_offset2,
    )
    layout, key_heads = chosen_layout(input_layout, _LAYOUTS), num_key_value_heads or num_heads
    if not actual_seq_lengths:
        refuse_given("a call without actual_seq_lengths", block_table=block_table, kv_padding_size=kv_padding_size)
    if block_table is not None:
        refuse_given("padded pages", kv_padding_size=kv_padding_size)
        key, value = (from_bnsd(unpaged(pool, block_table, block_size, key_heads), layout) for pool in (key, value))
    q, k, v = split_heads(query, key, value, num_heads, layout)
    check_key_heads(k, key_heads)
    if q.shape[2] != 1:
        raise Invalid(f"it decodes one step, so the query must have one position, not {q.shape[2]}")
    end = k.shape[2] if kv_padding_size is None else k.shape[2] - int(kv_padding_size)
    if not 0 <= end <= k.shape[2]:
        raise Invalid(f"kv_padding_size must be from 0 to {k.shape[2]}")
    lengths = valid_lengths(actual_seq_lengths, len(k), end)
    keys = [slice(0, length) if kv_padding_size is None else slice(end - length, end) for length in lengths]
    mask = None if atten_mask is None else atten_mask.reshape(len(atten_mask), -1, 1, atten_mask.shape[-1])
    whole = Attention(q, k, v, scale_value, Sparsity(1, mask, 0, 0))
    return from_bnsd(_item_by_item(whole, [1] * len(q), keys), layout)


def _item_by_item(whole: Attention, row_counts: Sequence[int], keys: Sequence[slice]) -> Tensor:
    spans = enumerate(zip(row_counts, keys, strict=True))
    parts = [whole.item(index, slice(0, row_count), columns) for index, (row_count, columns) in spans]
    return torch.cat([joined([part.explicit()], whole.query.shape[2]) for part in parts])
