"""`npu_fused_infer_attention_score` and its version 2: one attention for both a prompt and a step of decoding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from probe.fallbacks.attention import Attention, check_sink
from probe.fallbacks.kernel import Invalid, Unsettled, kernel, refuse_given
from probe.fallbacks.layouts import (
    check_key_heads,
    chosen_layout,
    from_bnsd,
    packed_sequences,
    split_heads,
    to_bnsd,
    unpaged,
    valid_lengths,
    with_rope,
)
from probe.fallbacks.masks import Sparsity

# After an underscore comes the layout of the output.
_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
    *("TND", "NTD", "TND_NTD", "NTD_TND"),
)
_TEMPLATE = (2048, 2048)


@kernel
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Sequence[int] | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
    workspace: Tensor | None = None,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the result and each row's log-sum-exp, which is an empty tensor unless it is asked for."""
    refuse_given("an argument that the formula omits", pse_shift=pse_shift)
    refuse_given(
        "the quantised form",
        dequant_scale1=dequant_scale1,
        quant_scale1=quant_scale1,
        dequant_scale2=dequant_scale2,
        quant_scale2=quant_scale2,
        quant_offset2=quant_offset2,
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        key_antiquant_scale=key_antiquant_scale,
        key_antiquant_offset=key_antiquant_offset,
        value_antiquant_scale=value_antiquant_scale,
        value_antiquant_offset=value_antiquant_offset,
        key_rope_antiquant_scale=key_rope_antiquant_scale,
    )
    call = _Call(
        query=query,
        key=key,
        value=value,
        query_rope=query_rope,
        key_rope=key_rope,
        heads=num_heads,
        key_heads=num_key_value_heads or num_heads,
        scale=scale,
        layouts=chosen_layout(input_layout, _LAYOUTS),
        sparsity=Sparsity(sparse_mode, atten_mask, pre_tokens, next_tokens),
        query_lengths=actual_seq_lengths,
        key_lengths=actual_seq_lengths_kv,
        block_table=block_table,
        block_size=block_size,
        query_padding=query_padding_size,
        key_padding=kv_padding_size,
        key_prefix=key_shared_prefix,
        value_prefix=value_shared_prefix,
        prefix_length=actual_shared_prefix_len,
    )
    return _delivered(*call.results(softmax_lse_flag), out)


@kernel
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    dequant_scale_query: Tensor | None = None,
    dequant_scale_key: Tensor | None = None,
    dequant_offset_key: Tensor | None = None,
    dequant_scale_value: Tensor | None = None,
    dequant_offset_value: Tensor | None = None,
    dequant_scale_key_rope: Tensor | None = None,
    quant_scale_out: Tensor | None = None,
    quant_offset_out: Tensor | None = None,
    quant_scale_p: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: int | None = None,
    key_dtype: int | None = None,
    value_dtype: int | None = None,
    query_rope_dtype: int | None = None,
    key_rope_dtype: int | None = None,
    key_shared_prefix_dtype: int | None = None,
    value_shared_prefix_dtype: int | None = None,
    dequant_scale_query_dtype: int | None = None,
    dequant_scale_key_dtype: int | None = None,
    dequant_scale_value_dtype: int | None = None,
    dequant_scale_key_rope_dtype: int | None = None,
    out_dtype: int | None = None,
    workspace: Tensor | None = None,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """As the first version under other names, with a sink, and without a shared prefix or padding on the left."""
    refuse_given("an argument that the formula omits", pse_shift=pse_shift)
    refuse_given(
        "the quantised form",
        dequant_scale_query=dequant_scale_query,
        dequant_scale_key=dequant_scale_key,
        dequant_offset_key=dequant_offset_key,
        dequant_scale_value=dequant_scale_value,
        dequant_offset_value=dequant_offset_value,
        dequant_scale_key_rope=dequant_scale_key_rope,
        quant_scale_out=quant_scale_out,
        quant_offset_out=quant_offset_out,
        quant_scale_p=quant_scale_p,
        query_dtype=query_dtype,
        key_dtype=key_dtype,
        value_dtype=value_dtype,
        query_rope_dtype=query_rope_dtype,
        key_rope_dtype=key_rope_dtype,
        out_dtype=out_dtype,
    )
    if return_softmax_lse:
        refuse_given("the log-sum-exp of a softmax with a sink", learnable_sink=learnable_sink)
    check_sink(learnable_sink, num_query_heads)
    call = _Call(
        query=query,
        key=key,
        value=value,
        query_rope=query_rope,
        key_rope=key_rope,
        heads=num_query_heads,
        key_heads=num_key_value_heads or num_query_heads,
        scale=softmax_scale,
        layouts=chosen_layout(input_layout, _LAYOUTS),
        sparsity=Sparsity(sparse_mode, atten_mask, pre_tokens, next_tokens),
        query_lengths=actual_seq_qlen,
        key_lengths=actual_seq_kvlen,
        block_table=block_table,
        block_size=block_size,
        sink=learnable_sink,
    )
    return _delivered(*call.results(return_softmax_lse), out)


