"""Two real processes: DDP, FSDP2, and the `cc` monitor."""

import contextlib
import functools
import inspect
import json
import logging.handlers

import pytest
import torch
import torch.distributed as dist

from probe.cli import main
from tests.monitor.models import batch, gradients, loss_of, mlp, train
from tests.monitor.outputs import ALERT, ALL, anomalies, assert_rows, monitor, rows
from tests.ranks.models import ddp, mesh
from tests.support.ranks import launch


def fsdp(model):
    whole = mesh()
    torch.distributed.fsdp.fully_shard(model[0], mesh=whole)
    return torch.distributed.fsdp.fully_shard(model, mesh=whole)


def long_run(folder, spike_at, names=ALL, steps=200):
    model, rank = ddp(mlp(inplace=True)), dist.get_rank()
    optimizer = torch.optim.Adam(model.parameters())
    with monitor(folder, *names, alert=ALERT, step_count_per_record=100).start(model, optimizer):
        train(model, optimizer, steps, spike_at if rank == 1 else None, rank)


def with_and_without(folder, wrap):
    outcomes = []
    for is_monitored in (False, True):
        # In torch 2.6, a unit of FSDP2's gets no gradients if its output is changed in place.
        model = wrap(mlp(inplace=wrap is not fsdp or torch.__version__ >= "2.13"))
        optimizer = torch.optim.Adam(model.parameters())
        watching = monitor(folder, *ALL, alert=ALERT)
        with watching.start(model, optimizer) if is_monitored else contextlib.nullcontext():
            train(model, optimizer, 3, rank=dist.get_rank())
        local = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
        outcomes.append([p.detach().numpy().tobytes() for p in local])
    return outcomes


def sent(rank):
    return [batch(1, rank, (3,)), torch.zeros(2), batch(2, rank, (40,)) + 5]


def communicate():
    small, zeros, large = sent(dist.get_rank())
    dist.all_reduce(small)
    dist.all_reduce(zeros)
    dist.all_reduce(large, async_op=True).wait()  # the chosen line
    dist.all_gather([torch.full((3,), torch.nan) for _ in range(2)], sent(dist.get_rank())[0])


def with_options(folder):
    source, first = inspect.getsourcelines(communicate)
    line = first + next(index for index, text in enumerate(source) if "the chosen line" in text)
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("probe").addHandler(log)
    for name, options in {
        "both": {"cc_pre_hook": True},
        "line": {"cc_distribution": {"cc_codeline": [f"test_ranks.py[{line}]"]}},
        "rank": {"module_ranks": [1]},
        "log": {"cc_log_only": True},
    }.items():
        with monitor(folder / name, "cc", options=options).start() as watching:
            for _ in range(2):
                communicate()
                watching.step()
    return line, [record.getMessage() for record in log.buffer]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    scenarios = {
        "healthy": functools.partial(long_run, spike_at=None),
        "spike": functools.partial(long_run, spike_at=137),
        "spike in gradients": functools.partial(long_run, spike_at=17, names=("weight_grad", "cc"), steps=20),
        "ddp": functools.partial(with_and_without, wrap=ddp),
        "fsdp": functools.partial(with_and_without, wrap=fsdp),
        "options": with_options,
    }
    return launch(tmp_path_factory, 2, scenarios, forked=True)


def earliest(folder, out, *options):
    assert main(["anomalies", "-d", str(folder), "-o", str(out), *options]) == 0
    return list(json.loads((out / "anomaly_analyse.json").read_text()).values())


@pytest.mark.parametrize("options", [(), ("--rule", "AnomalyTurbulence:threshold=5")], ids=["live", "afterwards"])
def test_a_spike_on_one_rank_is_the_first_anomaly(runs, tmp_path, options):
    assert earliest(runs["healthy"].folder, tmp_path, *options) == []
    expected = {"spike": (137, ".input.0/rank1/actv"), "spike in gradients": (17, "module.2.bias/rank1/acc_grad")}
    for name, (step, tag) in expected.items():
        first = earliest(runs[name].folder, tmp_path, *options)[0]
        assert (first["step"], first["rank"], first["tag_name"]) == (step, 1, tag)
        assert anomalies(runs[name].folder, rank=0)[0]["step"] == step  # it reached the other rank too


def local_gradients():
    found = []
    for rank in range(2):
        loss_of(twin := mlp(), batch(0, rank)).backward()
        found.append(gradients(twin))
    return found, {name: (found[0][name] + found[1][name]) / 2 for name in found[0]}


@pytest.mark.parametrize("rank", [0, 1])
def test_ddp(runs, rank):
    folder, (local, mean) = runs["ddp"].folder, local_gradients()
    plain, monitored = runs["ddp"].results[rank]
    assert plain == monitored
    for scope, expected in {"unreduced": local[rank], "reduced": mean}.items():
        found = rows(folder, "weight_grad", rank, step=0, scope=scope)
        assert_rows(found, {f"module.{name}": value for name, value in expected.items()})
    bucket = torch.cat([value.flatten() for value in mean.values()])
    assert_rows(rows(folder, "cc", rank, step=0, vpp_stage="", scope="comm"), {f"all_reduce/rank{rank}/post_0": bucket})


@pytest.mark.parametrize("rank", [0, 1])
def test_fsdp(runs, rank):
    folder, (local, mean) = runs["fsdp"].folder, local_gradients()
    plain, monitored = runs["fsdp"].results[rank]
    assert plain == monitored and anomalies(folder, rank) == []
    assert_rows(rows(folder, "weight_grad", rank, step=0, scope="unreduced"), local[rank])
    shards = {name: value.chunk(2)[rank] for name, value in mean.items()}
    assert_rows(rows(folder, "weight_grad", rank, step=0, scope="reduced"), shards)
    assert len(rows(folder, "weight_grad", rank, step=2)) == len(rows(folder, "optimizer", rank, step=2)) == 8
    assert any(row["module_name"].startswith("all_gather") for row in rows(folder, "cc", rank))


def test_a_steps_calls_are_aggregated_as_one_tensor(runs):
    folder, sums = runs["options"].folder, [a + b for a, b in zip(sent(0), sent(1), strict=True)]
    expected = {
        "all_reduce/rank1/pre_0": torch.cat(sent(1)),
        "all_reduce/rank1/post_0": torch.cat(sums),
        "all_gather/rank1/pre_1": sent(1)[0],
        "all_gather/rank1/post_0": torch.cat([sent(0)[0], sent(1)[0]]),
        "all_gather/rank1/post_1": sent(1)[0],
    }
    assert_rows(rows(folder / "both", "cc", 1, step=1), expected)
    assert_rows(rows(folder / "line", "cc", 0, step=1), {"all_reduce/rank0/post_0": sums[2]})
    assert_rows(rows(folder / "rank", "cc", 1, step=0), {k: v for k, v in expected.items() if "post" in k})
    assert not rows(folder / "rank", "cc", 0)


def test_log_only_logs_each_stack_once(runs):
    line, messages = runs["options"].results[1]
    assert not rows(runs["options"].folder / "log", "cc", 1)
    assert len(messages) == 4 and sum(f"test_ranks.py[{line}]" in message for message in messages) == 1
