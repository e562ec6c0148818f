"""Which adapter a config's `framework` stands for."""

import importlib
from typing import Any

from probe.errors import ProbeError
from probe.monitor.adapter import Adapter

FRAMEWORKS = ("pytorch", "mindspore")  # each is a package here
_ALIASES = {"pt": "pytorch", "torch": "pytorch", "ms": "mindspore"}


def framework_named(name: Any) -> str:
    word = str(name).strip().lower()
    if (framework := _ALIASES.get(word, word)) not in FRAMEWORKS:
        raise ProbeError(f"Unknown framework {name!r:.60}. Use pytorch (pt, torch) or mindspore (ms).")
    return framework


def adapter_class(framework: str) -> type[Adapter]:
    """Imports that framework, and no other."""
    try:
        return importlib.import_module(f"probe.monitor.frameworks.{framework}.adapter").ADAPTER  # type: ignore[no-any-return]
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "mindspore"):
            raise
        raise ProbeError(f"The framework is {framework}, but {error.name} is not installed. Install it.") from None
