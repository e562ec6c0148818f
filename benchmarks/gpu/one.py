"""Times one tool on one workload, in this process, and prints the result as JSON."""

import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.speed.recording import recorder

_STEPS, _MOST_SECONDS = 7, 30


def observer(tool, model, optimizer, folder):
    """A function that gives a context for one step."""
    if tool.startswith("monitor"):
        from probe.monitor import TrainerMonitorV2

        names = ("weight_grad",) if tool == "monitor" else ("module", "weight_grad", "optimizer", "param")
        monitors = {"module": {"enabled": False}} | {name: {"enabled": True} for name in names}
        TrainerMonitorV2({"output_dir": str(folder), "monitors": monitors}).start(model, optimizer)
        return contextlib.nullcontext
    if tool == "torch-ops":
        from probe.summary import device

        mock.patch.object(device, "has_triton", lambda: False).start()
    task = tool if tool in ("tensor", "structure") else "statistics"
    return recorder(tool if tool in ("peer", "debug-mode") else "probe", task, folder / "dump", model)


def timed(step, context):
    """The median of the steps after the first, which compiles; and the peak of the GPU's memory."""
    times = []
    torch.cuda.reset_peak_memory_stats()
    while len(times) < 2 or (len(times) < _STEPS and sum(times[1:]) < _MOST_SECONDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        with context():
            step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    tool, workload = sys.argv[1:]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, optimizer, step = WORKLOADS[workload]()
    plain, plain_peak = timed(step, contextlib.nullcontext)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        observed, peak = timed(step, observer(tool, model, optimizer, Path(folder)))
    print(json.dumps({"plain": plain, "observed": observed, "added_memory": peak - plain_peak}))
