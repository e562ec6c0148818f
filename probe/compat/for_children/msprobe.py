"""Found only by the child processes of one that imported `probe.compat`, and does the same for them."""

import importlib
import importlib.util
import sys
from pathlib import Path

# An import gives whatever `sys.modules` holds after this.
del sys.modules["msprobe"]
if importlib.util.find_spec("probe") and importlib.util.find_spec("probe.compat"):
    importlib.import_module("probe.compat")
else:  # another environment, which may have the real one
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
importlib.import_module("msprobe")
