"""The hook for MMEngine. Importing this registers `ProbeHook` and two optimizer wrappers with fused clipping."""

import functools
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.optim import AmpOptimWrapper, OptimWrapper, OptimWrapperDict
from mmengine.registry import HOOKS, OPTIM_WRAPPERS

from probe.integrations import gradients
from probe.integrations.session import Integration, Session, exit_together

__all__ = ["FusedClipAmpOptimWrapper", "FusedClipOptimWrapper", "ProbeHook"]


@HOOKS.register_module()
class ProbeHook(Integration, Hook):
    """Dumps, monitors, profiles and brakes. A step is an iteration, numbered as `runner.iter`."""

    priority = "VERY_HIGH"  # so that a step ends before the averaging, logging and saving of other hooks

    def before_train(self, runner: Any) -> None:
        built = runner.optim_wrapper
        wrappers = list(built.values()) if isinstance(built, OptimWrapperDict) else [built]
        if _asks_for_fused_clipping(runner.cfg.get("optim_wrapper")):  # some NPUs get AmpOptimWrapper all the same
            for wrapper in wrappers:
                _clip_fused(wrapper)
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        micro_batches = max(getattr(wrapper, "_accumulative_counts", 1) for wrapper in wrappers)
        self._session.begin(model, [wrapper.optimizer for wrapper in wrappers], micro_batches)
        self._patches.clear()
        for wrapper in wrappers:
            if self._session.is_monitoring and hasattr(wrapper, "clip_func"):
                before = functools.partial(self._session.before_clipping, wrapper.optimizer)
                gradients.announce(self._patches, wrapper, "clip_func", before)
        if self._session.has_brake and self._brake not in runner.hooks:
            runner.register_hook(self._brake)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self._session.begin_step(runner.iter)

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self._session.end_step()

    def after_train(self, runner: Any) -> None:
        self._patches.clear()
        self._session.end()

    @functools.cached_property
    def _brake(self) -> "_Brake":
        return _Brake(self._session)


class _Brake(Hook):
    """The hook that ends training at `brake_step`. It comes last, so that the last iteration is logged and saved."""

    priority = "LOWEST"

    def __init__(self, session: Session) -> None:
        self._session = session

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        done = runner.iter + 1
        if self._session.brakes_after(done) and done < runner.max_iters:
            runner.logger.info(f"precision-probe: brake_step ends training after iteration {done}.")
            runner.call_hook("after_train")
            runner.call_hook("after_run")
            exit_together()


@OPTIM_WRAPPERS.register_module()
class FusedClipOptimWrapper(OptimWrapper):
    """An `OptimWrapper` that clips by norm with the optimizer's `clip_grad_norm_fused_`, where it has one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _clip_fused(self)


@OPTIM_WRAPPERS.register_module()
class FusedClipAmpOptimWrapper(AmpOptimWrapper):
    """An `AmpOptimWrapper` that clips in the same way."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _clip_fused(self)


def _clip_fused(wrapper: Any) -> None:
    if getattr(wrapper, "grad_name", None) == "grad_norm":
        wrapper.clip_func = functools.partial(gradients.clip_by_norm, wrapper.optimizer)


def _asks_for_fused_clipping(config: Any) -> bool:
    kind = config.get("type") if isinstance(config, dict) else None
    return any(kind in (fused, fused.__name__) for fused in (FusedClipOptimWrapper, FusedClipAmpOptimWrapper))
