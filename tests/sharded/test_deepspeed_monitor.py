"""The monitor under the real DeepSpeed, on two ranks, against plain torch in one process."""

import contextlib
import functools
import os
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist

from tests.monitor.outputs import ALERT, OPS, anomalies, monitor, rows, steps
from tests.sharded import on_cpu, oracle
from tests.sharded.oracle import RANKS, STEPS, Job, assert_whole, batch, expected, loss_of
from tests.support.ranks import launch

pytestmark = pytest.mark.slow
MONITORS = ("module", "weight_grad", "optimizer", "param")
SCALE = 1024


@dataclass(frozen=True)
class Case:
    stage: int
    job: Job = field(default_factory=Job)
    zero: dict = field(default_factory=dict)
    more: dict = field(default_factory=dict)
    given: str = "wrapper"  # what the monitor gets as its optimizer
    fused: bool = False

    @property
    def sums_locally(self):
        return self.stage < 2 and not self.more


HALF, BRAIN = torch.float16, torch.bfloat16
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
CASES = {
    **{f"stage {stage}": Case(stage) for stage in (1, 2, 3)},
    **{f"stage {stage}, clipped micro-batches": Case(stage, Job(micro_batches=3, clip=0.5)) for stage in (1, 2, 3)},
    **{f"stage {stage}, float16": Case(stage, Job(HALF, clip=0.5, skips_first=True)) for stage in (1, 2, 3)},
    **{f"stage {stage}, offloaded": Case(stage, Job(micro_batches=2, clip=0.5), OFFLOAD) for stage in (2, 3)},
    **{f"stage {stage}, given the torch optimizer": Case(stage, given="torch") for stage in (2, 3)},
    "stage 0": Case(0, Job(BRAIN, clip=0.5)),
    "stage 0, fused": Case(0, Job(BRAIN, clip=0.5), fused=True),
    "stage 1, sums in float32": Case(1, Job(BRAIN, 2, 0.5), more={"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage 2, small buckets": Case(2, Job(BRAIN), {"reduce_bucket_size": 50, "overlap_comm": True}, given="engine"),
    "stage 2, round robin": Case(2, Job(clip=0.5), {"round_robin_gradients": True} | OFFLOAD),
    "stage 3, sub-groups": Case(3, Job(clip=0.5), {"sub_group_size": 10, "stage3_param_persistence_threshold": 0}),
}


def config_of(case):
    job = case.job
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": job.micro_batches,
        "gradient_clipping": job.clip,
        "zero_optimization": {"stage": case.stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        | case.zero,
        "zero_force_ds_cpu_optimizer": False,
        "fp16": {"enabled": job.dtype is HALF, "initial_scale_power": 10, "hysteresis": 1},
        "bf16": {"enabled": job.dtype is BRAIN},
    } | case.more


def train(case, folder, model=None, spoil=lambda *_: None):
    """Returns the losses and the copies that this rank trained. Without a folder, there is no monitor."""
    deepspeed, job, model = on_cpu.deepspeed(), case.job, model or oracle.network()
    adam = torch.optim.AdamW(oracle.groups(model.parameters()), **oracle.ADAM)
    with pytest.MonkeyPatch.context() as patch:
        if case.fused:  # its own fused Adam would have to be compiled
            patch.setattr("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW)
        engine, wrapper, *_ = deepspeed.initialize(model=model, optimizer=adam, config=config_of(case))
    adam.state.clear()  # the fused wrapper has made an update with gradients of zero
    arguments = {"wrapper": (engine, wrapper), "torch": (model, adam), "engine": (engine, engine)}[case.given]
    losses = []
    with monitor(folder, *MONITORS, alert=ALERT).start(*arguments) if folder else contextlib.nullcontext():
        for step in range(STEPS):
            for micro in range(job.micro_batches):
                spoil(step, micro)
                loss = loss_of(engine, batch(step, micro, dist.get_rank(), job.dtype))
                engine.backward(loss * 1e6 if job.skips_first and not step else loss)
                engine.step()
                losses.append(loss.item())
    assert "step" not in vars(wrapper)
    return losses, [state["exp_avg"].tolist() for state in adam.state.values() if state]


def scenario(case, folder):
    with oracle.warnings_of_probe() as said:
        return train(case, None), train(case, folder), said


def nan_in_one_micro_batch(folder):
    def spoil(step, micro):
        is_bad.update(now=(step, micro, dist.get_rank()) == (1, 0, 1))

    model, is_bad = oracle.network(), {}
    model[2].bias.register_hook(lambda gradient: gradient * torch.nan if is_bad["now"] else gradient)
    train(Case(2, Job(micro_batches=2, clip=0.5)), folder, model, spoil)


def with_a_spare_layer(folder):
    model = oracle.network()
    model[1].spare = torch.nn.Parameter(torch.ones(3))
    train(Case(2), folder, model)


def with_trainer(stage, folder):
    on_cpu.deepspeed()
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    from probe.integrations.transformers import ProbeCallback

    class Fixed(Trainer):
        """Its batches are the oracle's."""

        calls = 0

        def compute_loss(self, model, *_, **__):
            self.calls += 1
            return loss_of(model, batch(*divmod(self.calls - 1, 2), dist.get_rank()))

    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ["LOCAL_WORLD_SIZE"] = str(RANKS)
    arguments = TrainingArguments(
        str(folder / "trainer"),
        deepspeed=config_of(Case(stage, TRAINER_JOB)),
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        learning_rate=oracle.ADAM["lr"],
        adam_epsilon=oracle.ADAM["eps"],
        weight_decay=oracle.DECAY,
        optim="adamw_torch",
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    monitors = {name: {"enabled": True, "ops": OPS} for name in MONITORS}
    callback = ProbeCallback(monitor={"output_dir": folder, "monitors": monitors})
    trainer = Fixed(oracle.network(), arguments, train_dataset=[{"x": 0}] * 64, callbacks=[callback])
    with oracle.warnings_of_probe() as said:
        trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    return said


TRAINER_JOB = Job(micro_batches=2, clip=0.5)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    pytest.importorskip("deepspeed", reason="DeepSpeed is not installed; `make test-sharded` installs it")
    scenarios = {name: functools.partial(scenario, case) for name, case in CASES.items()}
    scenarios |= {"nan": nan_in_one_micro_batch, "spare": with_a_spare_layer}
    scenarios |= {f"trainer {stage}": functools.partial(with_trainer, stage) for stage in (2, 3)}
    return launch(tmp_path_factory, RANKS, scenarios, forked=True)


def assert_all_rows(folder, case):
    job, found = case.job, expected(case.job)

    def assert_on_ranks(is_cut, monitor, step, scope):
        oracle.assert_ranks(folder, monitor, found[step, scope], job, is_cut, step, scope)

    for step in range(job.skips_first, STEPS):
        for scope in ("unclipped", "reduced") if job.clip else ("reduced",):
            assert_on_ranks(case.stage > 0, "weight_grad", step, scope)
        for scope in ("exp_avg", "exp_avg_sq"):
            assert_on_ranks(case.stage > 0, "optimizer", step, scope)
        for scope in ("param_origin", "param_updated"):
            assert_on_ranks(case.stage == 3, "param", step, scope)
        every = range(job.micro_batches)
        for rank in range(RANKS):
            for micros in [every] if case.sums_locally else [[micro] for micro in every]:
                own = oracle.own_gradients(found, step, rank, micros)
                assert_whole(
                    folder, "weight_grad", rank, own, job, step=step, scope="unreduced", micro_step=micros[-1] + 1
                )
    assert all(steps(folder, name, rank) == list(range(STEPS)) for name in ("module", "param") for rank in range(RANKS))


@pytest.mark.parametrize("name", CASES)
def test_each_row_is_right_and_training_is_the_same(runs, name):
    assert_all_rows(runs[name].folder, CASES[name])
    for rank, (plain, monitored, said) in enumerate(runs[name].results):
        assert plain == monitored and said == [] and anomalies(runs[name].folder, rank) == []


@pytest.mark.parametrize("stage", [2, 3])
def test_under_trainer(runs, stage):
    assert_all_rows(runs[f"trainer {stage}"].folder, Case(stage, TRAINER_JOB))
    assert runs[f"trainer {stage}"].results == [[], []]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_overflow_is_a_skipped_step_with_its_scale(runs, stage):
    folder = runs[f"stage {stage}, float16"].folder
    (skipped,) = rows(folder, "param", scope="skipped")
    assert (skipped["step"], float(skipped["max"])) == ("0", SCALE)
    assert not rows(folder, "param", step=0, scope="param_updated") and steps(folder, "optimizer") == [1]


def test_a_nan_in_an_early_micro_batch_is_found_on_its_rank(runs):
    first = anomalies(runs["nan"].folder, rank=1)[0]
    assert (first["step"], first["micro_step"], first["tag_name"]) == (1, 0, "module.2.bias/rank1/acc_grad")
    assert not [entry for entry in anomalies(runs["nan"].folder, rank=0) if entry["tag_name"].endswith("acc_grad")]


def test_a_parameter_that_gets_no_gradient_is_unused(runs):
    unused = [row for rank in range(RANKS) for row in rows(runs["spare"].folder, "weight_grad", rank, scope="unused")]
    assert [row["module_name"] for row in unused] == ["module.1.spare"] * STEPS
