"""The C extensions are optional. Each does what Python code beside it does too, or only the ordinary cases of that."""

import importlib
import os


def is_usable(extension: str) -> bool:
    if os.environ.get("PROBE_PORTABLE") == "1":
        return False
    try:
        importlib.import_module(extension)
    except ImportError:  # there was no compiler
        return False
    return True
