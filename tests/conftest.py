"""Keeps tests quick and apart from each other."""

import contextlib
import importlib
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

# Before torch is imported, here or in a subprocess. One thread also makes it safe to fork.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
# A shell starts a background job with Ctrl-C ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_debugger_left_behind():
    """A debugger lives on without a reference to it, so one that a test leaves running would record the next."""
    yield
    if (debugger := sys.modules.get("probe.debugger")) is not None:
        for unfinished in list(debugger._unfinished):
            unfinished._end_step()
        debugger._unfinished.clear()
        debugger._current = None


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart():
    """MMEngine needs yapf, whose first import writes a cache. Two workers at once could read that half written."""
    with contextlib.suppress(ImportError):
        importlib.import_module("yapf")
