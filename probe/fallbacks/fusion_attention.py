"""`npu_fusion_attention`, the attention of training, by its formula and on torch's fused kernels."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from probe.fallbacks.attention import Attention, Method, joined
from probe.fallbacks.kernel import Invalid, Unsettled, kernel, refuse_given
from probe.fallbacks.layouts import chosen_layout, from_bnsd, packed_sequences, split_heads
from probe.fallbacks.masks import Sparsity

# The result, the softmax's maximum and sum, a reserved tensor, dropout's seed and offset, and the number of scores.
Outputs = tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
_SHORTENED_PSE_ROWS = 1024
_COPIES = 8  # of each statistic, along its last axis


def _computed_by(method: Method, name: str) -> Callable[..., Outputs]:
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
        refuse_given("a ready-made dropout mask", dropout_mask=dropout_mask)
        if not 0 < keep_prob <= 1:
            raise Invalid(f"keep_prob must be above 0 and at most 1, not {keep_prob}")
        if sink is not None and sink.shape != (head_num,):
            raise Invalid(f"sink must have one entry for each of the {head_num} heads, not shape {list(sink.shape)}")
        layout = chosen_layout(input_layout, _LAYOUTS)
        q, k, v = split_heads(query, key, value, head_num, layout)
        if pse is not None:
            _check_pse(pse, layout, (*q.shape[:3], k.shape[2]))
        sparsity = Sparsity(sparse_mode, atten_mask, pre_tockens, next_tockens, prefix)
        parts = [Attention(q, k, v, scale, sparsity, pse, sink, 1 - keep_prob)]
        if layout == "TND":
            parts = parts[0].sequences(packed_sequences(actual_seq_qlen, actual_seq_kvlen, len(query), len(key)))
        out = from_bnsd(joined([method(part) for part in parts], q.shape[2]), layout)
        largest, total = _statistics(parts, len(query) if layout == "TND" else None, softmax_layout)
        score_count = sum(part.query.shape[:3].numel() * part.key.shape[2] for part in parts)
        return out, largest, total, query.new_empty(0), seed, offset, score_count

    fusion_attention.__name__ = fusion_attention.__qualname__ = name
    return kernel(fusion_attention)


npu_fusion_attention = _computed_by(Attention.explicit, "npu_fusion_attention")
gpu_fusion_attention = _computed_by(Attention.fused, "gpu_fusion_attention")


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
