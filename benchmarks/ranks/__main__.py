"""Prints the table of docs/shards.md: time and peak memory on many ranks, on a tenth as many, and for 10,000."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ESTIMATED_RANKS = 10_000

# In a process of its own, since the peak of a process's children never falls.
MEASURE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
output = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE).stdout
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
print(json.dumps({"seconds": time.perf_counter() - start, "megabytes": peak, "result": json.loads(output)}))
"""
GENERATE = """
import json, pathlib, sys
from benchmarks.ranks.generated import FAULT, record_templates, write_jobs
folder = pathlib.Path(sys.argv[1])
templates = record_templates(folder / "templates")
culprits = {size: write_jobs(templates, folder / size, int(size)) for size in sys.argv[2:]}
print(json.dumps({"records": len(templates["healthy"]), "fault": FAULT, "culprits": culprits}))
"""


def python(code, *arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment).stdout)


def measure(command, folder, jobs, expected):
    dumps = [folder / "target", folder / "golden"] if command == "compare" else [folder / "golden"]
    found = python(MEASURE, sys.executable, "-m", "probe", command, *dumps, "--json", "--jobs", jobs)
    suspects = [(suspect["name"], suspect["rank"]) for suspect in found["result"]["suspects"]]
    if suspects != expected:
        sys.exit(f"{command} of {folder.name} ranks named {suspects[:3]}, not {expected}")
    return found["seconds"], found["megabytes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--jobs", type=int, default=max(os.cpu_count() or 2, 2))
    arguments = parser.parse_args()
    few, many = sizes = max(round(arguments.ranks / 10), 2), arguments.ranks
    with tempfile.TemporaryDirectory() as scratch:
        made = python(GENERATE, scratch, *sizes)
        print(f"One step of {made['records']:,} records on each rank. Memory is that of the largest process.\n")
        print(f"| command | {few} ranks | {many} ranks | {ESTIMATED_RANKS:,} ranks, on the line through both |")
        print("|---|---|---|---|")
        for command, jobs in ((command, jobs) for command in ("compare", "check") for jobs in (1, arguments.jobs)):
            expected = {size: [(made["fault"], made["culprits"][str(size)])] * (command == "compare") for size in sizes}
            small, large = (measure(command, Path(scratch) / str(size), jobs, expected[size]) for size in sizes)
            reach = (ESTIMATED_RANKS - many) / (many - few)
            estimate = [b + max(b - a, 0) * reach for a, b in zip(small, large, strict=True)]
            cells = (f"{seconds:,.1f} s, {megabytes:,.0f} MB" for seconds, megabytes in (small, large, estimate))
            print(f"| `{command} --jobs {jobs}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
