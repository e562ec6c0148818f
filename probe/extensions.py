"""Whether a C extension is usable. All are optional: Python code beside each does the same work, more slowly."""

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
