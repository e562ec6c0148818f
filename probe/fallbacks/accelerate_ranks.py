"""Has the ranks of a script that uses Accelerate, as Transformers' Trainer does, train together on the CPU.

Accelerate asks torch for its accelerator. Finding none, it would have each rank train alone.
"""

import functools
import os
from types import ModuleType
from typing import Any

import torch

from probe.hooks.patches import Patches


def join_on_the_cpu() -> None:
    """Never imports Accelerate. Counting the GPUs does not start one."""
    if "LOCAL_RANK" in os.environ and not torch.cuda.device_count():
        Patches().after_import("accelerate.state", _adapt)


def _adapt(module: ModuleType) -> None:
    initialise = module.PartialState.__init__

    @functools.wraps(initialise)
    def on_the_cpu(state: Any, cpu: bool = False, **kwargs: Any) -> None:
        if kwargs.get("backend") in ("hccl", "nccl"):
            kwargs["backend"] = "gloo"
        initialise(state, True, **kwargs)

    module.PartialState.__init__ = on_the_cpu