@dataclass(frozen=True)
class _Call:
    """What the arguments of both versions mean. Tensors are as the program gave them."""

    query: Tensor
    key: Tensor  # with a block table, key, value and key_rope are pools of pages
    value: Tensor
    query_rope: Tensor | None
    key_rope: Tensor | None
    heads: int
    key_heads: int
    scale: float
    layouts: str
    sparsity: Sparsity
    query_lengths: Sequence[int] | None  # cumulative for packed sequences
    key_lengths: Sequence[int] | None  # likewise, unless the keys are in pages
    block_table: Tensor | None
    block_size: int
    query_padding: Tensor | None = None  # if given, the valid rows end this far before the last one
    key_padding: Tensor | None = None
    key_prefix: Tensor | None = None  # comes before the keys of each batch item
    value_prefix: Tensor | None = None
    prefix_length: Sequence[int] | None = None
    sink: Tensor | None = None

    @property
    def layout(self) -> str:
        return self.layouts.partition("_")[0]

    @property
    def is_packed(self) -> bool:
        return "T" in self.layout

    def results(self, wants_lse: bool) -> tuple[Tensor, Tensor | None]:
        """A row that is padding, or sees no key, gives zeros and a log-sum-exp of -inf."""
        q, k, v = self._in_bnsd()
        whole = Attention(q, k, v, self.scale, self._mask_rule(q.shape[2]), sink=self.sink)
        parts = self._sequences(whole) if self.is_packed else self._items(whole)

        def assembled(pieces: list[Tensor], filler: float) -> Tensor:
            if self.is_packed:
                return _placed(torch.cat(pieces, 2), 0, q.shape[2], filler)
            starts = [rows.start for rows, _ in parts]
            return torch.cat([_placed(*pair, q.shape[2], filler) for pair in zip(pieces, starts, strict=True)])

        out = from_bnsd(assembled([part.explicit() for _, part in parts], 0), self.layouts.rpartition("_")[2])
        if not wants_lse:
            return out, None
        statistics = [part.statistics() for _, part in parts]
        lse = assembled([pair[..., :1] + pair[..., 1:].log() for pair in statistics], -math.inf)
        return out, from_bnsd(lse, "TND" if self.is_packed else "BNSD")

    def _in_bnsd(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.block_table is None:
            q, k, v = split_heads(self.query, self.key, self.value, self.heads, self.layout)
            check_key_heads(k, self.key_heads)
            return *with_rope(q, k, self.query_rope, self.key_rope, self.layout, self.layout), v
        if not self.key_lengths:
            raise Invalid("a block_table needs the valid lengths of the keys")
        # Only the pages in use: a table is as wide as the longest sequence that the server allows.
        table = self.block_table[:, : math.ceil(max(1, *self.key_lengths) / max(1, self.block_size))]
        k, v = (unpaged(pool, table, self.block_size, self.key_heads) for pool in (self.key, self.value))
        key_rope = None if self.key_rope is None else unpaged(self.key_rope, table, self.block_size, self.key_heads)
        q = to_bnsd(self.query, self.layout, self.heads)
        check_key_heads(k, self.key_heads)
        batch = len(self.query_lengths or ()) if self.is_packed else len(q)
        if (q.shape[1], q.shape[3]) != (self.heads, k.shape[3]) or self.heads % self.key_heads or len(table) < batch:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in (self.query, self.key, self.block_table))
            raise Invalid(f"query, key and block_table of shapes {shapes} do not fit {self.heads} heads")
        return *with_rope(q, k, self.query_rope, key_rope, self.layout, "BNSD"), v

    def _mask_rule(self, row_count: int) -> Sparsity:
        mode, mask = self.sparsity.mode, self.sparsity.mask
        if not 0 <= mode <= 4:
            raise Unsettled(f"sparse_mode {mode}")
        is_decoding = row_count == 1 and not self.is_packed and self.query_rope is None  # the mode then has no effect
        if mask is None:
            if mode >= 2 and not is_decoding:
                raise Invalid(f"sparse_mode {mode} needs the 2048 x 2048 template as atten_mask")
            return self.sparsity
        if is_decoding and (mode < 2 or mask.shape[-2:] != _TEMPLATE):
            return replace(self.sparsity, mode=1, mask=mask.reshape(len(mask), -1, 1, mask.shape[-1]))
        if is_decoding and mode != 3:  # in mode 3 the one row sees every key, whether the mode counts or not
            raise Unsettled(f"the template of sparse_mode {mode} with a query of one position")
        if self.is_packed and mode < 2:
            raise Unsettled(f"a full atten_mask in layout {self.layout}")
        if mode == 0 and (self.query_padding is not None or self.key_padding is not None):
            mode = 1  # the band is ignored
        return replace(self.sparsity, mode=mode, mask=mask.unsqueeze(1) if mask.dim() == 3 else mask)

    def _sequences(self, whole: Attention) -> list[tuple[slice, Attention]]:
        """Each packed sequence, and its query rows."""
        self._refuse_padding_and_prefix(f"layout {self.layout}")
        row_count, key_count = whole.query.shape[2], whole.key.shape[2]
        if self.block_table is None:
            spans = packed_sequences(self.query_lengths, self.key_lengths, row_count, key_count)
            return [(rows, part) for (rows, _), part in zip(spans, whole.sequences(spans), strict=True)]
        spans = packed_sequences(self.query_lengths, self.query_lengths, row_count, row_count)
        lengths = _lengths(self.key_lengths, len(spans), key_count)
        whole = replace(whole, query=whole.query.expand(len(spans), -1, -1, -1))
        return [(rows, whole.item(index, rows, slice(0, lengths[index]))) for index, (rows, _) in enumerate(spans)]

    def _items(self, whole: Attention) -> list[tuple[slice, Attention]]:
        """Each batch item, and its valid query rows."""
        if self.block_table is not None:
            self._refuse_padding_and_prefix("pages")
        batch, _, row_count, _ = whole.query.shape
        rows = _valid_spans(self.query_lengths if row_count > 1 else None, self.query_padding, batch, row_count)
        keys = _valid_spans(self.key_lengths, self.key_padding, batch, whole.key.shape[2])
        if any(span.start < 0 for span in (*rows, *keys)):
            if row_count > 1:
                raise Invalid("a valid length and its padding size add up to more than the tensor's positions")
            keys = [slice(0, 0) if span.start < 0 else span for span in keys]
        if self.key_prefix is not None or self.value_prefix is not None:
            whole, length = self._after_prefix(whole)
            keys = [slice(0, length + span.stop) for span in keys]
        return [(rows[index], whole.item(index, rows[index], keys[index])) for index in range(batch)]

    def _after_prefix(self, whole: Attention) -> tuple[Attention, int]:
        """With the shared prefix before each item's keys, and the length of that prefix."""
        if self.key_prefix is None or self.value_prefix is None:
            raise Invalid("key_shared_prefix and value_shared_prefix must be given together")
        if self.query_padding is not None or self.key_padding is not None or self.query_rope is not None:
            raise Invalid("a shared prefix goes with neither padding sizes nor ropes")
        k, v = (to_bnsd(prefix, self.layout, self.key_heads) for prefix in (self.key_prefix, self.value_prefix))
        (length,) = valid_lengths(self.prefix_length, 1, k.shape[2])
        key, value = (
            torch.cat((prefix[:, :, :length].expand(len(own), -1, -1, -1), own), 2)
            for prefix, own in ((k, whole.key), (v, whole.value))
        )
        return replace(whole, key=key, value=value), length

    def _refuse_padding_and_prefix(self, form: str) -> None:
        if any(x is not None for x in (self.query_padding, self.key_padding, self.key_prefix, self.value_prefix)):
            raise Invalid(f"padding sizes and a shared prefix do not go with {form}")


def _lengths(given: Sequence[int] | None, batch: int, limit: int) -> list[int]:
    """Entries beyond the batch are ignored."""
    return valid_lengths(given[:batch] if given else None, batch, limit)


def _valid_spans(given: Sequence[int] | None, padding: Tensor | None, batch: int, size: int) -> list[slice]:
    lengths = _lengths(given, batch, size)
    if padding is None or not given:
        return [slice(0, length) for length in lengths]
    end = size - max(0, int(padding))
    return [slice(end - length, end) for length in lengths]


def _placed(rows: Tensor, start: int, row_count: int, filler: float) -> Tensor:
    return F.pad(rows, (0, 0, start, row_count - start - rows.shape[2]), value=filler)


def _delivered(result: Tensor, lse: Tensor | None, out: Sequence[Tensor] | None) -> tuple[Tensor, Tensor]:
    if out is None:
        return result, result.new_empty(0, dtype=torch.float32) if lse is None else lse
    if len(out) != 2 or out[0].shape != result.shape:
        raise Invalid(f"out must hold a tensor of shape {list(result.shape)}, and one for the log-sum-exp")
    return out[0].copy_(result), out[1] if lse is None else out[1].copy_(lse)
