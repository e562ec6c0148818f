"""Prints the table of docs/figures.md. Every measurement runs in a process of its own."""

import argparse
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from benchmarks.speed.generated import repeat_step
from probe import compare_dumps, open_dump

REPEATS = {"llama": 21, "resnet": 21, "gpt2": 21, "generate": 5}
PEER_REPEATS = {"llama": 3, "resnet": 2, "gpt2": 7, "generate": 2}


class Bench:
    def __init__(self, scratch, peer):
        self.scratch = scratch
        self.bins = {"probe": Path(sys.executable).parent, "peer": peer and peer / "bin"}
        self.tools = [tool for tool, folder in self.bins.items() if folder]

    def record(self, tool, task, workload, *options, name="golden", repeats=None, environment=None):
        folder = self.scratch / tool / f"{task}-{workload}-{name}"
        repeats = repeats or (PEER_REPEATS if tool == "peer" else REPEATS)[workload]
        python = self.bins.get(tool, self.bins["probe"]) / "python"
        command = [python, "-m", "benchmarks.speed.recording", tool, task, workload, folder, f"--repeats={repeats}"]
        return result_of([*command, *options], environment) | {"path": folder}

    def monitor(self, tool, monitors):
        folder = self.scratch / f"{tool}-monitor-{monitors}"
        result = result_of([self.bins[tool] / "python", "-m", "benchmarks.speed.monitoring", tool, monitors, folder])
        return f"{result['ratio']:.2f}x of {result['plain'] * 1e3:,.0f} ms"

    def compare(self, tool, target, golden, repeats=1):
        if tool == "peer":
            arguments = ["-tp", target / "step0", "-gp", golden / "step0", "-o", self.scratch / "peer-output"]
        else:
            arguments = [target, golden]
        runs = [run([self.bins[tool] / "msprobe", "compare", *arguments]) for _ in range(repeats)]
        return statistics.median(seconds for _, seconds, _ in runs), runs[0][2]

    def row(self, label, measure):
        cells = [measure(tool) for tool in self.tools]
        print(f"| {label} | {' | '.join([*cells, ''][:2])} |", flush=True)

    def ours(self, label, cell):
        print(f"| {label} | {cell} | |", flush=True)

    def dump_and_compare(self, task, workload, *, then_compare):
        goldens = {}

        def dump(tool):
            repeats = 5 if (tool, task, workload) == ("probe", "tensor", "resnet") else None  # each writes 800 MB
            result = goldens[tool] = self.record(tool, task, workload, repeats=repeats)
            files = f", {result['files']:,} files" * (result["files"] > 3)
            time_taken = f"{result['ratio']:.2f}x of {result['plain'] * 1e3:,.0f} ms"
            memory = f"{result['added_memory'] / 1e6:+,.0f} MB of memory"
            return f"{time_taken}; {result['bytes'] / 1e6:,.2f} MB{files}; {memory}"

        def compare(tool):
            target = self.record(tool, task, workload, "--perturb", name="target", repeats=1)
            repeats = 5 if (tool, task) == ("probe", "statistics") else 1
            seconds, memory = self.compare(tool, target["path"], goldens[tool]["path"], repeats)
            return f"{seconds:.2f} s, {memory:,.0f} MB"

        self.row(f"{task}, {workload}", dump)
        if then_compare:
            self.row(f"compare two {workload} {task} steps", compare)
        for tool in self.tools:
            shutil.rmtree(self.scratch / tool)

    def start_up(self, tool):
        return f"{statistics.median(run([self.bins[tool] / 'msprobe', '--help'])[1] for _ in range(3)):.2f} s"

    def scaling(self):
        per_record = []
        for layers in (8, 80):
            golden = self.record("probe", "statistics", "llama", f"--layers={layers}", name=f"g{layers}", repeats=7)
            options = (f"--layers={layers}", "--perturb")
            target = self.record("probe", "statistics", "llama", *options, name=f"t{layers}", repeats=1)
            count = sum(1 for _ in open_dump(golden["path"]).records())
            work = functools.partial(compare_dumps, target["path"], golden["path"])
            seconds = statistics.median(timeit.repeat(work, number=1, repeat=5))  # without the start-up of a process
            per_record.append(((golden["recorded"] - golden["plain"]) / count, seconds / count))
            if layers == 8:
                sources = target["path"], golden["path"]
        for label, small, large in zip(("dump", "compare"), *per_record, strict=True):
            self.ours(f"{label}, time per record at 8 and 80 layers", f"{small * 1e6:.0f} and {large * 1e6:.0f} µs")
        target = repeat_step(sources[0], self.scratch / "long-target", 10**6, extra_calls=1)
        seconds, memory = self.compare("probe", target, repeat_step(sources[1], self.scratch / "long-golden", 10**6))
        self.ours("compare a million records, with a warm-up pass on one side", f"{seconds:.0f} s, {memory:,.0f} MB")


def result_of(command, environment=None):
    output, _, _ = run(command, environment)
    return json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("{")))


def run(command, environment=None):
    """Returns the output, the wall time, and the peak memory in MB."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (environment or {}))
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} ended with status {process.returncode}:\n{output[-2000:]}")
    return output, seconds, usage.ru_maxrss / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a virtual environment that holds mindstudio-probe")
    peer = parser.parse_args().peer
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), peer and peer.absolute())
        print("| | precision-probe | mindstudio-probe |\n|---|---|---|")
        for workload in REPEATS:
            bench.dump_and_compare("statistics", workload, then_compare=workload == "llama")
        portable = bench.record("probe", "statistics", "llama", name="portable", environment={"PROBE_PORTABLE": "1"})
        bench.ours("statistics, llama, without the C extension", f"{portable['ratio']:.2f}x")
        hashes = bench.record("debug-mode", "statistics", "llama", repeats=5)
        bench.ours("for scale: torch's `DebugMode` with tensor hashes, llama", f"{hashes['ratio']:.2f}x")
        bench.row(
            "a step that is not selected, llama",
            lambda tool: f"{bench.record(tool, 'unselected', 'llama', repeats=101)['ratio']:.2f}x",
        )
        for workload in ("llama", "resnet"):
            bench.dump_and_compare("tensor", workload, then_compare=workload == "resnet")
        for monitors in ("weight_grad", "module", "all"):
            bench.row(f"monitor, {monitors}, llama with AdamW", functools.partial(bench.monitor, monitors=monitors))
        bench.row("`msprobe --help`", bench.start_up)
        bench.scaling()


if __name__ == "__main__":
    main()
