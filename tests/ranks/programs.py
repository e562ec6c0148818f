"""Programs for three ranks that use collectives in every way."""

import functools
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS
from torch.utils.checkpoint import checkpoint

from probe import PrecisionDebugger
from tests.ranks import models
from tests.support.observing import listen_to_collectives
from tests.support.older_torch import allow_pipelines_on_gloo

SIZE = 3


def own(rank, size=6):
    return torch.arange(float(size)) + 10 * rank


TOTAL, ALL = sum(map(own, range(SIZE))), torch.cat([own(rank) for rank in range(SIZE)])


def every_collective(folder, *, is_async):
    rank, zeros = dist.get_rank(), lambda count, size=6: [torch.zeros(size) for _ in range(count)]
    calls = [
        functools.partial(dist.all_reduce, own(rank)),
        functools.partial(dist.all_reduce, own(rank), dist.ReduceOp.MAX),
        functools.partial(dist.broadcast, own(rank), 1),
        functools.partial(dist.reduce, own(rank), 2),
        functools.partial(dist.all_gather, zeros(SIZE), own(rank)),
        functools.partial(dist.all_gather_into_tensor, torch.zeros(6 * SIZE), own(rank)),
        functools.partial(dist.gather, own(rank), zeros(SIZE) if rank == 1 else None, 1),
        functools.partial(dist.scatter, torch.zeros(6), [*ALL.chunk(SIZE)] if rank == 2 else None, 2),
        functools.partial(dist.reduce_scatter_tensor, torch.zeros(2), own(rank)),
        functools.partial(dist.all_to_all_single, torch.zeros(6), own(rank)),
        dist.barrier,
    ]
    with PrecisionDebugger(dump_path=folder, task="tensor").record():
        works = [call(async_op=is_async) for call in calls]
        for work, call in reversed([*zip(works, calls, strict=True)]) if is_async else ():
            work.wait()
            for tensor in getattr(call, "args", ())[:1]:
                if torch.is_tensor(tensor):
                    tensor.fill_(-1)  # too late to be taken for the result


def messages(folder):
    rank = dist.get_rank()
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    with PrecisionDebugger(dump_path=folder, task="tensor").record():
        for work in [dist.isend(own(rank), after), dist.irecv(torch.zeros(6), before)]:
            work.wait()
        batch = [dist.P2POp(dist.isend, -own(rank), after), dist.P2POp(dist.irecv, torch.zeros(6), before)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        for source in (None, 0):
            if rank == 0:
                dist.send(own(7), 1)
            elif rank == 1:
                dist.recv(torch.zeros(6), source)
        dist.all_gather_object([None] * SIZE, {"rank": rank})


def other_ways_to_wait(folder):
    rank = dist.get_rank()
    with PrecisionDebugger(dump_path=folder, task="tensor").record():
        polled = dist.all_reduce(x := own(rank), async_op=True)
        while not polled.is_completed():
            time.sleep(0.001)
        x.zero_()
        dist.all_reduce(own(rank), async_op=True).get_future().then(lambda done: done.value()[0].zero_()).wait()
        doubled = functional.all_reduce(own(rank), "sum", dist.group.WORLD).view(2, 3) * 2
        functional.wait_tensor(functional.all_gather_tensor(own(rank), 0, dist.group.WORLD))
        late = dist.all_reduce(own(rank), async_op=True)
    late.wait()
    return doubled.tolist(), "wait" in repr(dist.Work.wait) and "probe" not in repr(dist.Work.wait)


def subgroups_and_unrecorded_steps(folder):
    rank, pair, twin = dist.get_rank(), dist.new_group([1, 2]), dist.new_group([1, 2])
    debugger = PrecisionDebugger(dump_path=folder, rank=[1, 2], step=[2] if rank == 1 else [])
    for _ in range(3):
        with debugger.record():
            for group in (pair, twin) if rank else ():
                dist.broadcast(own(rank), 2, group)
            dist.all_reduce(own(rank))
        dist.barrier()


def listening_without_a_dump(folder):
    heard, model = [], models.ddp(models.Mlp())

    def listener(collective):
        before = [tensor.clone() for tensor in collective.sent]
        return lambda problem: heard.append((collective.op, problem, before, [t.clone() for t in collective.received]))

    stop = listen_to_collectives(listener)
    models.plain_backward(model, models.batch(0, dist.get_rank()))
    stop()
    dist.barrier()
    return heard


class Checkpointed(models.Mlp):
    def forward(self, x):
        hidden = checkpoint(self.up, x.clone().requires_grad_(), use_reentrant=True)
        return self.norm(checkpoint(self.down, hidden, use_reentrant=True))


class WithBuffersAndASpare(models.Mlp):
    def __init__(self):
        super().__init__()
        self.norm, self.spare = nn.BatchNorm1d(8), nn.Linear(8, 8)

    def forward(self, x):
        return super().forward(self.spare(x) if dist.get_rank() == 1 else x)


def compressing():
    model = models.ddp(models.Mlp())
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def compiled():
    model = models.Mlp()
    summed = torch.compile(lambda x: functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1, backend="aot_eager")
    model.register_forward_pre_hook(lambda _, inputs: summed(*inputs))
    return model


BUILDERS = {
    "ddp": lambda: models.ddp(models.Mlp()),
    "ddp with views": lambda: models.ddp(models.Mlp(), gradient_as_bucket_view=True, bucket_cap_mb=1e-4),
    "ddp with a static graph": lambda: models.ddp(models.Mlp(), static_graph=True),
    "ddp with a hook": compressing,
    "ddp with checkpoints": lambda: models.ddp(Checkpointed(), bucket_cap_mb=1e-4),
    "ddp with buffers": lambda: models.ddp(WithBuffersAndASpare(), find_unused_parameters=True),
    "fsdp": lambda: models.fsdp(models.Mlp()),
    "tensor parallel": lambda: models.tensor_parallel(models.Mlp()),
    "compiled": compiled,
}


def with_and_without(name, folder):
    results = []
    for where, config in ((None, {}), (folder / "all", {"task": "tensor"}), (folder / "one", {"rank": [1]})):
        torch.manual_seed(0)
        results.append(models.train(BUILDERS[name](), where, same_data=name == "tensor parallel", **config))
    return results


def pipeline(folder):
    allow_pipelines_on_gloo()
    rank, results = dist.get_rank(), []
    for debugger in (None, PrecisionDebugger(dump_path=folder)):
        torch.manual_seed(rank)
        parts, cpu = [models.Mlp(), models.Mlp()], torch.device("cpu")
        stages = [PipelineStage(part, rank + SIZE * index, 2 * SIZE, cpu) for index, part in enumerate(parts)]
        schedule = ScheduleLoopedBFS(stages, 3, loss_fn=nn.functional.mse_loss)
        if debugger:
            debugger.start(parts)
        schedule.step(*[models.batch(0, 0)] * (rank == 0), target=models.batch(1, 0))
        if debugger:
            debugger.step()
        results.append([p.grad.numpy().tobytes() for part in parts for p in part.parameters()])
    return results


PROGRAMS = {
    "sync": functools.partial(every_collective, is_async=False),
    "async": functools.partial(every_collective, is_async=True),
    **{f.__name__: f for f in (messages, other_ways_to_wait, subgroups_and_unrecorded_steps, listening_without_a_dump)},
    **{name: functools.partial(with_and_without, name) for name in BUILDERS},
    "pipeline": pipeline,
}
