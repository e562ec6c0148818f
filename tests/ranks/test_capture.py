"""What a dump holds of collectives, from real processes on gloo."""

import collections
import functools
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS
from torch.utils.checkpoint import checkpoint

from probe import PrecisionDebugger, open_dump
from probe.analysis.ranks.exchanges import exchanges
from probe.capture import collectives
from probe.records import tensors_of
from tests.ranks import models
from tests.support.ranks import launch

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

    stop = collectives.listen(listener)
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


SCENARIOS = {
    "sync": functools.partial(every_collective, is_async=False),
    "async": functools.partial(every_collective, is_async=True),
    **{f.__name__: f for f in (messages, other_ways_to_wait, subgroups_and_unrecorded_steps, listening_without_a_dump)},
    **{name: functools.partial(with_and_without, name) for name in BUILDERS},
    "pipeline": pipeline,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch(tmp_path_factory, SIZE, SCENARIOS)


def by_name(folder, rank, step=0):
    return {record.name.removesuffix(".forward"): record for record in open_dump(folder).records(step=step, rank=rank)}


def joined(side):
    return [value for _, info in tensors_of(side) for value in info.load().flatten().tolist()]


def paired(folder):
    calls = collections.defaultdict(list)
    for trace in open_dump(folder)._traces():
        for exchange in exchanges(trace):
            calls[exchange.key].append(exchange)
    return list(calls.values())


@pytest.mark.parametrize("how", ["sync", "async"])
@pytest.mark.parametrize("rank", range(SIZE))
def test_inputs_are_as_before_and_outputs_as_after(runs, how, rank):
    records = by_name(runs[how].folder, rank)
    expected = {
        "all_reduce.0": TOTAL,
        "all_reduce.1": own(SIZE - 1),
        "broadcast.0": own(1),
        "all_gather.0": ALL,
        "all_gather_into_tensor.0": ALL,
        "gather.0": ALL if rank == 1 else torch.zeros(0),
        "scatter.0": own(rank),
        "reduce_scatter_tensor.0": TOTAL.chunk(SIZE)[rank],
        "all_to_all_single.0": ALL.view(SIZE, SIZE, 2)[:, rank].flatten(),
        "barrier.0": torch.zeros(0),
    } | ({"reduce.0": TOTAL} if rank == 2 else {})
    for name, values in expected.items():
        assert joined(records[f"Distributed.{name}"].outputs) == values.tolist(), name
    maximum = records["Distributed.all_reduce.1"]
    assert joined(maximum.inputs) == own(rank).tolist() and list(maximum.outputs) == ["mutated.0"]
    assert maximum._detail | {"channel": ""} == {"group": [0, 1, 2], "sequence": 1, "reduce": "max", "channel": ""}
    assert records["Distributed.broadcast.0"]._detail["root"] == 1
    assert maximum.source.startswith("test_capture.py:")


def test_messages_pair_their_sender_with_their_receiver(runs):
    folder = runs["messages"].folder
    records = by_name(folder, 1)
    received = [joined(records[f"Distributed.{name}"].outputs) for name in ("irecv.0", "irecv.1", "recv.0", "recv.1")]
    assert received == [values.tolist() for values in (own(0), -own(0), own(7), own(7))]
    assert records["Distributed.isend.0"]._detail["peer"] == 2
    assert records["Distributed.all_gather_object.0"].inputs == {}
    pairs = [call for call in paired(folder) if call[0].pattern != "objects"]
    assert len(pairs) == 2 * SIZE + 2
    assert all(
        {(part.pattern, part.rank) for part in call} == {*zip(("send", "recv"), call[0].group, strict=True)}
        for call in pairs
    )


def test_a_result_is_taken_however_the_program_waits_and_never_before(runs):
    run = runs["other_ways_to_wait"]
    records = by_name(run.folder, 1)
    assert [joined(records[f"Distributed.all_reduce.{n}"].outputs) for n in range(3)] == [TOTAL.tolist()] * 3
    gathered = records["Distributed.all_gather_into_tensor.0"]
    assert (joined(gathered.inputs), gathered.outputs["0"].load().tolist()) == (own(1).tolist(), ALL.tolist())
    [doubling] = [record for record in records.values() if record.op == "Tensor.mul"]
    assert doubling.inputs["0"].load().tolist() == TOTAL.view(2, 3).tolist()
    assert records["Distributed.all_reduce.3"].outputs["mutated.0"].missing
    assert any("all_reduce.3.forward has no result" in note for note in open_dump(run.folder).notes)
    assert run.results[1] == ((2 * TOTAL).view(2, 3).tolist(), True)


def test_numbers_pair_calls_whatever_each_rank_records(runs):
    calls = paired(runs["subgroups_and_unrecorded_steps"].folder)
    both = [call for call in calls if len(call) == 2]
    assert len(calls) == 9 and {part.step for call in both for part in call} == {2}
    assert [(call[0].op, list(call[0].group), call[0].root, call[0].sequence) for call in both] == [
        ("broadcast", [1, 2], 2, 2),
        ("broadcast", [1, 2], 2, 2),
        ("all_reduce", [0, 1, 2], None, 4),
    ]


def test_a_listener_hears_of_ddps_own_all_reduce(runs):
    heard = runs["listening_without_a_dump"].results
    assert [[(op, problem) for op, problem, _, _ in calls] for calls in heard] == [[("all_reduce", None)]] * SIZE
    torch.testing.assert_close(heard[0][0][3][0], sum(calls[0][2][0] for calls in heard))


@pytest.mark.parametrize("name", BUILDERS)
def test_training_is_bit_identical_and_every_collective_is_whole(runs, name):
    run = runs[name]
    assert all(plain == recorded == partly for plain, recorded, partly in run.results)
    assert open_dump(run.folder / "one").ranks == [1]
    dump, calls = open_dump(run.folder / "all"), paired(run.folder / "all")
    assert [note for note in dump.notes if "Compiled." not in note] == []
    assert calls and all(len(call) == SIZE and len({part.op for part in call}) == 1 for call in calls)
    missing = [(r.name, slot) for r in dump.records() for slot, info in tensors_of(r.outputs) if info.missing]
    assert missing == []


@pytest.mark.parametrize("name", [name for name in BUILDERS if name.startswith("ddp")])
@pytest.mark.parametrize("step", [0, 1])
def test_ddp_shows_each_gradient_before_and_after(runs, name, step):
    ranks = [by_name(runs[name].folder / "all", rank, step) for rank in range(SIZE)]
    slot, averagings = "grad.module.up.weight", [records["Distributed.reduce_gradients.0"] for records in ranks]
    local = [records["Module.module.up.Linear.parameters_grad.0"].outputs["weight"].load() for records in ranks]
    for records, averaging, gradient in zip(ranks, averagings, local, strict=True):
        assert averaging.module == "" and torch.equal(averaging.inputs[slot].load(), gradient)
        averaged = averaging.outputs[slot].load()
        assert torch.equal(averaged, records["Optimizer.SGD.step.0"].inputs[slot].load())
        torch.testing.assert_close(averaged, sum(local) / SIZE, atol=1e-3 if "hook" in name else 1e-6, rtol=0)


def test_fsdp_has_its_collectives_its_shards_and_each_modules_gradients(runs):
    records = by_name(runs["fsdp"].folder / "all", 1)
    assert {"Distributed.all_gather_into_tensor.0", "Distributed.reduce_scatter_tensor.1"} <= set(records)
    [gradients] = [record for record in records.values() if record.kind == "parameter_grad" and record.module == "up"]
    assert gradients.outputs["weight"].shape == (24, 8)
    shard = records["Optimizer.SGD.step.0"].inputs["param.up.weight"]
    assert shard.shape == (8, 8)
    assert shard._layout.sharding == {
        "global_shape": [24, 8],
        "placements": ["Shard(dim=0)"],
        "mesh_shape": [3],
        "coordinate": [1],
        "mesh": [0, 1, 2],
    }


def test_tensor_parallelism_shows_the_sum_inside_its_module(runs):
    ranks = [by_name(runs["tensor parallel"].folder / "all", rank) for rank in range(SIZE)]
    sums = [records["Distributed.all_reduce.0"] for records in ranks]
    assert sums[0].module == "down"
    torch.testing.assert_close(sums[0].outputs["0"].load(), sum(record.inputs["0"].load() for record in sums))
    assert joined(ranks[0]["Module.down.Linear.forward.0"].outputs) == joined(sums[0].outputs)


def test_a_pipeline_given_as_a_list_of_stages(runs):
    run = runs["pipeline"]
    assert all(plain == recorded for plain, recorded in run.results)
    assert {"Module.0.up.Linear.forward.2", "Module.1.up.Linear.backward.2"} <= set(by_name(run.folder, 1))
    messages = [call for call in paired(run.folder) if call[0].op in ("isend", "irecv")]
    assert len(messages) >= 2 * 3 * (2 * SIZE - 1) and {len(call) for call in messages} == {2}
