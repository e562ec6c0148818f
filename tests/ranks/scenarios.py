"""Programs for three ranks, each with a planted fault and a healthy twin. All run in one launch."""

import contextlib
import datetime
import functools
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from probe import PrecisionDebugger
from probe.torch_internals import override_kernels, schemas_named
from tests.ranks import models
from tests.ranks.programs import PROGRAMS, SIZE
from tests.support import older_torch

TASKS = ("statistics", "tensor")
SCENARIOS = dict(PROGRAMS)  # starting the ranks takes longer than all that they do


def with_twin(function):
    for state in ("healthy", "faulty"):
        SCENARIOS[f"{function.__name__} {state}"] = functools.partial(function, faulty=state == "faulty")
    return function


def healthy(function):
    SCENARIOS[function.__name__] = function
    return function


def on(rank):
    return dist.get_rank() == rank


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(10 * seed + dist.get_rank()))


# ---- kernels and collectives ----


class BadKernel(TorchDispatchMode):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # until it has been taken apart into shards
        result = function(*args, **(kwargs or {}))
        return result * 1.001 if function is self.op else result


@with_twin
def bad_kernel(folder, faulty):
    model = models.ddp(models.Mlp())
    with BadKernel(torch.ops.aten.gelu.default) if faulty and on(2) else contextlib.nullcontext():
        models.train(model, folder, task="tensor", steps=1)


@with_twin
def bad_kernel_on_a_shard(folder, faulty):
    model = models.tensor_parallel(models.Mlp())
    with BadKernel(torch.ops.aten.addmm.default) if faulty and on(1) else contextlib.nullcontext():
        models.train(model, folder, task="tensor", steps=1, same_data=True)


@contextlib.contextmanager
def damaging(tensor, damage):
    """As a faulty network would: the result is wrong by the time that the wait returns."""
    wait = dist.Work.wait

    def wait_and_damage(work, *args):
        done = wait(work, *args)
        with torch._C.DisableTorchFunction():
            damage(tensor)
        return done

    dist.Work.wait = wait_and_damage
    try:
        yield
    finally:
        dist.Work.wait = wait


def _zeros(count=1):
    return torch.zeros(count * 600)


def _gather_single(*arguments):
    """Gloo lacks it, so a kernel beneath the probe's does it with gloo's `gather`."""

    def kernel(whole, part, boxed_group, root, *_, **__):
        group, options = dist.ProcessGroup.unbox(boxed_group), dist.GatherOptions()
        options.rootRank, pieces = root, [list(whole.chunk(SIZE))] if group.rank() == root else []
        return whole, group._get_backend(part.device).gather(pieces, [part], options).boxed()

    undo = override_kernels(*schemas_named("c10d::gather_into_tensor_"), ["CPU"], kernel)
    try:
        dist.gather_single(*arguments)
    finally:
        undo()


