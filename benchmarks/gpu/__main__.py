"""Prints the time of an observed step over that of a plain one. Each cell is measured in a process of its own."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.gpu.workloads import WORKLOADS

TOOLS = {
    "statistics": "task statistics, with the Triton kernel",
    "torch-ops": "task statistics, without Triton",
    "structure": "task structure, which reads no tensor",
    "tensor": "task tensor; it writes tens of GB for each step of llama-1b",
    "monitor": "the monitor of gradients",
    "monitor-all": "the monitors of modules, gradients, optimizer and parameters",
    "debug-mode": "torch's DebugMode, with hashes",
    "peer": "mindstudio-probe's statistics; it needs --peer",
}
GOALS = {("statistics", "llama-1b"): 2.0, ("monitor", "llama-1b"): 1.05}


def row(tool, workload, python):
    ending = subprocess.run([python, "-m", "benchmarks.gpu.one", tool, workload], capture_output=True, text=True)
    if ending.returncode:
        return f"failed: {ending.stderr.strip().splitlines()[-1:]} | | |"
    result = json.loads(next(line for line in ending.stdout.splitlines() if line.startswith('{"plain"')))
    ratio, goal = result["observed"] / result["plain"], GOALS.get((tool, workload))
    verdict = "" if goal is None else f"{goal}x, {'met' if ratio <= goal else 'missed'}"
    return f"{result['plain'] * 1e3:.0f} ms | {ratio:.2f}x | {result['added_memory'] / 1e6:.0f} MB | {verdict}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="; ".join(map(": ".join, TOOLS.items())))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=[tool for tool in TOOLS if tool != "tensor"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peer", type=Path, help="an environment that has mindstudio-probe")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU. Install a build of torch for CUDA, on a machine that has one.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| workload | tool | plain step | observed over plain | added memory | goal |\n|---|---|---|---|---|---|")
    for workload in options.workloads:
        for tool in options.tools:
            if (tool == "peer" and options.peer is None) or (tool.startswith("monitor") and workload == "decode"):
                continue
            python = options.peer / "bin/python" if tool == "peer" else sys.executable
            print(f"| {workload} | {tool} | {row(tool, workload, python)} |", flush=True)


if __name__ == "__main__":
    main()
