"""Records what a program hands to `save()`."""

import itertools
import sys
from typing import Any

import torch

from probe.capture.calls import Arguments, Subject
from probe.capture.recorder import Recorder
from probe.capture.tensor_gradients import TensorGradients
from probe.hooks.arguments import flatten_result, tensors_in


class _Saved(Subject):
    kind = "saved"

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(flatten_result(args[0]))


def save(recorder: Recorder, value: Any, name: str, with_gradient: bool) -> None:
    with torch.no_grad():
        call = recorder.enter(_Saved(name), (value,), {}, sys._getframe())
    if call is None:
        return
    recorder.leave(call, value)
    if with_gradient:
        repeats = itertools.count()
        gradients = TensorGradients(recorder, lambda: (call, next(repeats)), as_inputs_too=True)
        with recorder.guard():
            for slot, tensor in tensors_in(flatten_result(value)):
                gradients.watch(slot, tensor)
