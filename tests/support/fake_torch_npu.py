"""The package `torch_npu` over the simulated device, as far as the probe looks at it."""

import enum
import sys
import types
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch

from tests.support import fake_npu, npu_runtime

Format = enum.IntEnum("Format", {"NCHW": 0, "ND": 2, "FRACTAL_NZ": 29})
_LIBRARIES = []  # registrations vanish when a Library is collected


def install(module=None):
    """Irreversible and process-wide; call it before the first backward pass. `module` is one to fill in."""
    fake_npu.install()
    if not _LIBRARIES:
        _LIBRARIES.append(library := torch.library.Library("npu", "FRAGMENT"))
        library.define("get_npu_format(Tensor self) -> int")
        library.impl("get_npu_format", lambda tensor: getattr(tensor.untyped_storage(), "format", 2), "PrivateUse1")
        library.impl("get_npu_format", torch.library.fallthrough_kernel, "AutogradPrivateUse1")
    module = module or sys.modules.get("torch_npu") or module_from_spec(ModuleSpec("torch_npu", None))
    vars(module).update(
        __version__=f"{torch.__version__}.simulated",
        npu=torch.npu,
        get_npu_format=get_npu_format,
        _C=types.SimpleNamespace(_npu_getOption=lambda name: npu_runtime.state.options.get(name, "").encode() or None),
    )
    sys.modules["torch_npu"] = module
    return module


def get_npu_format(tensor):
    """The vendor binds the op's name to a plain function, which does not say what it wraps (npu/_format.py)."""
    return Format(torch.ops.npu.get_npu_format(tensor))
