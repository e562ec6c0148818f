"""For MMEngine. Importing this registers `ProbeHook` and two optimizer wrappers that clip with a fused kernel."""

import functools
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.optim import AmpOptimWrapper, OptimWrapper, OptimWrapperDict
from mmengine.registry import HOOKS, OPTIM_WRAPPERS

from probe.hooks.patches import Patches
from probe.integrations import gradients
from probe.integrations.braking import exit_together
from probe.integrations.session import Session, Settings

__all__ = ["FusedClipAmpOptimWrapper", "FusedClipOptimWrapper", "ProbeHook"]


@HOOKS.register_module()
class ProbeHook(Hook):
    """Dumps, monitors, profiles and brakes. A step is an iteration, numbered as `runner.iter`."""

    priority = "VERY_HIGH"  # so that a step ends before the averaging, logging and saving of other hooks

    def __init__(
        self,
        config: Settings = None,
        monitor: Settings = None,
        profiling: Settings = None,
        brake_step: int | None = None,
    ) -> None:
        self._session, self._patches = Session(config, monitor, profiling, brake_step), Patches()
        self._brake = None if brake_step is None else _Brake(self._session)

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
        if self._brake is not None and self._brake not in runner.hooks:
            runner.register_hook(self._brake)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self._session.begin_step(runner.iter)

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self._session.end_step()

    def after_train(self, runner: Any) -> None:
        self._patches.clear()
        self._session.end()


class _Brake(Hook):
    """Comes last, so that the final iteration is logged and saved as any other."""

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
    """Clips by norm with the optimizer's `clip_grad_norm_fused_`, where it has one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _clip_fused(self)


@OPTIM_WRAPPERS.register_module()
class FusedClipAmpOptimWrapper(AmpOptimWrapper):
    """The same, in mixed precision."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _clip_fused(self)


def _clip_fused(wrapper: Any) -> None:
    if getattr(wrapper, "grad_name", None) == "grad_norm":
        wrapper.clip_func = functools.partial(gradients.clip_by_norm, wrapper.optimizer)


def _asks_for_fused_clipping(config: Any) -> bool:
    kind = config.get("type") if isinstance(config, dict) else None
    return any(kind in (fused, fused.__name__) for fused in (FusedClipOptimWrapper, FusedClipAmpOptimWrapper))
