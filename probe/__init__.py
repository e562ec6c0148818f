"""Two runs of a PyTorch model disagree: find the op that is to blame."""

import importlib
from typing import TYPE_CHECKING, Any

from probe.errors import ProbeError

if TYPE_CHECKING:
    from probe.analysis.compare import compare_dumps
    from probe.debugger import PrecisionDebugger, module_dump, module_dump_end
    from probe.seeding import seed_all
    from probe.store.dump import open_dump

__all__ = [
    "PrecisionDebugger",
    "ProbeError",
    "compare_dumps",
    "module_dump",
    "module_dump_end",
    "open_dump",
    "seed_all",
]

# Imported on first use, so that reading a dump does not import torch.
_HOMES = {
    "PrecisionDebugger": "probe.debugger",
    "compare_dumps": "probe.analysis.compare",
    "module_dump": "probe.debugger",
    "module_dump_end": "probe.debugger",
    "open_dump": "probe.store.dump",
    "seed_all": "probe.seeding",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'probe' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
