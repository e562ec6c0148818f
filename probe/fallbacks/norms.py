"""Root-mean-square normalisation."""

import torch
from torch import Tensor

from probe.fallbacks.kernel import Invalid, kernel, rounded, widened


@kernel
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Returns the result and the reciprocal of the root mean square, which is taken over all of gamma's axes."""
    y, rstd = _normalise(widened(input), gamma, epsilon)
    return rounded(y, input), rstd


@kernel
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    """As `npu_rms_norm` of the sum, which is the third result."""
    y, rstd = _normalise(widened(x1) + widened(x2), gamma, epsilon)
    return rounded(y, x1), rstd, rounded(x1 + x2, x1)


def _normalise(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    if not gamma.dim() or x.shape[-gamma.dim() :] != gamma.shape:
        raise Invalid(f"gamma's shape {list(gamma.shape)} must be the end of the input's, {list(x.shape)}")
    rstd = torch.rsqrt(x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return x * rstd * gamma, rstd.detach()
