"""Softmax attention in layout BNSD, computed in two ways. A row that sees no key gives zeros, and no gradient."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from probe.fallbacks.kernel import Invalid, widened
from probe.fallbacks.masks import Sparsity

_SCORES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Attention:
    """The operands of one attention, in a common layout."""

    query: Tensor
    key: Tensor  # it may have fewer heads, each shared by neighbouring query heads
    value: Tensor
    scale: float
    sparsity: Sparsity
    bias: Tensor | None = None  # added after the scale
    sink: Tensor | None = None  # for each head, one more logit that has no value
    dropout: float = 0.0

    def sequences(self, spans: Sequence[tuple[slice, slice]]) -> list["Attention"]:
        """Packed sequences, each of which attends only to itself."""
        return [
            replace(
                self,
                query=self.query[:, :, rows],
                key=self.key[:, :, keys],
                value=self.value[:, :, keys],
                sparsity=self.sparsity.of_sequence(index, len(spans), rows.stop - rows.start, keys.stop - keys.start),
            )
            for index, (rows, keys) in enumerate(spans)
        ]

    def item(self, index: int, rows: slice, keys: slice) -> "Attention":
        """One batch item without its padding, which is cut off and not masked, since a cache may hold NaN there."""
        mask, one = self.sparsity.mask, slice(index, index + 1)
        if mask is not None and self.sparsity.mode < 2:
            mask = mask[one] if mask.dim() == 4 and len(mask) > 1 else mask
            mask = mask[..., keys] if mask.shape[-2] == 1 else mask[..., rows, keys]
        return replace(
            self,
            query=self.query[one, :, rows],
            key=self.key[one, :, keys],
            value=self.value[one, :, keys],
            sparsity=replace(self.sparsity, mask=mask),
        )

    def explicit(self) -> Tensor:
        """By the formula."""
        logits = self._logits(self._hidden(), slice(None))
        blind = _sees_nothing(logits)
        weights = logits.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)[..., : self.key.shape[2]]
        weights = F.dropout(weights, self.dropout) if self.dropout else weights
        return (weights @ self._for_each_head(widened(self.value))).to(self.query.dtype)

    def fused(self) -> Tensor:
        """Through `scaled_dot_product_attention`, with no mask where its fastest kernels need none."""
        query, key, value = self.query, self._for_each_head(self.key), self._for_each_head(self.value)
        if not query.numel() or not key.numel():
            return self.explicit()
        is_causal = self.sparsity.is_causal(query, key)
        if self.bias is None and self.sink is None and (is_causal or self.sparsity.mask is None):
            return F.scaled_dot_product_attention(
                query, key, value, dropout_p=self.dropout, is_causal=is_causal, scale=self.scale
            )
        if self.bias is not None or self.sink is not None:
            # The additive mask must have the query's dtype, and 16 bits would round logits that an NPU does not.
            query, key, value = widened(query), widened(key), widened(value)
        added = query.new_zeros(1, key.shape[2]) if self.bias is None else self.bias.to(query.dtype)
        if (hidden := self._hidden()) is not None:
            added = torch.where(hidden, -math.inf, added)
        if self.sink is not None:  # as a key and a value of zeros
            added = self._with_sink(added.expand(*query.shape[:3], -1))
            key, value = F.pad(key, (0, 0, 0, 1)), F.pad(value, (0, 0, 0, 1))
        blind = _sees_nothing(added)  # some kernels give NaN for such a row
        out = F.scaled_dot_product_attention(
            query, key, value, added.masked_fill(blind, 0), dropout_p=self.dropout, scale=self.scale
        )
        return out.masked_fill(blind, 0).to(self.query.dtype)

    @torch.no_grad()
    def statistics(self) -> Tensor:
        """[B, N, Sq, 2]: each row's largest logit, and its sum of exponentials relative to that."""
        batch, heads, row_count, _ = self.query.shape
        step, hidden = max(1, _SCORES_AT_ONCE // max(1, batch * heads * self.key.shape[2])), self._hidden()
        parts = []
        for start in range(0, row_count or 1, step):
            logits = F.pad(self._logits(hidden, slice(start, start + step)), (0, 1), value=-math.inf)  # never empty
            largest = logits.amax(-1, keepdim=True).clamp_min(torch.finfo(logits.dtype).min)
            parts.append(torch.cat((largest, (logits - largest).exp().sum(-1, keepdim=True)), -1))
        return torch.cat(parts, 2)

    def _hidden(self) -> Tensor | None:
        return self.sparsity.hidden(self.query, self.key)

    def _logits(self, hidden: Tensor | None, rows: slice) -> Tensor:
        shape = (*self.query.shape[:3], self.key.shape[2])
        scores = widened(self.query[:, :, rows]) @ self._for_each_head(widened(self.key)).mT * self.scale
        if self.bias is not None:
            scores = scores + self.bias.expand(shape)[:, :, rows]
        if hidden is not None:
            scores = scores.masked_fill(hidden.expand(shape)[:, :, rows], -math.inf)
        return self._with_sink(scores)

    def _with_sink(self, logits: Tensor) -> Tensor:
        if self.sink is None:
            return logits
        return torch.cat((logits, self.sink.to(logits.dtype).view(-1, 1, 1).expand(*logits.shape[:3], 1)), -1)

    def _for_each_head(self, tensor: Tensor) -> Tensor:
        sharers = self.query.shape[1] // tensor.shape[1]
        return tensor if sharers == 1 else tensor.unsqueeze(2).expand(-1, -1, sharers, -1, -1).flatten(1, 2)


Formula = Callable[[Attention], Tensor]


def check_sink(sink: Tensor | None, heads: int) -> None:
    if sink is not None and sink.shape != (heads,):
        raise Invalid(f"sink must have one entry for each of the {heads} heads, not shape {list(sink.shape)}")


def joined(parts: Sequence[Tensor], row_count: int) -> Tensor:
    """Results end to end, and zeros for the rows that belong to no sequence."""
    whole = parts[0] if len(parts) == 1 else torch.cat(list(parts), 2)
    return whole if whole.shape[2] == row_count else F.pad(whole, (0, 0, 0, row_count - whole.shape[2]))


def _sees_nothing(logits: Tensor) -> Tensor:
    return (logits == -math.inf).all(-1, keepdim=True)