# Each gives the tensor that is written to, and then the call.
COLLECTIVES = {
    "all_reduce": lambda x: (x, lambda: dist.all_reduce(x)),
    "all_reduce of bfloat16": lambda x: (y := x.bfloat16(), lambda: dist.all_reduce(y)),
    "all_reduce of integers": lambda x: (y := (100 * x).long(), lambda: dist.all_reduce(y)),
    "all_reduce max": lambda x: (x, lambda: dist.all_reduce(x, dist.ReduceOp.MAX)),
    "reduce": lambda x: (x, lambda: dist.reduce(x, 1)),
    "broadcast": lambda x: (x, lambda: dist.broadcast(x, 2)),
    "all_gather": lambda x: ((ys := [_zeros() for _ in range(SIZE)])[2], lambda: dist.all_gather(ys, x)),
    "all_gather_into_tensor": lambda x: (y := _zeros(SIZE), lambda: dist.all_gather_into_tensor(y, x)),
    "gather": lambda x: ((ys := [_zeros() for _ in range(SIZE)])[2], lambda: dist.gather(x, ys if on(1) else None, 1)),
    "scatter": lambda x: (y := torch.zeros(200), lambda: dist.scatter(y, [*x.chunk(SIZE)] if on(0) else None, 0)),
    "reduce_scatter": lambda x: (y := torch.zeros(200), lambda: dist.reduce_scatter(y, [*x.chunk(SIZE)])),
    "reduce_scatter_tensor": lambda x: (y := torch.zeros(200), lambda: dist.reduce_scatter_tensor(y, x)),
    "all_to_all_single": lambda x: (
        y := torch.zeros(SIZE * (splits := [100, 200, 300])[dist.get_rank()]),
        lambda: dist.all_to_all_single(y, x, [len(y) // SIZE] * SIZE, splits),
    ),
    "recv": lambda x: (x, lambda: dist.send(x, 1) if on(0) else dist.recv(x, 0) if on(1) else None),
}
if not older_torch.HAS_LIST_REDUCE_SCATTER:
    del COLLECTIVES["reduce_scatter"]
if hasattr(dist, "gather_single"):  # in the newest releases
    COLLECTIVES["gather_into_tensor"] = lambda x: (y := _zeros(SIZE), lambda: _gather_single(x, y, 1))


@with_twin
def damaged_result(folder, faulty):
    """A step for each collective."""
    for task in TASKS:
        debugger = PrecisionDebugger(dump_path=folder / task, task=task)
        for make in COLLECTIVES.values():
            result, call = make(noise(600) + 1)
            is_hit = faulty and on(1)
            with damaging(result, lambda y: y.add_(y // 2)) if is_hit else contextlib.nullcontext(), debugger.record():
                call()
                noise(2).exp()


@with_twin
def equally_wrong_sum(folder, faulty):
    for task in TASKS:
        x = noise(600)
        with (
            damaging(x, lambda y: y.copy_(y.bfloat16())) if faulty else contextlib.nullcontext(),
            PrecisionDebugger(dump_path=folder / task, task=task).record(),
        ):
            dist.all_reduce(x)


@with_twin
def skipped_among_equals(folder, faulty):
    """All have one shape, so the wrong ones are paired in silence, until the last has no partner."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=60))
    first, second, third = noise(3, 4)
    with PrecisionDebugger(dump_path=folder).record():
        dist.all_reduce(first, group=group)
        if not (faulty and on(1)):
            dist.all_reduce(second, group=group)
        last = dist.all_reduce(third, group=group, async_op=True)
        if not faulty or on(1):
            last.wait()
    if faulty and on(1):
        dist.barrier()
        dist.all_reduce(third, group=group)  # so that the others can leave
    elif faulty:
        dist.barrier()
        last.wait()


@with_twin
def skipped_in_one_step(folder, faulty):
    debugger = PrecisionDebugger(dump_path=folder)
    for step in range(4):
        with debugger.record():
            x = noise(4).exp()
            if not (faulty and on(0) and step == 1):
                dist.all_reduce(x)
    if faulty and on(0):
        dist.all_reduce(x)  # so that the others can leave


@with_twin
def skipped_in_a_loop(folder, faulty):
    tensors = noise(3, 4).exp()
    with PrecisionDebugger(dump_path=folder).record():
        for index, tensor in enumerate(tensors):
            if not (faulty and on(1) and index == 0):
                dist.all_reduce(tensor)
    if faulty and on(1):
        dist.all_reduce(torch.zeros(4))  # so that the others can leave


@with_twin
def undivided_sum(folder, faulty):
    def backward(model, x):
        loss = models.plain_backward(model, x)
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            if not faulty:
                parameter.grad /= SIZE
        return loss

    models.train(models.Mlp(), folder, backward=backward, steps=1)


@with_twin
def unreduced_input_gradient(folder, faulty):
    class Copy(torch.autograd.Function):
        """As Megatron writes it: both directions return the very tensor that they were given."""

        @staticmethod
        def forward(_, x):
            return x

        @staticmethod
        def backward(_, gradient):
            if not faulty:
                dist.all_reduce(gradient)
            return gradient

    class Shard(models.Mlp):
        def forward(self, x):
            x = self.norm(x)
            return x + _Sum.apply(self.down(F.gelu(self.up(Copy.apply(x)))))

    torch.manual_seed(dist.get_rank())
    models.train(Shard(), folder, same_data=True, steps=1)


@healthy
def sum_of_a_nan(folder):
    x = noise(6)
    x[2] = math.nan if on(1) else 0
    with PrecisionDebugger(dump_path=folder, task="tensor").record():
        dist.all_reduce(x)


# ---- replicas ----


@with_twin
def one_odd_gradient(folder, faulty):
    def backward(model, x):
        loss = models.plain_backward(model, x)
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        model.norm.weight.grad *= 2 if faulty and on(1) else 1
        return loss

    models.train(models.Mlp(), folder, backward=backward, steps=1)


@with_twin
def changed_weight(folder, faulty):
    model = models.ddp(models.Mlp())
    with torch.no_grad():
        model.module.down.weight[0, 0] += 1e-6 * (faulty and on(1))
    models.train(model, folder)


@with_twin
def clipped_on_one_rank(folder, faulty):
    def backward(model, x):
        loss = models.plain_backward(model, x)
        if on(2) or not faulty:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        return loss

    models.train(models.ddp(models.Mlp()), folder, backward=backward)


@with_twin
def accumulation(folder, faulty):
    def backward(model, x):
        with model.no_sync():
            models.plain_backward(model, x)
        with model.no_sync() if faulty else contextlib.nullcontext():
            return models.plain_backward(model, -x)

    models.train(models.ddp(models.Mlp()), folder, backward=backward)


@with_twin
def forgotten_gradient(folder, faulty):
    def backward(model, x):
        loss = models.plain_backward(model, x)
        for name, parameter in model.named_parameters():
            if not (faulty and name == "norm.weight"):
                dist.all_reduce(parameter.grad)
                parameter.grad /= SIZE
        return loss

    models.train(models.Mlp(), folder, backward=backward)


@with_twin
def past_the_wrapper(folder, faulty):
    def backward(model, x):
        loss = models.plain_backward(model.module if faulty else model, x)
        dist.all_reduce(loss.detach())
        return loss

    for task in TASKS:
        models.train(models.ddp(models.Mlp()), folder / task, backward=backward, task=task)


@with_twin
def replicated_dtensor(folder, faulty):
    model = models.tensor_parallel(models.Mlp())
    with torch.no_grad():
        model.down.bias.to_local().add_(1e-3 * (faulty and on(2)))
    models.train(model, folder, same_data=True)


@healthy
def fully_sharded(folder):
    torch.use_deterministic_algorithms(True)  # which fills fresh buffers with NaN
    for task in TASKS:
        models.train(models.fsdp(models.Mlp()), folder / task, task=task)
    torch.use_deterministic_algorithms(False)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient


@healthy
def hand_written_shards(folder):
    """The biases start as zeros on every rank, and a plain sum gives the last shards equal gradients."""

    class Shard(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.head = nn.Linear(8, 4), nn.Linear(4, 8, bias=False), nn.Linear(8, 2)
            nn.init.zeros_(self.up.bias)

        def forward(self, x):
            return self.head(_Sum.apply(self.down(F.gelu(self.up(x)))))

    def backward(model, x):
        (loss := model(x).sum()).backward()
        return loss

    torch.manual_seed(dist.get_rank())
    models.train(Shard(), folder, same_data=True, backward=backward)


def _through_stages(model, x):
    rank, gradient = dist.get_rank(), torch.ones(6, 8)
    if rank:
        dist.recv(x := torch.empty(6, 8), rank - 1)
    y = model(x.requires_grad_())
    if rank < SIZE - 1:
        dist.send(y.detach(), rank + 1)
        dist.recv(gradient, rank + 1)
    y.backward(gradient * y.detach())
    if rank:
        dist.send(x.grad, rank - 1)
    return y


@healthy
def stages_that_start_alike(folder):
    models.train(models.Mlp(), folder, backward=_through_stages)


# ---- NaN and Inf ----


class Masked(models.Mlp):
    """Rank 0 sends the others a mask. With an offset, a root is taken of negative numbers."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, x):
        mask = torch.full((6, 6), -math.inf).triu(1) if on(0) else torch.empty(6, 6)
        dist.broadcast(mask, 0)
        mixed = (x @ x.T + mask).softmax(-1) @ x
        return super().forward(torch.sqrt(mixed.abs() - self.offset))


def _compressing(model):
    model = models.ddp(model)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


WRAPPERS = {"ddp": models.ddp, "ddp with a hook": _compressing, "fsdp": models.fsdp}


@with_twin
def nan_past_a_mask(folder, faulty):
    for name, wrap in WRAPPERS.items():
        models.train(wrap(Masked(0.5 * (faulty and on(2)))), folder / name)


@healthy
def other_tasks(folder):
    models.train(models.ddp(Masked(0.5 * on(2))), folder / "live", task="overflow_check", steps=1)
    models.train(models.ddp(models.Mlp()), folder / "structure", task="structure", steps=1)


@with_twin
def nan_in_a_shard(folder, faulty):
    model = models.tensor_parallel(models.Mlp())
    model.up.register_forward_hook(lambda _, __, y: torch.log(y.abs() - float(faulty and on(1))))
    models.train(model, folder, same_data=True)


@with_twin
def nan_in_a_stage(folder, faulty):
    class Stage(models.Mlp):
        def forward(self, x):
            return torch.acos(super().forward(x).tanh() * (3 if faulty and on(1) else 0.5))

    def backward(model, x):
        rank = dist.get_rank()
        if rank:
            dist.recv(x := torch.empty(6, 8), rank - 1)
        y = model(x)
        if rank < SIZE - 1:
            dist.send(y.detach(), rank + 1)
        dist.broadcast(loss := y.detach().mean(), SIZE - 1)
        return loss + 1

    models.train(Stage(), folder, backward=backward, steps=1)


@with_twin
def overflowing_sum(folder, faulty):
    with PrecisionDebugger(dump_path=folder).record():
        dist.all_reduce(x := torch.full((4,), 30000.0 if faulty else 10000.0, dtype=torch.float16))
        x.mean()
