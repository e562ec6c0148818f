"""Times one tool on one workload, in this process, and prints the result as JSON.

It runs in the peer's environment too, so it imports the tools only on demand.
"""

import argparse
import contextlib
import json
import resource
import shutil
import statistics
import time
from pathlib import Path

import torch

from benchmarks import workloads


def recorder(tool, task, folder, model):
    """A function that gives a context for recording one step."""
    if tool == "debug-mode":
        from torch.utils._debug_mode import DebugMode

        @contextlib.contextmanager
        def hashing():
            with DebugMode(), DebugMode.log_tensor_hashes():
                yield

        return hashing
    steps = [10**6] if task == "unselected" else []
    task = "statistics" if task == "unselected" else task
    config = {"task": task, "dump_path": str(folder), "level": "mix", "step": steps, "rank": [], task: {}}
    folder.parent.mkdir(parents=True, exist_ok=True)
    (config_path := folder.with_suffix(".json")).write_text(json.dumps(config))
    if tool == "peer":
        from msprobe.pytorch import PrecisionDebugger
    else:
        from probe import PrecisionDebugger
    debugger = PrecisionDebugger(str(config_path))

    @contextlib.contextmanager
    def recording():
        debugger.start(model)
        yield
        debugger.stop()
        debugger.step()

    return recording


def seconds(context, step):
    start = time.perf_counter()
    with context():
        step()
    return time.perf_counter() - start


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(options):
    torch.set_num_threads(2)
    model, step = workloads.llama(options.layers) if options.layers else workloads.WORKLOADS[options.workload]()
    step()
    # The peer leaves its wrappers in place between steps, so its plain steps must come first.
    plain = [seconds(contextlib.nullcontext, step) for _ in range(options.repeats * (options.tool == "peer"))]
    if options.perturb:
        with torch.no_grad():
            next(model.parameters()).mul_(1 + 2**-22)
    step()
    plain_peak = peak_memory()
    context, recorded = recorder(options.tool, options.task, options.folder, model), []
    for number in range(options.repeats):
        if options.tool != "peer":
            plain.append(seconds(contextlib.nullcontext, step))
        recorded.append(seconds(context, step))
        if number:
            shutil.rmtree(options.folder / f"step{number}", ignore_errors=True)
    files = [path for path in (options.folder / "step0").rglob("*") if path.is_file()]
    return {
        "plain": statistics.median(plain),
        "recorded": statistics.median(recorded),
        "ratio": statistics.median(a / b for a, b in zip(recorded, plain, strict=True)),
        "bytes": sum(path.stat().st_size for path in files),
        "files": len(files),
        "added_memory": peak_memory() - plain_peak,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("tool", choices=("probe", "peer", "debug-mode"))
    parser.add_argument("task", choices=("statistics", "tensor", "unselected"))
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, help="of llama")
    parser.add_argument("--perturb", action="store_true", help="by rounding, so that a comparison has work to do")
    print(json.dumps(measure(parser.parse_args())))
