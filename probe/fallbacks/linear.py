"""The linear layer, and the fused reshape and permutation."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from probe.fallbacks.kernel import kernel, rounded, widened


@kernel
def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return rounded(F.linear(widened(input), widened(weight), None if bias is None else widened(bias)), input)


@kernel
def npu_confusion_transpose(input: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool) -> Tensor:
    moved = input.permute(*perm).reshape(shape) if transpose_first else input.reshape(shape).permute(*perm)
    return moved.clone(memory_format=torch.contiguous_format)
