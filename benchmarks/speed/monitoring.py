"""Times one tool's monitor on the llama workload with an AdamW step, and prints the result as JSON.

It runs in the peer's environment too, so it imports the tools only on demand.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

from benchmarks import workloads

MONITORS = {
    "weight_grad": ["weight_grad"],
    "module": ["module"],
    "all": ["module", "weight_grad", "optimizer", "param", "cc"],
}
RULES = [{"rule_name": "AnomalyNan"}, {"rule_name": "AnomalyTurbulence", "args": {"threshold": 5}}]
WARM_UP_STEPS = 3


def training(layers):
    model, backward = workloads.llama(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def timed_step():
        start = time.perf_counter()
        backward()
        optimizer.step()
        return time.perf_counter() - start

    return model, optimizer, timed_step


def monitor(options, folder):
    config = {
        "output_dir": str(folder),
        "format": options.format,
        "monitors": {name: {"enabled": True} for name in MONITORS[options.monitors]},
    } | ({"alert": {"rules": RULES}} if options.rules else {})
    folder.mkdir(parents=True)
    (path := folder.with_suffix(".json")).write_text(json.dumps(config))
    if options.tool == "peer":
        from msprobe.core.monitor_v2.trainer import TrainerMonitorV2
    else:
        from probe.monitor import TrainerMonitorV2
    return TrainerMonitorV2(str(path))


def measure(options):
    """Plain and monitored runs of steps take turns, since a monitor's patches are process-wide while it runs."""
    torch.set_num_threads(2)
    model, optimizer, timed_step = training(options.layers)

    # The peer leaves its wrappers in place, and cannot be started twice on one optimizer.
    rounds, steps = (1, options.rounds * options.steps) if options.tool == "peer" else (options.rounds, options.steps)

    def median_step():
        return statistics.median([timed_step() for _ in range(WARM_UP_STEPS + steps)][WARM_UP_STEPS:])

    plain, monitored = [], []
    for number in range(rounds):
        plain.append(median_step())
        running = monitor(options, folder := options.folder / f"round{number}")
        running.start(model=model, optimizer=optimizer)
        monitored.append(median_step())
        running.stop()
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return {
        "plain": statistics.median(plain),
        "monitored": statistics.median(monitored),
        "ratio": statistics.median(a / b for a, b in zip(monitored, plain, strict=True)),
        "bytes_per_step": size // (WARM_UP_STEPS + steps),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("tool", choices=("probe", "peer"))
    parser.add_argument("monitors", choices=MONITORS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--format", default="csv", help="the peer has only csv")
    parser.add_argument("--rules", action="store_true", help="also apply both rules, which the peer's monitor lacks")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--steps", type=int, default=9, help="in each round")
    parser.add_argument("--layers", type=int, default=8)
    print(json.dumps(measure(parser.parse_args())))
