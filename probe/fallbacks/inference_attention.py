"""The attention of inference: over a whole prompt, and for one step of decoding."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from probe.fallbacks.attention import Attention, joined
from probe.fallbacks.kernel import Invalid, Unsettled, kernel, refuse_given
from probe.fallbacks.layouts import chosen_layout, from_bnsd, packed_sequences, split_heads, to_bnsd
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
    _check_key_heads(k, num_key_value_heads or num_heads)
    mask = atten_mask.unsqueeze(1) if atten_mask is not None and atten_mask.dim() == 3 else atten_mask
    whole = Attention(q, k, v, scale_value, Sparsity(mode, mask, pre_tokens, next_tokens))
    if layout == "TND":
        spans = packed_sequences(actual_seq_lengths, actual_seq_lengths_kv, len(query), len(key))
        return from_bnsd(joined([part.explicit() for part in whole.sequences(spans)], len(query)), layout)
    row_counts = _valid_lengths(actual_seq_lengths, len(q), q.shape[2])
    keys = [slice(0, length) for length in _valid_lengths(actual_seq_lengths_kv, len(k), k.shape[2])]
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
        key, value = (from_bnsd(_unpaged(pool, block_table, block_size, key_heads), layout) for pool in (key, value))
    q, k, v = split_heads(query, key, value, num_heads, layout)
    _check_key_heads(k, key_heads)
    if q.shape[2] != 1:
        raise Invalid(f"it decodes one step, so the query must have one position, not {q.shape[2]}")
    end = k.shape[2] if kv_padding_size is None else k.shape[2] - int(kv_padding_size)
    if not 0 <= end <= k.shape[2]:
        raise Invalid(f"kv_padding_size must be from 0 to {k.shape[2]}")
    lengths = _valid_lengths(actual_seq_lengths, len(k), end)
    keys = [slice(0, length) if kv_padding_size is None else slice(end - length, end) for length in lengths]
    mask = None if atten_mask is None else atten_mask.reshape(len(atten_mask), -1, 1, atten_mask.shape[-1])
    whole = Attention(q, k, v, scale_value, Sparsity(1, mask, 0, 0))
    return from_bnsd(_item_by_item(whole, [1] * len(q), keys), layout)


def _check_key_heads(key: Tensor, expected: int) -> None:
    if key.shape[1] != expected:
        raise Invalid(f"the key has {key.shape[1]} heads, but the call says {expected}; set num_key_value_heads")


def _valid_lengths(given: Sequence[int] | None, batch: int, limit: int) -> list[int]:
    lengths = [int(length) for length in given or [limit]]
    if len(lengths) not in (1, batch) or not all(0 <= length <= limit for length in lengths):
        raise Invalid(f"valid lengths must be one number, or {batch}, each from 0 to {limit}, not {lengths}")
    return lengths * batch if len(lengths) == 1 else lengths


def _item_by_item(whole: Attention, row_counts: Sequence[int], keys: Sequence[slice]) -> Tensor:
    """Padding is cut off and not masked, since a cache may hold NaN there."""
    results = []
    for item, (row_count, columns) in enumerate(zip(row_counts, keys, strict=True)):
        mask, one = whole.sparsity.mask, slice(item, item + 1)
        if mask is not None and whole.sparsity.mode < 2:
            mask = (mask[one] if mask.dim() == 4 and len(mask) > 1 else mask)[..., :row_count, columns]
        part = Attention(
            whole.query[one, :, :row_count],
            whole.key[one, :, columns],
            whole.value[one, :, columns],
            whole.scale,
            replace(whole.sparsity, mask=mask),
        )
        results.append(joined([part.explicit()], whole.query.shape[2]))
    return torch.cat(results)


def _unpaged(pool: Tensor, block_table: Tensor, block_size: int, heads: int) -> Tensor:
    """Each item's pages end to end, in BNSD."""
    pages = to_bnsd(pool, "BSH" if pool.dim() == 3 else "BNSD", heads)
    if pages.shape[2] != block_size:
        raise Invalid(f"block_size is {block_size}, but the pages hold {pages.shape[2]} tokens")
    # Entries past an item's length may hold anything.
    return pages[block_table.long().clamp(0, len(pages) - 1)].transpose(1, 2).flatten(2, 3)
