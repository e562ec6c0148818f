"""The callback for the `Trainer` of Lightning, imported as `lightning` or as `pytorch_lightning`."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from probe.integrations.session import Integration

__all__ = ["ProbeCallback"]


def _callback_classes() -> tuple[type, ...]:
    """Each package takes only its own callbacks. If the program has yet to choose, serve all that are installed."""
    homes = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    chosen = [home for home in homes.values() if sys.modules.get(home)]
    installed = chosen or [home for package, home in homes.items() if importlib.util.find_spec(package)]
    return tuple(importlib.import_module(home).Callback for home in installed or ["lightning.pytorch"])


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", _callback_classes(), {})


class ProbeCallback(Integration, Callback):
    """Dumps, monitors, profiles and brakes. A step is an update with all its micro-batches, numbered as
    `trainer.global_step` is when it begins."""

    _step, _max_steps = 0, -1

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._max_steps = trainer.max_steps
        self._session.begin(pl_module, trainer.optimizers, trainer.accumulate_grad_batches)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._step = trainer.global_step
        self._session.begin_step(self._step)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if trainer.gradient_clip_val:
            self._session.before_clipping(optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step == self._step:
            self._session.pause()
            return
        self._session.end_step()
        if self._session.brakes_after(trainer.global_step):
            # `should_stop` would wait for `min_epochs`, and run a validation that is not due.
            trainer.fit_loop.epoch_loop.max_steps = trainer.global_step

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._session.pause()  # a module may end an epoch in the middle of a batch

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.fit_loop.epoch_loop.max_steps = self._max_steps
        self._session.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._session.end(failed=True)
