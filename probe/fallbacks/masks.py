"""Which keys a query row may not see. As in the vendor's masks, True means hidden."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from probe.errors import warn
from probe.fallbacks.kernel import Invalid, Unsettled


@dataclass(frozen=True)
class Sparsity:
    """A call's `sparse_mode` and the arguments that it draws on."""

    mode: int
    mask: Tensor | None
    before: int  # how far a row sees to the left of the diagonal
    after: int
    prefix: Sequence[int] | None = None  # one for each batch item

    def hidden(self, query: Tensor, key: Tensor) -> Tensor | None:
        """Broadcasts to [B, N, Sq, Skv]. From mode 2 on, the mask is a template that says nothing of the call."""
        if self.mask is None:
            return None
        batch, heads, row_count, column_count = *query.shape[:3], key.shape[2]
        rows = torch.arange(row_count, device=query.device).unsqueeze(1)
        columns, shift = torch.arange(column_count, device=query.device), column_count - row_count
        match self.mode:
            case 0 | 1:
                mask = _fitted(self.mask, (batch, heads, row_count, column_count))
                is_banded = self.mode == 0 and (self.before < row_count - 1 or self.after < column_count - 1)
                if is_banded and (self._outside_band(rows, columns) & ~mask).any():
                    _warn_of_band(self.before, self.after)
                return mask
            case 2:
                return columns > rows
            case 3:
                return columns > rows + shift
            case 4:
                return self._outside_band(rows + shift, columns)
            case 5 | 6:
                if self.prefix is None or len(self.prefix) != batch:
                    raise Invalid(f"sparse_mode {self.mode} needs a prefix with one entry for each batch item")
                prefix = torch.tensor(self.prefix, device=query.device).view(batch, 1, 1, 1)
                return (columns > rows + shift) & (columns >= prefix)
            case 7 | 8:
                raise Invalid(f"sparse_mode {self.mode} is only for layout TND")
        raise Unsettled(f"sparse_mode {self.mode}")

    def is_causal(self, query: Tensor, key: Tensor) -> bool:
        """Anchored at the top left, as `scaled_dot_product_attention` means it."""
        return self.mask is not None and (self.mode == 2 or (self.mode == 3 and query.shape[2] == key.shape[2]))

    def of_sequence(self, index: int, count: int, row_count: int, column_count: int) -> "Sparsity":
        """For one of `count` packed sequences."""
        mode, mask = self.mode, self.mask
        if mask is None:
            return self
        if mode == 5:
            raise Invalid("sparse_mode 5 is not for layout TND; use 6")
        if mode in (0, 1) and mask.dim() != 2:
            raise Invalid(f"layout TND takes a mask of two axes, not one of shape {list(mask.shape)}")
        if mode in (7, 8) and index == (count - 1 if mode == 7 else 0):
            if self.before < column_count or (mode == 7 and self.after > 0):
                needs = f"pre_tockens >= {column_count}"
                if mode == 7:
                    needs += " and next_tockens <= 0"
                raise Invalid(f"sparse_mode {mode} needs {needs}")
            mode = 4
        prefix = self.prefix[index : index + 1] if self.prefix and len(self.prefix) >= count else None
        return Sparsity({7: 3, 8: 2}.get(mode, mode), mask[:row_count, :column_count], self.before, self.after, prefix)

    def _outside_band(self, diagonal: Tensor, columns: Tensor) -> Tensor:
        distance = columns - diagonal
        return (distance < -self.before) | (distance > self.after)


def _fitted(mask: Tensor, scores: tuple[int, int, int, int]) -> Tensor:
    if mask.is_floating_point():
        raise Invalid(f"atten_mask must be bool or uint8, with True for hidden, not {mask.dtype}")
    fits = mask.dim() in (2, 4) and all(
        size in (1, wanted) for size, wanted in zip(mask.shape[::-1], scores[::-1], strict=False)
    )
    if not fits:
        raise Invalid(f"atten_mask of shape {list(mask.shape)} does not fit scores of shape {list(scores)}")
    return mask.bool()


@functools.cache
def _warn_of_band(before: int, after: int) -> None:
    warn(
        f"suspect attention call: in sparse_mode 0 its mask shows keys outside its band of {before} tokens before "
        f"and {after} after. An NPU may give wrong results for it; the fallback follows the mask."
    )
