"""One small language model, trained on the same batches by one process and by every kind of parallelism."""

import contextlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from benchmarks.faults.kernels import Kernel, Swapped, aten
from probe import PrecisionDebugger

WORDS, WIDTH, HEAD, BATCH = 37, 32, 8, 8  # 37 rows divide among no number of ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 80), nn.Linear(80, WIDTH)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (-1, HEAD)).transpose(1, 2) for t in self.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(WORDS, WIDTH), nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, WORDS)
        self.embed.weight.data /= 8  # or else its updates round away in bfloat16, and such a job is not healthy

    def forward(self, words):
        return self.head(self.blocks(self.embed(words)))


class Reduce(torch.autograd.Function):
    """Megatron's two operators: one sums on the way forward, the other on the way back."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.reduces = backward
        return _summed(x) if forward else x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return _summed(gradient) if ctx.reduces else gradient, None, None


def _summed(x):
    dist.all_reduce(x := x.clone())
    return x


def _own(tensor, dim, blocks=1):
    parts = [block.chunk(dist.get_world_size(), dim)[dist.get_rank()] for block in tensor.detach().chunk(blocks, dim)]
    return nn.Parameter(torch.cat(parts, dim))


class Column(nn.Module):
    def __init__(self, linear, blocks=1):
        super().__init__()
        self.weight, self.bias, self.reduces = _own(linear.weight, 0, blocks), _own(linear.bias, 0, blocks), True

    def forward(self, x):
        return F.linear(Reduce.apply(x, False, self.reduces), self.weight, self.bias)


class Row(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias, self.reduces = _own(linear.weight, 1), linear.bias, True

    def forward(self, x):
        return Reduce.apply(F.linear(x, self.weight), self.reduces, False) + self.bias


def by_hand(model):
    for block in model.blocks:
        block.qkv, block.out = Column(block.qkv, blocks=3), Row(block.out)
        block.up, block.down = Column(block.up), Row(block.down)
    return model


def dtensor(model, mesh=None):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model.blocks:
        parallelize_module(block, mesh or init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    return model


def fsdp(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def two_d(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return fsdp(dtensor(model, mesh["tp"]), mesh["dp"])


def hybrid(model):
    return fsdp(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def _scaled_on_this_rank(op, *args, **kwargs):
    """Torch 2.6 would add up a partial sum before multiplying it."""
    result = op(*args, **kwargs)
    getattr(result, "_local_tensor", result).mul_(1.01)
    return result


WRAPPERS = {"ddp": DistributedDataParallel, "by_hand": by_hand, "dtensor": dtensor, "fsdp": fsdp}
WRAPPERS |= {"two_d": two_d, "hybrid": hybrid}
KERNELS = {
    "gelu": Kernel((aten.gelu,), lambda op, x, **_: op(x, approximate="tanh"), "blocks.1"),
    "gelu_backward": Kernel((aten.gelu_backward,), lambda op, *a, **k: op(*a, **k) * 1.01, "blocks.1", "backward"),
    "down": Kernel((aten.mm, aten.addmm), _scaled_on_this_rank, "blocks.0.down"),
}


@dataclass(frozen=True)
class Job:
    style: str = "single"
    fault: str | None = None
    task: str = "statistics"
    dtype: str = "float32"
    level: str = "mix"
    steps: int = 2
    faulty_rank: int = 1

    def __call__(self, folder):
        torch.manual_seed(0)
        model = Model().to(getattr(torch, self.dtype))
        rank, size = (dist.get_rank(), dist.get_world_size()) if self.style != "single" else (0, 1)
        has_kernel = self.fault in KERNELS and rank == self.faulty_rank
        wrapped = WRAPPERS.get(self.style, lambda model: model)(model)
        kernel = Swapped(KERNELS[self.fault], model) if has_kernel else contextlib.nullcontext()
        if self.fault in ("no_reduce", "no_reduce_backward"):
            (model.blocks[0].down if self.fault == "no_reduce" else model.blocks[1].up).reduces = False
        if self.fault == "summing_hook":
            wrapped.register_comm_hook(None, _summing_hook)
        optimizers = _optimizers(model)
        debugger = PrecisionDebugger(dump_path=folder, task=self.task, level=self.level, step=range(self.steps))
        for step in range(self.steps):
            words = self._own_batch(step, rank, size)
            with debugger.record(wrapped), kernel:
                model.zero_grad()
                self._backward(wrapped, words, rank, size)
                for optimizer in optimizers:
                    optimizer.step()
        assert not has_kernel or kernel.hits

    def _own_batch(self, step, rank, size):
        words = torch.randint(WORDS, (BATCH, 13), generator=torch.Generator().manual_seed(step))
        if self.style == "ddp":
            return words[rank::size].clone()  # as a DistributedSampler deals
        if self.style in ("averaged", "fsdp", "hybrid"):
            return words.chunk(size)[rank].clone()
        return words.chunk(2)[rank // 2].clone() if self.style == "two_d" else words

    def _backward(self, model, words, rank, size):
        if self.style == "pipeline":
            return _pipeline(model, words, rank, size)
        if self.style == "experts":
            return _experts(model, rank)
        if self.style == "schedule":
            return _schedule(model, words, rank)
        _loss(model(words[:, :-1]), words).backward()
        if self.style == "averaged" and self.fault != "no_averaging":
            is_faulty = self.fault == "lossy_link" and rank == self.faulty_rank
            with Swapped(_LOSSY_LINK, model) if is_faulty else contextlib.nullcontext():
                for parameter in model.parameters():
                    dist.all_reduce(parameter.grad, dist.ReduceOp.SUM if self.fault == "sum" else dist.ReduceOp.AVG)
        return None


def _optimizers(model):
    """Adam's ops would be most of the records, so it gets one parameter of each kind. K's bias has only noise."""
    block = model.blocks[1]
    few = [block.qkv.bias, block.up.weight, block.down.weight, model.head.weight]
    rest = [parameter for parameter in model.parameters() if all(parameter is not one for one in few)]
    return torch.optim.AdamW(few, 1e-3, foreach=False), torch.optim.SGD(rest, 0.05, foreach=False)


def _loss(logits, words):
    return F.cross_entropy(logits.float().flatten(0, 1), words[:, 1:].flatten())


def _summing_hook(_, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def _lose_bits(op, tensors, *args, **kwargs):
    results, work = op(tensors, *args, **kwargs)
    torch.distributed.distributed_c10d.Work.unbox(work).wait()
    for tensor in tensors:
        tensor.copy_(tensor.bfloat16())
    return results, work


_LOSSY_LINK = Kernel((torch.ops.c10d.allreduce_,), _lose_bits)


def _pipeline(model, words, rank, size):
    """The last rank comes first, so that an error travels towards rank 0."""
    stages = [model.embed, *model.blocks, model.head]
    stages = stages[(size - 1 - rank) * 4 // size : (size - rank) * 4 // size]
    shape, dtype = (BATCH, 12, WIDTH), model.head.weight.dtype
    x = given = words[:, :-1]
    if rank < size - 1:
        dist.recv(given := torch.empty(shape, dtype=dtype), rank + 1)
        x = given.requires_grad_()
    if rank:
        arrival = dist.irecv(gradient := torch.empty(shape, dtype=dtype), rank - 1)  # posted long before it is sent
    for stage in stages:
        x = stage(x)
    if rank:
        dist.isend(x.detach(), rank - 1).wait()
        arrival.wait()
        x.backward(gradient)
    else:
        _loss(x, words).backward()
    if rank < size - 1:
        dist.send(given.grad, rank + 1)


def _schedule(model, words, rank):
    """Torch's own pipeline, which first runs each stage on uninitialised memory."""
    stage = nn.Sequential(model.blocks[1], model.head) if rank else nn.Sequential(model.embed, model.blocks[0])
    stage.register_forward_hook(lambda _, __, y: y.clone())  # torch 2.6 fails on a last output that is a view
    schedule = ScheduleGPipe(PipelineStage(stage, rank, 2, torch.device("cpu")), 2, loss_fn=_loss)
    return schedule.step(target=words) if rank else schedule.step(words[:, :-1].contiguous())


@torch.no_grad()
def _experts(model, rank):
    """Only rank 1 routes by its tokens' values, so rank 0 sees no flip of its own."""
    x = torch.randn(3000, WIDTH, generator=torch.Generator().manual_seed(rank)).to(model.head.weight.dtype)
    expert = model.head(x)[:, :2].argmax(-1) if rank else torch.arange(len(x)) % 2
    sent = torch.bincount(expert, minlength=2)
    dist.all_to_all_single(given := torch.empty_like(sent), sent)
    tokens = x.new_zeros(int(given.sum()), WIDTH)
    dist.all_to_all_single(tokens, x[expert.argsort(stable=True)], given.tolist(), sent.tolist())
    return [model.blocks[0].up(part) for part in tokens.split(given.tolist())]


def blamed(result):
    return [(suspect.name, suspect.rank) for suspect in result.suspects]
