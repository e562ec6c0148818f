"""The three versions of `npu_fusion_attention`, the attention of training, by formula and on fused kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from probe.fallbacks.attention import Attention, Formula, check_sink, joined
from probe.fallbacks.kernel import Invalid, Unsettled, kernel, refuse_given, widened
from probe.fallbacks.layouts import chosen_layout, from_bnsd, packed_sequences, split_heads, with_rope
from probe.fallbacks.masks import Sparsity

# The result, the softmax's maximum and sum, a reserved tensor, dropout's seed and offset, and the number of scores.
Outputs = tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
_SHORTENED_PSE_ROWS = 1024
_COPIES = 8  # of each statistic, along its last axis


def _versions(method: Formula, prefix_of_names: str) -> list[Callable[..., Any]]:
    """The op and its versions 2 and 3. Version 2 can do all that the others can."""

    def fusion_attention_v2(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        head_num: int,
        input_layout: str,
        *,
        pse: Tensor | None = None,
        padding_mask: Tensor | None = None,
        atten_mask: Tensor | None = None,
        query_rope: Tensor | None = None,
        key_rope: Tensor | None = None,
        scale: float = 1.0,
        keep_prob: float = 1.0,
        pre_tokens: int = 2147483647,
        next_tokens: int = 2147483647,
        inner_precise: int = 0,
        prefix: Sequence[int] | None = None,
        actual_seq_qlen: Sequence[int] | None = None,
        actual_seq_kvlen: Sequence[int] | None = None,
        sparse_mode: int = 0,
        gen_mask_parallel: bool = True,
        sync: bool = False,
        pse_type: int = 1,
        q_start_idx: Sequence[int] | None = None,
        kv_start_idx: Sequence[int] | None = None,
        softmax_layout: str = "",
        sink: Tensor | None = None,
        dropout_mask: Tensor | None = None,
        seed: int = 0,
        offset: int = 0,
    ) -> Outputs:
        """With `pse_type` 0, pse is added after the scale. The two ropes are further channels of query and key."""
        refuse_given("a ready-made dropout mask", dropout_mask=dropout_mask)
        if not 0 < keep_prob <= 1:
            raise Invalid(f"keep_prob must be above 0 and at most 1, not {keep_prob}")
        check_sink(sink, head_num)
        layout = chosen_layout(input_layout, _LAYOUTS)
        q, k, v = split_heads(query, key, value, head_num, layout)
        q, k = with_rope(q, k, query_rope, key_rope, layout, layout)
        bias = None
        if pse is not None:
            if pse_type not in (0, 1):
                raise Unsettled(f"pse_type {pse_type}")
            if any(q_start_idx or ()) or any(kv_start_idx or ()):
                raise Unsettled("a pse with q_start_idx or kv_start_idx")
            _check_pse(pse, layout, (*q.shape[:3], k.shape[2]))
            bias = widened(pse) * scale if pse_type == 1 else pse
        sparsity = Sparsity(sparse_mode, atten_mask, pre_tokens, next_tokens, prefix)
        parts = [Attention(q, k, v, scale, sparsity, bias, sink, 1 - keep_prob)]
        if layout == "TND":
            parts = parts[0].sequences(packed_sequences(actual_seq_qlen, actual_seq_kvlen, len(query), len(key)))
        out = from_bnsd(joined([method(part) for part in parts], q.shape[2]), layout)
        largest, total = _statistics(parts, len(query) if layout == "TND" else None, softmax_layout)
        score_count = sum(part.query.shape[:3].numel() * part.key.shape[2] for part in parts)
        return out, largest, total, query.new_empty(0), seed, offset, score_count

    def fusion_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        head_num: int,
        input_layout: str,
        pse: Tensor | None = None,
        padding_mask: Tensor | None = None,
        atten_mask: Tensor | None = None,
        scale: float = 1.0,
        keep_prob: float = 1.0,
        pre_tockens: int = 2147483647,
        next_tockens: int = 2147483647,
        inner_precise: int = 0,
        prefix: Sequence[int] | None = None,
        actual_seq_qlen: Sequence[int] | None = None,
        actual_seq_kvlen: Sequence[int] | None = None,
        sparse_mode: int = 0,
        gen_mask_parallel: bool = True,
        sync: bool = False,
        softmax_layout: str = "",
        sink: Tensor | None = None,
        dropout_mask: Tensor | None = None,
        seed: int = 0,
        offset: int = 0,
    ) -> Outputs:
        """`softmax(scale * (query @ key.T + pse)) @ value`. Without `atten_mask`, every key is visible."""
        return fusion_attention_v2(
            query,
            key,
            value,
            head_num,
            input_layout,
            pse=pse,
            atten_mask=atten_mask,
            scale=scale,
            keep_prob=keep_prob,
            pre_tokens=pre_tockens,
            next_tokens=next_tockens,
            prefix=prefix,
            actual_seq_qlen=actual_seq_qlen,
            actual_seq_kvlen=actual_seq_kvlen,
            sparse_mode=sparse_mode,
            softmax_layout=softmax_layout,
            sink=sink,
            dropout_mask=dropout_mask,
            seed=seed,
            offset=offset,
        )

    def fusion_attention_v3(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        head_num: int,
        input_layout: str,
        pse: Tensor | None = None,
        padding_mask: Tensor | None = None,
        atten_mask: Tensor | None = None,
        scale: float = 1.0,
        keep_prob: float = 1.0,
        pre_tockens: int = 2147483647,
        next_tockens: int = 2147483647,
        inner_precise: int = 0,
        prefix: Sequence[int] | None = None,
        actual_seq_qlen: Tensor | None = None,
        actual_seq_kvlen: Tensor | None = None,
        sparse_mode: int = 0,
        gen_mask_parallel: bool = True,
        sync: bool = False,
        softmax_layout: str = "",
        sink: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """For graphs: the ends of the sequences, and dropout's seed and offset, are tensors on the CPU."""
        results = fusion_attention_v2(
            query,
            key,
            value,
            head_num,
            input_layout,
            pse=pse,
            atten_mask=atten_mask,
            scale=scale,
            keep_prob=keep_prob,
            pre_tokens=pre_tockens,
            next_tokens=next_tockens,
            prefix=prefix,
            actual_seq_qlen=None if actual_seq_qlen is None else actual_seq_qlen.tolist(),
            actual_seq_kvlen=None if actual_seq_kvlen is None else actual_seq_kvlen.tolist(),
            sparse_mode=sparse_mode,
            softmax_layout=softmax_layout,
            sink=sink,
        )
        seed, offset = (torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(2))
        return *results[:4], seed, offset

    versions: list[Callable[..., Any]] = [fusion_attention, fusion_attention_v2, fusion_attention_v3]
    for version in versions:
        version.__name__ = version.__qualname__ = prefix_of_names + version.__name__
    return [kernel(version) for version in versions]


