"""Configs for a monitor, and readers of its files that use none of the probe's code."""

import csv
import json

import numpy as np
import pytest

from probe.monitor import TrainerMonitorV2

ALL = ("module", "weight_grad", "optimizer", "param", "cc")
OPS = ["min", "max", "mean", "norm", "nans", "zeros"]
RULES = [{"rule_name": "AnomalyNan"}, {"rule_name": "AnomalyTurbulence", "args": {"threshold": 5}}]
ALERT = {"rules": RULES, "dump": True}


def monitor(folder, *names, options=(), **config):
    monitors = {name: {"enabled": True, "ops": OPS, **dict(options)} for name in names}
    return TrainerMonitorV2({"output_dir": folder, "monitors": monitors, **config})


def rows(folder, name, rank=0, **where):
    paths = sorted((folder / f"rank_{rank}").glob(f"{name}_step*.csv"), key=lambda p: int(p.stem.rpartition("-")[2]))
    found = [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]
    return [row for row in found if all(row[key] == str(value) for key, value in where.items())]


def steps(folder, name, rank=0):
    return list(dict.fromkeys(int(row["step"]) for row in rows(folder, name, rank)))


def anomalies(folder, rank=0):
    return list(json.loads((folder / f"anomaly_detected/rank{rank}/anomaly.json").read_text()).values())


def statistics(values, eps=1e-8):
    values = np.asarray(values.detach().cpu().double() if hasattr(values, "double") else values, np.float64)
    with np.errstate(all="ignore"):
        numbers = [values.min(), values.max(), values.mean(), np.sqrt(np.square(values).sum())]
    return dict(zip(OPS, [*numbers, np.isnan(values).sum(), (np.abs(values) < eps).mean()], strict=True))


def assert_describes(row, values, eps=1e-8):
    expected = statistics(values, eps)
    slack = 1e-6 * expected["norm"] if np.isfinite(expected["norm"]) else 0
    for op in OPS:
        tolerance = {"rel": 2e-6, "abs": slack if op == "mean" else 0}
        assert float(row[op]) == pytest.approx(expected[op], nan_ok=True, **tolerance), (op, row)


def assert_rows(found, expected):
    """`expected` holds a tensor for each name."""
    assert sorted(row["module_name"] for row in found) == sorted(expected)
    for row in found:
        assert_describes(row, expected[row["module_name"]])
