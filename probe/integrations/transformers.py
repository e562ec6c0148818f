"""The callback for the `Trainer` of Transformers."""

from typing import Any

from accelerate import Accelerator
from transformers import TrainerCallback

from probe.integrations import gradients
from probe.integrations.session import Integration

__all__ = ["ProbeCallback"]


class ProbeCallback(Integration, TrainerCallback):
    """Dumps, monitors, profiles and brakes. A step is an update with all its micro-batches, numbered as
    `state.global_step` is when it begins."""

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, optimizer: Any, **_: Any) -> None:
        self._session.begin(model, [optimizer], args.gradient_accumulation_steps)
        self._patches.clear()
        if self._session.is_monitoring and args.max_grad_norm:  # no event comes between backward and clipping
            gradients.announce(self._patches, Accelerator, "clip_grad_norm_", self._session.before_clipping)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._session.begin_step(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._session.end_step()
        if self._session.brakes_after(state.global_step):
            control.should_training_stop = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._session.pause()  # a callback may end an epoch in the middle of a step

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._patches.clear()
        self._session.end()
