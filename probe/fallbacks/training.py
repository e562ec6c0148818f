"""The stand-in's mixed precision and fused optimizers, built on torch's."""

from typing import Any

import torch


class Autocast(torch.autocast):
    """`torch.npu.amp.autocast`."""

    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """With `dynamic=False` the scale stays as it is, and no step is skipped, whatever the gradients hold."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[torch.device, torch.Tensor]:
        found_inf = super()._unscale_grads_(*args, **kwargs)
        return found_inf if self._dynamic else {device: flag.zero_() for device, flag in found_inf.items()}

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        super().update(self.get_scale() if new_scale is None and not self._dynamic else new_scale)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state | {"dynamic": self._dynamic} if state else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._dynamic = state_dict.get("dynamic", self._dynamic)


class _FusedOptimizer(torch.optim.Optimizer):
    """The vendor's works on flat buffers, and so keeps its gradients and clips them itself."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        parameters = [p for group in self.param_groups for p in group["params"]]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


class NpuFusedSGD(_FusedOptimizer, torch.optim.SGD):
    """The vendor's SGD."""


class NpuFusedAdam(_FusedOptimizer, torch.optim.Adam):
    """The vendor's Adam."""


class NpuFusedAdamW(_FusedOptimizer, torch.optim.AdamW):
    """The vendor's AdamW."""
