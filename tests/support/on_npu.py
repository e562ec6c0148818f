"""Runs a test on the simulated NPU, in another process, since the device cannot be taken out of one again."""

import functools
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from tests.support import fake_npu, npu_runtime

SIMULATED = Path(__file__).parents[2] / "examples/npu_faulty_kernel/simulated"


def on_npu(body):
    """The body may `import torch_npu`. Its arguments must be picklable, as `tmp_path` is."""

    @functools.wraps(body)
    def test(**arguments):
        _worker().submit(_run, body.__module__, body.__name__, arguments).result()

    return test


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _run(module, name, arguments):
    sys.path.insert(0, str(SIMULATED))
    import torch_npu

    from probe import PrecisionDebugger

    npu_runtime.reset()
    torch.manual_seed(0)
    try:
        with mock.patch.dict(vars(torch_npu)), mock.patch.dict(fake_npu.FAULTS):
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    finally:
        npu_runtime.reset()
        PrecisionDebugger(step=[10**9], dump_path=arguments["tmp_path"]).start().step()  # ends what the test left open
