"""TorchScript's entry points. Torch 2.16 no longer offers them in `torch.jit`, but still has them."""

from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace, trace_module

__all__ = ["load", "save", "script", "trace", "trace_module"]
