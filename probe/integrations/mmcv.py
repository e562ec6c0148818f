"""The hook for the runners of MMCV 1.x. Importing this registers `ProbeHook`."""

import functools
from typing import Any

from probe.errors import ProbeError
from probe.integrations import gradients
from probe.integrations.session import Integration, Session, exit_together

try:
    from mmcv.parallel import is_module_wrapper
    from mmcv.runner import HOOKS, Hook, OptimizerHook
except ModuleNotFoundError as error:
    if error.name not in ("mmcv.parallel", "mmcv.runner"):
        raise
    raise ImportError("MMCV 2 has no runners. Import probe.integrations.mmengine instead.") from None

__all__ = ["ProbeHook"]


@HOOKS.register_module()
class ProbeHook(Integration, Hook):
    """Dumps, monitors, profiles and brakes, and names parameters that get no gradient.

    A step is an iteration, numbered as `runner.iter`.
    """

    _idle: gradients.IdleParameters | None = None

    def before_run(self, runner: Any) -> None:
        if any(base.__name__.startswith("IPU") for base in type(runner).__mro__):
            raise ProbeError(
                f"{type(runner).__name__} compiles the whole graph for the IPU, so its ops cannot be hooked. "
                "Use EpochBasedRunner or IterBasedRunner on another device, or remove ProbeHook."
            )
        self.after_run(runner)  # what an exception left of an earlier run
        updaters = [hook for hook in runner.hooks if isinstance(hook, OptimizerHook)]
        self._take_place(runner, updaters)
        model = runner.model.module if is_module_wrapper(runner.model) else runner.model
        optimizers = runner.optimizer.values() if isinstance(runner.optimizer, dict) else [runner.optimizer]
        micro_batches = max((getattr(hook, "cumulative_iters", 1) for hook in updaters), default=1)
        self._session.begin(model, [optimizer for optimizer in optimizers if optimizer is not None], micro_batches)
        self._idle = gradients.IdleParameters(model, self._patches)
        if self._session.is_monitoring:
            for hook in updaters:
                gradients.announce(self._patches, hook, "clip_grads", self._session.before_clipping)

    def before_train_iter(self, runner: Any) -> None:
        self._session.begin_step(runner.iter)

    def after_train_iter(self, runner: Any) -> None:
        self._session.end_step()
        if self._idle is None:
            return
        for name, shape in self._idle.newly_idle():
            runner.logger.error(f"precision-probe: {name}, of shape {shape}, got no gradient in step {runner.iter}.")

    def after_run(self, runner: Any) -> None:
        self._patches.clear()
        self._session.end()

    def _take_place(self, runner: Any, updaters: list[Hook]) -> None:
        """The backward pass and evaluation are both hooks. Whatever the priorities, a step must end between them."""
        others = [hook for hook in runner.hooks if hook not in (self, self._brake)]
        place = others.index(updaters[-1]) + 1 if updaters else 0
        runner._hooks = [*others[:place], self, *others[place:], self._brake]  # the runner is walking the old list

    @functools.cached_property
    def _brake(self) -> "_Brake":
        return _Brake(self._session)


class _Brake(Hook):
    """The hook that ends training at `brake_step`. It comes last, so that the last iteration is logged and saved."""

    priority = 100

    def __init__(self, session: Session) -> None:
        self._session = session

    def after_train_iter(self, runner: Any) -> None:
        done = runner.iter + 1
        if self._session.brakes_after(done) and done < runner.max_iters:
            runner.logger.info(f"precision-probe: brake_step ends training after iteration {done}.")
            runner.call_hook("after_run")
            exit_together()
