"""What two data-parallel ranks must see, worked out in one process with plain torch, and rows held against that."""

import collections
import contextlib
import copy
import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from tests.monitor.outputs import rows, statistics

RANKS, STEPS = 2, 2
ADAM = {
    "lr": 0.05,
    "eps": 1e-2,
}  # with a smaller eps, an update is only the sign of a gradient, which rounding can flip
DECAY = 0.1


def network():
    """Sizes are odd, so that shards are padded and parameters are cut in two."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 29), nn.Tanh(), nn.Linear(29, 11), nn.Tanh(), nn.Linear(11, 1))


def groups(parameters):
    parameters = list(parameters)
    return [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": DECAY},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]


def batch(step, micro, rank, dtype=torch.float32):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
    return (torch.randn(4, 7, generator=generator) + rank).to(dtype)


def loss_of(model, x):
    return (model(x).float() - 2).square().mean()


@dataclass(frozen=True)
class Job:
    dtype: torch.dtype = torch.float32
    micro_batches: int = 1
    clip: float = 0.0
    skips_first: bool = False  # its first step overflows


def expected(job):
    """`found[step, scope]` has a tensor for each name. The scope of a rank's own gradient is (rank, micro-batch)."""
    model, found = network().to(job.dtype), collections.defaultdict(dict)
    masters = copy.deepcopy(model).float()
    optimizer = torch.optim.AdamW(groups(masters.parameters()), **ADAM)

    def keep(step, scope, tensors):
        found[step, scope] = {name: t.detach().clone() for (name, _), t in zip(model.named_parameters(), tensors)}  # noqa: B905

    for step in range(job.skips_first, STEPS):
        for master in masters.parameters():
            master.grad = torch.zeros_like(master)
        for rank in range(RANKS):
            for micro in range(job.micro_batches):
                loss = loss_of(model, batch(step, micro, rank, job.dtype)) / job.micro_batches
                keep(step, (rank, micro), own := torch.autograd.grad(loss, list(model.parameters())))
                for master, gradient in zip(masters.parameters(), own, strict=True):
                    master.grad += gradient.float() / RANKS
        keep(step, "unclipped", [master.grad for master in masters.parameters()])
        if job.clip:
            assert nn.utils.clip_grad_norm_(masters.parameters(), job.clip) > 2 * job.clip
        keep(step, "reduced", [master.grad for master in masters.parameters()])
        keep(step, "param_origin", model.parameters())
        optimizer.step()
        model.load_state_dict(masters.state_dict())
        keep(step, "param_updated", model.parameters())
        for moment in ("exp_avg", "exp_avg_sq"):
            keep(step, moment, [optimizer.state[master][moment] for master in masters.parameters()])
    return found


def describes(row, values, job):
    """No row is right for no elements."""
    if row is None or not values.numel():
        return row is None and not values.numel()
    wanted = statistics(values)
    slack = wanted["norm"] * {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}[job.dtype]
    limits = {"min": slack, "max": slack, "norm": slack, "mean": slack / np.sqrt(values.numel()), "nans": 0}
    return all(abs(float(row[op]) - wanted[op]) <= limit for op, limit in limits.items())


def by_name(folder, monitor, rank, **where):
    found = rows(folder, monitor, rank, **where)
    names = [row["module_name"].split(":")[-1].removeprefix("module.").partition(".exp_avg")[0] for row in found]
    assert len(set(names)) == len(names), names
    return dict(zip(names, found, strict=True))


def assert_whole(folder, monitor, rank, tensors, job, **where):
    found = by_name(folder, monitor, rank, **where)
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert describes(found[name], tensor, job), (where, found[name], statistics(tensor))


def assert_shared_out(folder, monitor, tensors, job, **where):
    """Wherever a tensor is cut, one rank's row describes all before the cut, and the other's all after it."""
    first, second = (by_name(folder, monitor, rank, **where) for rank in range(RANKS))
    assert first.keys() | second.keys() == tensors.keys() and first and second
    for name, tensor in tensors.items():
        flat, rows = tensor.flatten(), (first.get(name), second.get(name))
        cuts = ((flat[:cut], flat[cut:]) for cut in range(len(flat) + 1))
        assert any(describes(rows[0], a, job) and describes(rows[1], b, job) for a, b in cuts), (where, name, rows)


def assert_ranks(folder, monitor, tensors, job, is_cut, step, scope):
    if is_cut:
        assert_shared_out(folder, monitor, tensors, job, step=step, scope=scope)
        return
    for rank in range(RANKS):
        assert_whole(folder, monitor, rank, tensors, job, step=step, scope=scope)


@contextlib.contextmanager
def warnings_of_probe():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("probe").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("probe").removeHandler(handler)


def own_gradients(found, step, rank, micro_batches):
    """Summed over these micro-batches."""
    parts = [found[step, (rank, micro)] for micro in micro_batches]
    return {name: sum(part[name].float() for part in parts) for name in parts[0]}
