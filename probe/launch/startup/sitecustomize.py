"""Has `msprobe dump` follow this process, and then runs the `sitecustomize` that this one hides, if there is one.

A job may run any interpreter, so this file keeps to syntax that Python 2 can read.
"""
# ruff: noqa: PTH118, PTH120, UP036

import os
import sys

_FOLDER = os.path.dirname(__file__)
_NAME = "probe.launch.startup.process"


def _follow():
    # type: () -> None
    """Loads one module of the probe without its package, which costs time and which this environment may lack."""
    from importlib.machinery import SourceFileLoader

    module = sys.modules[_NAME] = type(sys)(_NAME)
    module.__file__ = os.path.join(_FOLDER, "process.py")
    SourceFileLoader(_NAME, module.__file__).exec_module(module)
    module.follow_from_startup()


sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_FOLDER)]
if sys.version_info >= (3, 10):
    _follow()

# An import gives whatever `sys.modules` holds after this.
_ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # noqa: F401
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
    sys.modules["sitecustomize"] = _ours
