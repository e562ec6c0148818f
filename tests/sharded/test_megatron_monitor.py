"""The monitor under the real megatron-core, on two ranks, against plain torch in one process."""

import contextlib
import functools
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist

from tests.monitor.outputs import ALERT, anomalies, monitor, rows, steps
from tests.sharded import on_cpu, oracle
from tests.sharded.oracle import RANKS, STEPS, Job, assert_whole, batch, expected, loss_of
from tests.support.ranks import launch

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Case:
    job: Job = field(default_factory=Job)
    distributed: bool = True
    overlaps: bool = False
    has_experts: bool = False  # which get an optimizer of their own
    given: str = "megatron"  # what the monitor gets as its optimizer


CASES = {
    "distributed": Case(),
    "clipped micro-batches in bfloat16": Case(Job(torch.bfloat16, 3, 0.5)),
    "float16": Case(Job(torch.float16, skips_first=True)),
    "overlapping": Case(Job(micro_batches=2), overlaps=True),
    "experts": Case(Job(micro_batches=2), has_experts=True),
    "given the torch optimizer": Case(given="torch"),
    "not distributed": Case(Job(micro_batches=2), distributed=False),
    "not distributed, float16": Case(Job(torch.float16, skips_first=True), distributed=False),
}


def build(case):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    job, network = case.job, oracle.network().to(case.job.dtype)
    precision = {"bf16": job.dtype is torch.bfloat16, "fp16": job.dtype is torch.float16, "params_dtype": job.dtype}
    sharding = {"use_distributed_optimizer": case.distributed, "overlap_param_gather": case.overlaps}
    network.config = TransformerConfig(num_layers=1, num_attention_heads=1, **precision)
    if case.has_experts:
        network[2].weight.allreduce = False
    buckets = {"overlap_grad_reduce": case.overlaps, "bucket_size": 300, "grad_reduce_in_fp32": True}
    model = DistributedDataParallel(network.config, DistributedDataParallelConfig(**sharding, **buckets), network)
    adam = {"lr": oracle.ADAM["lr"], "adam_eps": oracle.ADAM["eps"], "weight_decay": oracle.DECAY}
    scaling = {"initial_loss_scale": 1024, "hysteresis": 1}
    config = OptimizerConfig(clip_grad=job.clip, **adam, **scaling, **precision, **sharding)
    optimizer = get_megatron_optimizer(config, [model], use_gloo_process_groups=False)
    for group in optimizer.param_groups:  # as its scheduler would
        group["weight_decay"] = oracle.DECAY * group["wd_mult"]
    assert len(optimizer.chained_optimizers) == 1 + case.has_experts
    return model, optimizer


def train(case, folder):
    (model, optimizer), job, losses = build(case), case.job, []
    given = {"megatron": optimizer, "torch": optimizer.chained_optimizers[0].optimizer, "none": None}[case.given]
    names = ("module", "weight_grad", "param", *(["optimizer"] if given else []))
    watching = monitor(folder, *names, alert=ALERT).start([model], given) if folder else contextlib.nullcontext()
    with watching:
        for step in range(STEPS):
            model.zero_grad_buffer()
            optimizer.zero_grad()
            for micro in range(job.micro_batches):
                with model.no_sync() if micro < job.micro_batches - 1 else contextlib.nullcontext():
                    loss = loss_of(model, batch(step, micro, dist.get_rank(), job.dtype)) / job.micro_batches
                    optimizer.scale_loss(loss * 1e6 if job.skips_first and not step else loss).backward()
                losses.append(loss.item())
            model.finish_grad_sync()
            optimizer.step()
            if folder and given is None:
                watching.step()
    return losses, [p.tolist() for p in model.parameters()]


def scenario(case, folder):
    on_cpu.megatron()
    with oracle.warnings_of_probe() as said:
        return train(case, None), train(case, folder), said


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    pytest.importorskip("megatron.core", reason="megatron-core is not installed; `make test-sharded` installs it")
    cases = CASES | {"no optimizer": Case(given="none")}
    scenarios = {name: functools.partial(scenario, case) for name, case in cases.items()}
    return launch(tmp_path_factory, RANKS, scenarios, forked=True)


@pytest.mark.parametrize("name", CASES)
def test_each_row_is_right_and_training_is_the_same(runs, name):
    case, folder = CASES[name], runs[name].folder
    job, found = case.job, expected(case.job)
    for step in range(job.skips_first, STEPS):
        # Megatron's optimizer gets the gradients before they are clipped.
        oracle.assert_ranks(folder, "weight_grad", found[step, "unclipped"], job, case.distributed, step, "reduced")
        for scope in ("exp_avg", "exp_avg_sq"):
            oracle.assert_ranks(folder, "optimizer", found[step, scope], job, case.distributed, step, scope)
        for scope in ("param_origin", "param_updated"):
            oracle.assert_ranks(folder, "param", found[step, scope], job, case.overlaps, step, scope)
        for rank in range(RANKS):
            own = oracle.own_gradients(found, step, rank, range(job.micro_batches))
            assert_whole(folder, "weight_grad", rank, own, job, step=step, scope="unreduced")
    assert [float(row["max"]) for row in rows(folder, "param", scope="skipped")] == [1024] * job.skips_first
    for rank, (plain, monitored, said) in enumerate(runs[name].results):
        assert plain == monitored and said == [] and anomalies(folder, rank) == []
        assert steps(folder, "module", rank) == list(range(STEPS))


def test_without_the_optimizer_no_gradient_is_called_reduced(runs):
    assert {row["scope"] for row in rows(runs["no optimizer"].folder, "weight_grad")} == {"unreduced"}
    (warning,) = runs["no optimizer"].results[0][2]
    assert "Pass it to start()" in warning
