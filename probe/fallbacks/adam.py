"""One step of AdamW."""

from collections.abc import Sequence

import torch
from torch import Tensor

from probe.fallbacks.kernel import Invalid, kernel, widened


@kernel
def npu_apply_adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    *,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`out` holds the parameter and its two moments, which are read and then changed in place, outside autograd.

    At step t the powers are `beta ** (t - 1)`. `max_grad_norm` is AMSGrad's running maximum, and is only read.
    """
    if out is None or len(out) != 3:
        raise Invalid("it needs out=(var, m, v), the tensors to update")
    if amsgrad and max_grad_norm is None:
        raise Invalid("amsgrad needs max_grad_norm, the running maximum of v")
    with torch.no_grad():
        var, m, v = map(widened, out)
        g = -widened(grad) if maximize else widened(grad)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g.square()
        peak = torch.maximum(widened(max_grad_norm), v) if amsgrad and max_grad_norm is not None else v
        step = m / (1 - beta1_power * beta1) / ((peak / (1 - beta2_power * beta2)).sqrt() + epsilon)
        return out[0].copy_(var * (1 - lr * weight_decay) - lr * step), out[1].copy_(m), out[2].copy_(v)
