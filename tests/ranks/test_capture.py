"""What a dump holds of collectives, from real processes on gloo."""

import collections

import pytest
import torch

from probe import open_dump
from probe.analysis.collectives import collectives_of
from probe.records import tensors_of
from tests.ranks.programs import ALL, BUILDERS, SIZE, TOTAL, own
from tests.ranks.scenarios import SCENARIOS
from tests.support.ranks import launch


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch(tmp_path_factory, SIZE, SCENARIOS)


def by_name(folder, rank, step=0):
    return {record.name.removesuffix(".forward"): record for record in open_dump(folder).records(step=step, rank=rank)}


def joined(side):
    return [value for _, info in tensors_of(side) for value in info.load().flatten().tolist()]


def paired(folder):
    calls = collections.defaultdict(list)
    for trace in open_dump(folder).traces():
        for exchange in collectives_of(trace):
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
    assert maximum.source.startswith("tests/ranks/programs.py:")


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
    assert missing == [] and not [record.name for record in dump.records(0, 0) if record.op.startswith("Script.")]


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
