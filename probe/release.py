"""Which release this is. Looking it up is slow, so this is imported only where it is needed."""

import importlib.metadata

try:
    VERSION = importlib.metadata.version("precision-probe")
except importlib.metadata.PackageNotFoundError:
    VERSION = "unknown"
