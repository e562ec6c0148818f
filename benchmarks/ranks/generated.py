"""Writes the statistics dumps of a large DDP job from real steps of one rank, since recording it needs a cluster."""

import json

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from probe import PrecisionDebugger
from probe.rank_lists import packed
from probe.store.folders import step_path
from probe.store.reader import StepReader
from probe.store.schema import NONE, Status
from probe.store.trace import Trace
from probe.store.writer import StepFile, step_layout

FAULT = "Functional.gelu.2.forward"


def record_templates(folder):
    """The golden is in float64, so that every tensor differs from it, as between two devices."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for name, dtype in (("golden", torch.float64), ("healthy", torch.float32), ("faulty", torch.float32)):
            torch.manual_seed(0)
            blocks = [
                nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(8)
            ]
            blocks[2][2].approximate = "tanh" if name == "faulty" else "none"
            model, x = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks).to(dtype)), torch.randn(16, 32)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
            with PrecisionDebugger(dump_path=folder / name).record(model):
                model(x.to(dtype)).square().mean().backward()
                optimizer.step()
    finally:
        dist.destroy_process_group()
    return {name: Trace(StepReader(step_path(folder / name, 0, 0))) for name in ("golden", "healthy", "faulty")}


def write_jobs(templates, folder, size):
    """Returns the rank of `folder/target` that has the fault. All the others get its error from DDP's averaging."""
    culprit, healthy, faulty = size * 2 // 3, templates["healthy"], templates["faulty"]
    golden, guilty, victim = _tables(templates["golden"], size), _tables(faulty, size), _tables(healthy, size)
    averaged = np.zeros(len(healthy.tensors), bool)
    for record in range(len(healthy)):
        name, rows = healthy.name(record), healthy.records[record]
        if name.startswith("Distributed."):
            averaged[rows["first_output"] : None if ".reduce_gradients." in name else rows["end"]] = True
    averaged &= healthy.tensors["summary"] != NONE
    means = _means(*(one.summaries[one.tensors["summary"][averaged]] for one in (healthy, faulty)), size)
    for tables in (guilty, victim):
        tables["tensors"]["summary"][averaged] = len(tables["summaries"]) + np.arange(len(means))
        tables["summaries"] = np.concatenate([tables["summaries"], means])
    for rank in range(size):
        _write(folder / "golden", golden, templates["golden"].header, rank, size)
        _write(folder / "target", guilty if rank == culprit else victim, healthy.header, rank, size)
    return culprit


def _means(healthy, faulty, size):
    """Of one faulty rank's tensors and the others' healthy ones: exact for a sketch, and close for the rest."""
    means = healthy.copy()
    for name in ("max", "min", "mean", "norm", "sketched_norm", "sketch"):
        means[name] += (faulty[name] - healthy[name]) / size
    differs = healthy["digest"] != faulty["digest"]
    means["digest"][differs] ^= faulty["digest"][differs]
    return means


def _tables(trace, size):
    strings = [trace.string(index) for index in range(trace.reader.length("strings"))]
    for index in np.unique(trace.records["detail"]).tolist():
        if "group" in (detail := trace.detail(index)):  # the mean of equal tensors is what one rank got
            strings[index] = json.dumps(detail | {"group": packed(range(size))} | {"reduce": "avg"})
    encoded = [string.encode() for string in strings]
    return {
        "text": np.frombuffer(b"".join(encoded), np.uint8),
        "strings": np.cumsum([len(string) for string in encoded], dtype="<i8"),
        "summaries": trace.summaries,
        "tensors": trace.tensors.copy(),
        "records": trace.records,
    }


def _write(folder, tables, header, rank, size):
    stored = {key: value for key, value in vars(header).items() if key != "tool"}
    header = json.dumps(stored | {"rank": rank, "world_size": size}).encode()
    file = StepFile(step_path(folder, 0, rank), header, step_layout())
    for name, rows in tables.items():
        file.append(name, rows)
    file.finish(Status.COMPLETE)
