"""Where a recorded step's time goes: with more and more switched on, and inside the summaries alone."""

import argparse
import contextlib
import functools
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks import workloads
from benchmarks.speed.recording import seconds
from probe import PrecisionDebugger
from probe.summary import host

STAGES = {
    "calls followed, none recorded": {"list": ["no such name"]},
    "forward records": {"data_mode": ["forward"]},
    "all records": {},
    "level L0": {"level": "L0"},
}


def seconds_in_summaries(context, step):
    kernel = host._native if host.HAS_NATIVE else host
    spent, summarise = [], kernel.summarise

    def timed(*arguments):
        start = time.perf_counter()
        row = summarise(*arguments)
        spent.append(time.perf_counter() - start)
        return row

    with mock.patch.object(kernel, "summarise", timed), context():
        step()
    return sum(spent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--repeats", type=int, default=11)
    options = parser.parse_args()
    torch.set_num_threads(2)
    model, step = workloads.WORKLOADS[options.workload]()
    step()
    with tempfile.TemporaryDirectory() as folder:
        contexts = {"nothing": contextlib.nullcontext} | {
            stage: functools.partial(PrecisionDebugger(dump_path=Path(folder, stage), **settings).record, model)
            for stage, settings in STAGES.items()
        }
        measures = {stage: functools.partial(seconds, context, step) for stage, context in contexts.items()}
        measures["the summaries of all records"] = lambda: seconds_in_summaries(contexts["all records"], step)
        rounds = [[measure() for measure in measures.values()] for _ in range(options.repeats)]
    for stage, times in zip(measures, zip(*rounds, strict=True), strict=True):
        print(f"| {stage} | {statistics.median(times) * 1e3:,.0f} ms |")


if __name__ == "__main__":
    main()
