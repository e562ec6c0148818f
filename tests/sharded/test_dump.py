"""`msprobe dump` under the real launchers, DeepSpeed and Megatron: a step is one iteration under each."""

import json
import subprocess
import sys

import pytest

from probe import compare_dumps, open_dump
from tests.launch.test_steps import dump, iterations_by_step, monitored_iterations
from tests.support.ranks import environment, free_port, torchrun_command

pytestmark = pytest.mark.slow

TRAINER = """
import sys, torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed
if "--deepspeed" in sys.argv:
    from tests.sharded import on_cpu
    on_cpu.deepspeed()
(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (32, 8))]
Trainer(model, arguments, train_dataset=data).train()
torch.distributed.destroy_process_group()
"""
OPTIONS = (
    "--output_dir out --use_cpu --max_steps 3 --per_device_train_batch_size 2 --gradient_accumulation_steps 2 "
    "--learning_rate 1e-3 --weight_decay 0.1 --optim adamw_torch --save_strategy no --report_to none"
)
AUTO = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


def zero(stage):
    """The default bucket has 500 million elements."""
    return {"stage": stage, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}


def launchers():
    accelerate = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {free_port()}"
    deepspeed = f"-m deepspeed.launcher.runner --hostfile none --num_gpus 2 --master_port {free_port()}"
    return {
        "torchrun": [*torchrun_command(2), "train.py"],
        "accelerate": [sys.executable, *accelerate.split(), "--main_process_ip", "127.0.0.1", "train.py"],
        "deepspeed": [
            sys.executable,
            *deepspeed.split(),
            "--master_addr=127.0.0.1",
            "train.py",
            "--deepspeed",
            "zero.json",
        ],
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    pytest.importorskip("deepspeed", reason="DeepSpeed is not installed; `make test-sharded` installs it")
    folder = tmp_path_factory.mktemp("trainer")
    (folder / "train.py").write_text(TRAINER)
    (folder / "zero.json").write_text(json.dumps({"zero_optimization": zero(2)} | dict.fromkeys(AUTO, "auto")))
    variables = environment() | {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "home")}
    for name, launcher in launchers().items():
        words = [sys.executable, "-m", "probe", "dump", "-o", name, "--", *launcher, *OPTIONS.split()]
        ending = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True, timeout=900)
        assert ending.returncode == 0, ending.stdout[-2000:] + ending.stderr[-4000:]
    return folder


@pytest.mark.parametrize("name", ["torchrun", "accelerate", "deepspeed"])
def test_a_trainer_script_has_the_same_steps_under_each_launcher(trained, name):
    """Step 3 holds what Trainer does after its last update."""
    recorded = open_dump(trained / name)
    assert (recorded.steps, recorded.ranks, recorded.others, recorded.complete) == ([0, 1, 2, 3], [0, 1], {}, True)
    calls = [r.step for r in recorded.records(rank=1) if r.op == "LlamaForCausalLM" and r.phase == "forward"]
    assert calls == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("target", "golden"), [("accelerate", "torchrun"), ("deepspeed", "torchrun"), ("torchrun", "deepspeed")]
)
def test_its_runs_agree(trained, target, golden):
    result = compare_dumps(trained / target, trained / golden)
    assert result.verdict in ("identical", "agrees"), str(result)


# ---- one rank ----

ONE_RANK = """
        from tests.sharded import on_cpu
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
"""


@pytest.mark.parametrize(("stage", "overflows"), [(0, False), (1, False), (2, False), (3, False), (0, True), (2, True)])
def test_deepspeed_gives_each_iteration_one_step(tmp_path, stage, overflows):
    pytest.importorskip("deepspeed", reason="DeepSpeed is not installed; `make test-sharded` installs it")
    program = f"""
        config = {{"train_batch_size": 2, "gradient_accumulation_steps": 2, "zero_optimization": {zero(stage)}}}
        config["fp16"] = {{"enabled": {overflows}, "initial_scale_power": 2}}
        groups = [{{"params": list(module.parameters())}} for module in model]
        engine, optimizer, _, _ = on_cpu.deepspeed().initialize(
            model=model, optimizer=torch.optim.AdamW(groups), config=config
        )
        monitor(optimizer)
        for i in range(3):
            for _ in range(2):
                loss = engine(data(i).to(first.weight.dtype)).float().sum()
                engine.backward(loss * (1e9 if {overflows} and i == 1 else 1))
                engine.step()
        assert (engine.global_steps, engine.skipped_steps) == (3, {overflows})
    """
    dump(tmp_path, ONE_RANK + program)
    assert iterations_by_step(tmp_path) == monitored_iterations(tmp_path) == {0: {0}, 1: {1}, 2: {2}}
    assert open_dump(tmp_path / "dump").steps[-1] <= 3


