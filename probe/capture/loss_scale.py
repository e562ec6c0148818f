"""Writes into a step's file which of its records ran under which loss scale."""

import functools
from typing import Any

import torch
from torch.optim import Optimizer

from probe import torch_internals
from probe.capture.recorder import Recorder
from probe.hooks import loss_scalers
from probe.hooks.install import listen
from probe.hooks.listeners import Listener, ReadScale
from probe.store import scaling
from probe.store.scaling import Mark, Stage


class LossScaleLog(Listener):
    """Marks the stages of one step, until it ends: a backward pass after `stop()` is still recorded."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._writer = recorder, recorder.writer
        self._latest = Mark(0, Stage.UNSCALED, 1.0)
        self._unwritten: list[Mark] = []
        self._scaled_pass, self._is_in_step = -1, False
        self._stop_listening = listen(self)

    def close(self) -> None:
        self._stop_listening()
        self._write()

    def scaled(self, losses: Any, read_scale: ReadScale) -> None:
        with self._recorder.guard():
            self._mark(Stage.SCALED, scale := read_scale())
            for loss in torch_internals.leaves(losses):
                if (node := getattr(loss, "grad_fn", None)) is not None:
                    self._recorder.backward.keep(node.register_prehook(functools.partial(self._begin_pass, scale)))

    def unscaling(self, read_scale: ReadScale) -> None:
        self._is_in_step = self._latest.stage is Stage.CHECKING
        with self._recorder.guard():
            self._mark(Stage.UNSCALING, read_scale())

    def unscaled(self, optimizer: Optimizer) -> None:
        self._mark(Stage.CHECKING if self._is_in_step else Stage.UNSCALED)

    def scaler_stepping(self, read_scale: ReadScale) -> None:
        with self._recorder.guard():
            self._mark(Stage.CHECKING, read_scale())

    def optimizer_called(self, optimizer: Optimizer) -> None:
        """A fused optimizer is always called, and is left to unscale and to skip by itself."""
        with self._recorder.guard():
            if loss_scalers.found_overflow(optimizer):
                self.optimizer_skipped()
            self._mark(Stage.UNSCALED if getattr(optimizer, "grad_scale", None) is None else Stage.FUSED)

    def optimizer_skipped(self) -> None:
        self._mark(Stage.SKIPPED)

    def scaler_stepped(self, optimizer: Optimizer) -> None:
        self._mark(Stage.UNSCALED)

    @torch_internals.hidden_from_dynamo
    def _begin_pass(self, scale: float, _: object) -> None:
        if torch.compiler.is_dynamo_compiling() or self._scaled_pass == torch_internals.backward_pass_id():
            return
        self._scaled_pass = torch_internals.backward_pass_id()
        self._mark(Stage.BACKWARD, scale)
        # Queued twice, so that it comes after the callbacks that write the pass's last records.
        end = functools.partial(self._mark, Stage.SCALED)
        torch_internals.at_end_of_backward(functools.partial(torch_internals.at_end_of_backward, end))

    def _mark(self, stage: Stage, scale: float | None = None) -> None:
        self._latest = Mark(self._writer.record_count, stage, self._latest.scale if scale is None else scale)
        self._unwritten.append(self._latest)
        self._write()

    def _write(self) -> None:
        while self._unwritten and self._writer.record_count and self._writer.is_open:  # notes alone make no file
            mark = self._unwritten.pop(0)
            self._writer.note(scaling.MARK, "", scaling.encode(mark))
            if mark.stage is Stage.BACKWARD:
                self._recorder.note(scaling.NOTE, f"gradients are as recorded, under a loss scale of {mark.scale:.9g}")
