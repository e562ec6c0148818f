"""Makes a function the kernel of an op of `torch.ops.npu`.

This happens in the dispatcher, so it reaches every name that the op was ever given, in every thread. The call
looks to the probe as any op's does, and nothing inside it is recorded.
"""

import functools
import sys
from collections.abc import Collection
from typing import Any

import torch

from probe import op_facts, torch_internals
from probe.errors import ProbeError
from probe.hooks.patches import Function, Patches

# Above autograd too, so that gradients come from the function's own ops and not from the vendor's backward kernel.
_VENDOR_KEYS = [f"{layer}{device}" for device in ("PrivateUse1", "CPU", "CUDA") for layer in ("", "Autograd")]
_definitions: dict[str, torch.library.Library] = {}  # an op lasts as long as its library
_lasting = Patches()


def exists(name: str) -> bool:
    return bool(_schemas(name)) or hasattr(sys.modules.get("torch_npu"), name)


def substitute(patches: Patches, name: str, function: Function) -> None:
    """Defines the op first, if no one has."""
    if not exists(name):
        _define(name, _overloads(name) or {"default": _inferred_schema(name, function)})
    if not _schemas(name):  # torch_npu has it only as a Python function
        patches.wrap(sys.modules["torch_npu"], name, lambda _: function)
    _override(patches, name, function, _overloads(name) or {"default"})


def provide(name: str, function: Function, **overloads: str) -> Any:
    """For good, for an op that support_ops/npu.yaml does not list. Returns the op."""
    if not _schemas(name):
        _define(name, overloads)
    _override(_lasting, name, function, overloads)
    return getattr(torch.ops.npu, name)


def _override(patches: Patches, name: str, function: Function, served: Collection[str]) -> None:
    keys = ["CompositeImplicitAutograd"] if name in _definitions else _VENDOR_KEYS
    for schema in _schemas(name):
        if (schema.overload_name or "default") in served:
            patches.add(functools.partial(torch_internals.override_kernels, schema, keys, function))


def _define(name: str, overloads: dict[str, str]) -> None:
    library = _definitions[name] = torch.library.Library("npu", "FRAGMENT")
    for overload, schema in overloads.items():
        library.define(f"{name}{'' if overload == 'default' else f'.{overload}'}{schema}")


def _inferred_schema(name: str, function: Function) -> str:
    try:
        return torch.library.infer_schema(function, mutates_args=())
    except ValueError as error:
        raise ProbeError(
            f"The signature of {name} is not known, so its fallback must give it. Annotate the function's parameters "
            f"and result, as for torch.library.custom_op. ({error!s:.200})"
        ) from None


def _overloads(name: str) -> dict[str, str]:
    return dict(op_facts.table("npu").get(name, {}).get("overloads", {}))


def _schemas(name: str) -> list[torch_internals.Schema]:
    return torch_internals.schemas_named(f"npu::{name}")