def train_wide(folder, stage=None, *, lr=1e-3, clip=1.0, scale=1.0, optimizer="AdamW"):
    """By plain torch if there is no stage. `scale` is a fault in the model."""
    program = f"""
        model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
        model[1].register_forward_hook(lambda _, given, result: result * {scale})
        net, optimizer, batches = model, torch.optim.{optimizer}(model.parameters(), lr={lr}), torch.randn(3, 8, 32)
        if {stage} is not None:
            config = {{"train_batch_size": 8, "gradient_clipping": {clip}, "zero_optimization": {zero(stage)}}}
            config["zero_allow_untested_optimizer"] = True
            net, *_ = on_cpu.deepspeed().initialize(model=model, optimizer=optimizer, config=config)
        for batch in batches:
            loss = net(batch).square().sum()
            if net is model:
                loss.backward(); nn.utils.clip_grad_norm_(model.parameters(), {clip})
                optimizer.step(); optimizer.zero_grad()
            else:
                net.backward(loss); net.step()
    """
    pytest.importorskip("deepspeed", reason="DeepSpeed is not installed; `make test-sharded` installs it")
    folder.mkdir()
    dump(folder, ONE_RANK + program)
    return folder / "dump"


@pytest.mark.parametrize(
    ("both", "fault", "op"),
    [
        ({}, {"lr": 1.2e-3}, "Optimizer.AdamW.step"),
        ({"optimizer": "SGD", "lr": 0.1}, {"clip": 2.0}, "Optimizer.SGD.step"),
        ({}, {"scale": 1.01}, "Tensor.mul"),
    ],
)
def test_a_fault_under_zero_is_found_against_plain_torch(tmp_path, both, fault, op):
    golden, twin = train_wide(tmp_path / "golden", **both), train_wide(tmp_path / "twin", 2, **both)
    assert compare_dumps(twin, golden).verdict == compare_dumps(golden, twin).verdict == "agrees"
    target = train_wide(tmp_path / "target", 2, **both | fault)
    for result in (compare_dumps(target, golden), compare_dumps(golden, target)):
        assert [(suspect.op, suspect.step) for suspect in result.suspects[:1]] == [(op, 0)], str(result)


@pytest.mark.parametrize("overflows", [False, True])
def test_megatrons_chained_optimizer_gives_each_iteration_one_step(tmp_path, overflows):
    pytest.importorskip("megatron.core", reason="megatron-core is not installed; `make test-sharded` installs it")
    program = f"""
        on_cpu.megatron()
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.transformer import TransformerConfig
        dtype = torch.float16 if {overflows} else torch.float32
        precision = {{"fp16": {overflows}, "params_dtype": dtype}}
        model.to(dtype).config = TransformerConfig(num_layers=1, num_attention_heads=1, **precision)
        second.weight.allreduce = False  # an expert's, which gets an optimizer of its own
        wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        config = OptimizerConfig(lr=0.01, clip_grad=0, initial_loss_scale=4, **precision)
        optimizer = get_megatron_optimizer(config, [wrapped], use_gloo_process_groups=False)
        assert len(optimizer.chained_optimizers) == 2
        monitor(optimizer)
        for i in range(3):
            wrapped.zero_grad_buffer(); optimizer.zero_grad()
            is_skipped = {overflows} and i == 1
            optimizer.scale_loss(wrapped(data(i).to(dtype)).float().sum() * (1e9 if is_skipped else 1)).backward()
            wrapped.finish_grad_sync()
            assert optimizer.step()[0] != is_skipped
    """
    dump(tmp_path, ONE_RANK + program)
    assert iterations_by_step(tmp_path) == monitored_iterations(tmp_path) == {0: {0}, 1: {1}, 2: {2}}
    assert open_dump(tmp_path / "dump").steps == [0, 1, 2]
