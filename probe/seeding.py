"""`seed_all`: takes chance out of a run, so that two runs can be compared."""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from probe import devices, op_facts, torch_internals
from probe.errors import ProbeError
from probe.hooks.patches import Function, Patches

_PYTHON_DRAWS = ("choice", "choices", "gauss", "randint", "random", "randrange", "sample", "shuffle", "uniform")
_NUMPY_DRAWS = ("choice", "normal", "permutation", "rand", "randint", "randn", "random", "shuffle", "uniform")

_patches = Patches()
_settings: dict[str, Any] = {}


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seed Python, NumPy, torch and every device.

    `mode` turns on deterministic algorithms. `rm_dropout` makes every dropout run with p = 0, since equal seeds
    give different masks on different devices. `is_enhanced` makes each random call restart from the seed.
    The last two hold until the next `seed_all`.
    """
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ProbeError(f"The seed must be a whole number from 0 to {2**32 - 1}, not {seed!r:.60}.")
    for name, flag in (("mode", mode), ("rm_dropout", rm_dropout), ("is_enhanced", is_enhanced)):
        if not isinstance(flag, bool):
            raise ProbeError(f"{name} must be True or False, not {flag!r:.60}.")
    _patches.clear()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)  # reaches every device's generator, an NPU's too
    for device in devices.KNOWN:
        device.make_repeatable(deterministic=mode)
    if mode:
        torch.use_deterministic_algorithms(True)
    if rm_dropout:
        _remove_dropout()
    if is_enhanced:
        _restart_at_each_draw(seed)
    _settings.update(rm_dropout=rm_dropout, reseed_each_call=is_enhanced)


def settings() -> dict[str, Any]:
    return {name: value for name, value in _settings.items() if value}


def _remove_dropout() -> None:
    """Patches the builtins beneath `torch.nn.functional`, and so reaches every thread and every recomputation."""
    for name, rate in op_facts.table("random")["builtins"].items():
        _replace_everywhere(name, functools.partial(_without_dropout, rate))


def _without_dropout(rate: dict[str, Any], function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        position = rate["position"]
        if rate.get("shifts_when_packed") and len(args) > 4 and type(args[4]) is bool:
            position += 1  # a packed sequence brings one more argument
        if len(args) > position:
            args = (*args[:position], rate["off"], *args[position + 1 :])
        elif rate["keyword"] in kwargs:
            kwargs[rate["keyword"]] = rate["off"]
        return function(*args, **kwargs)

    return call


def _restart_at_each_draw(seed: int) -> None:
    reseed_torch = functools.partial(_reseeding, functools.partial(_reseed_generators, seed))
    for name in {*op_facts.table("traits")["random"], *op_facts.table("random")["builtins"]}:
        _replace_everywhere(name, reseed_torch)
        for method in (name, f"{name}_"):
            if hasattr(torch.Tensor, method):
                _patches.wrap(torch.Tensor, method, reseed_torch)
    for name in _PYTHON_DRAWS:
        _patches.wrap(random, name, functools.partial(_reseeding, functools.partial(random.seed, seed)))
    for name in _NUMPY_DRAWS:
        _patches.wrap(np.random, name, functools.partial(_reseeding, functools.partial(np.random.seed, seed)))


def _reseed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    for device in devices.ACCELERATORS:
        if device.is_started():
            device.backend.manual_seed_all(seed)


def _reseeding(reseed: Callable[[], object], function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            reseed()
        return function(*args, **kwargs)

    return call


def _replace_everywhere(name: str, make: Callable[[Function], Function]) -> None:
    """Also in the modules that have already imported the function by name."""
    original = getattr(torch, name, None) or getattr(F, name, None) or getattr(sys.modules.get("torch_npu"), name, None)
    if original is None:
        return
    replacement = make(original)
    torch_internals.script_as(replacement, original)
    holders = [module for module in list(sys.modules.values()) if getattr(module, "__dict__", {}).get(name) is original]
    if hasattr(torch_internals.VF, name):
        holders.append(torch_internals.VF)
    if hasattr(original, "overloads"):  # an op of torch_npu, which has a second name
        vars(replacement).update({overload: getattr(original, overload) for overload in original.overloads()})
        holders.append(torch.ops.npu)
    for holder in holders:
        _patches.wrap(holder, name, lambda _: replacement)