npu_fusion_attention, npu_fusion_attention_v2, npu_fusion_attention_v3 = _versions(Attention.explicit, "npu_")
gpu_fusion_attention, gpu_fusion_attention_v2, gpu_fusion_attention_v3 = _versions(Attention.fused, "gpu_")


def _check_pse(pse: Tensor, layout: str, scores: tuple[int, ...]) -> None:
    if layout == "TND":
        raise Unsettled("a shortened or packed pse in layout TND")
    if pse.dim() == 4 and pse.shape[2] == _SHORTENED_PSE_ROWS < scores[2]:
        raise Unsettled(f"a shortened pse, of the last {_SHORTENED_PSE_ROWS} rows")
    if pse.dim() != 4 or any(size not in (1, wanted) for size, wanted in zip(pse.shape, scores, strict=True)):
        raise Invalid(f"pse of shape {list(pse.shape)} does not fit scores of shape {list(scores)}")


def _statistics(parts: list[Attention], token_count: int | None, softmax_layout: str) -> list[Tensor]:
    """`token_count` is given for packed sequences."""
    each = [part.statistics() for part in parts]
    if token_count is None:
        both = each[0]
    elif softmax_layout.upper() == "TND":
        both = from_bnsd(joined(each, token_count), "TND")
    else:  # the shape says token-major, but each sequence's memory is head-major
        both = torch.cat([part.reshape(part.shape[2], part.shape[1], 2) for part in each])
        both = F.pad(both, (0, 0, 0, 0, 0, token_count - len(both)))
    return [one.expand(*one.shape[:-1], _COPIES).contiguous() for one in both.split(1, -1)]
