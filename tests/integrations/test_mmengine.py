"""MMEngine's runner, built from a config alone."""

import contextlib
import functools
import itertools
import json
import math
from unittest import mock

import pytest
import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.optim import OptimWrapperDict, build_optim_wrapper
from mmengine.optim.optimizer import amp_optimizer_wrapper, builder
from mmengine.registry import DATASETS, FUNCTIONS, HOOKS, METRICS, MODELS, OPTIM_WRAPPER_CONSTRUCTORS, OPTIMIZERS
from mmengine.runner import Runner

import probe.integrations.mmengine  # noqa: F401 - registers
from probe import open_dump
from tests.integrations.contract import (
    BATCH,
    BATCHES,
    MAX_NORM,
    VALIDATION_BATCH,
    Contract,
    Job,
    layers,
    loss_of,
    monitor_config,
    monitored,
    passes,
    samples,
)

_names = itertools.count()
DATASETS.register_module("Samples", module=samples, force=True)
FUNCTIONS.register_module("stacked", module=lambda batch: [torch.stack(batch)], force=True)


@MODELS.register_module(force=True)
class Toy(BaseModel):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, x, mode):
        loss = loss_of(self.layers, x)
        return {"loss": loss} if mode == "loss" else [loss] * len(x)


@MODELS.register_module(force=True)
class TwoPlayers(Toy):
    def train_step(self, data, optim_wrapper):
        for wrapper in optim_wrapper.values():
            self.zero_grad()
            wrapper.update_params(self(*data, mode="loss")["loss"])
        return {}


@OPTIM_WRAPPER_CONSTRUCTORS.register_module(force=True)
def one_for_each_layer(optim_wrapper_cfg, paramwise_cfg):
    return lambda model: OptimWrapperDict(
        **{f"layer{n}": build_optim_wrapper(model.layers[n], optim_wrapper_cfg) for n in (0, 3)}
    )


@METRICS.register_module(force=True)
class Nothing(BaseMetric):
    default_prefix = "toy"

    def process(self, data_batch, data_samples):
        self.results.append(0)

    def compute_metrics(self, results):
        return {}


@OPTIMIZERS.register_module(force=True)
class FusedSGD(torch.optim.SGD):
    """Clips as torch_npu's fused optimizers do."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.clippings = []

    def clip_grad_norm_fused_(self, max_norm, norm_type=2):
        gradients = [p.grad for group in self.param_groups for p in group["params"]]
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm(norm_type)
        for gradient in gradients:
            gradient.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        self.clippings.append(float(norm))
        return norm


@contextlib.contextmanager
def amp_on_the_cpu():
    """AmpOptimWrapper asserts that there is an accelerator, and takes that one's scaler."""
    scaler = functools.partial(torch.amp.GradScaler, "cpu")
    with mock.patch.multiple(amp_optimizer_wrapper, is_cuda_available=lambda: True, GradScaler=scaler):
        yield


def loader(count, size):
    return {
        "dataset": {"type": "Samples", "count": count},
        "sampler": {"type": "DefaultSampler", "shuffle": False},
        "batch_size": size,
        "collate_fn": {"type": "stacked"},
    }


def run(job, *, by_epoch=True, model="Toy", **wrapper):
    amp = {"type": "AmpOptimWrapper", "loss_scale": job.scale} if job.scale else {"type": "OptimWrapper"}
    defaults = {
        "optimizer": {"type": "AdamW"},
        "accumulative_counts": job.accumulate,
        "clip_grad": {"max_norm": MAX_NORM},
    }
    loop = {"max_epochs": 2} if by_epoch else {"max_iters": 2 * BATCHES, "val_interval": 3}
    config = {
        "model": {"type": model},
        "work_dir": str(job.folder),
        "experiment_name": f"job{next(_names)}",
        "train_dataloader": loader(BATCH * BATCHES, BATCH),
        "val_dataloader": loader(VALIDATION_BATCH, VALIDATION_BATCH),
        "train_cfg": {"by_epoch": by_epoch, **loop},
        "val_cfg": {},
        "val_evaluator": {"type": "Nothing"},
        "optim_wrapper": amp | defaults | wrapper,
        "default_hooks": {"checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": BATCHES}},
        "custom_hooks": [] if job.options is None else [{"type": "ProbeHook", **job.options}],
        "log_processor": {"by_epoch": by_epoch},
        "log_level": "ERROR",
        "randomness": {"seed": 0},
        "launcher": "pytorch" if job.distributed else "none",
        "load_from": str(job.folder / f"iter_{BATCHES}.pth") if job.resume else None,
        "resume": job.resume,
    }
    if by_epoch:
        config["default_hooks"]["checkpoint"] = {"type": "CheckpointHook", "interval": 1}
        config["load_from"] = config["load_from"] and str(job.folder / "epoch_1.pth")
    with amp_on_the_cpu(), quickly(), ddp_on_the_cpu():
        runner = Runner.from_cfg(Config(json.loads(json.dumps(config, default=str)), format_python_code=False))
        runner.train()
    return runner


def quickly():
    """The runner would ask compilers for their versions."""
    return mock.patch.object(Runner, "_log_env")


def ddp_on_the_cpu():
    def wrap(device_ids, **options):
        return MMDistributedDataParallel(**options)

    return mock.patch("mmengine.runner.runner.MMDistributedDataParallel", wrap)


class TestByEpoch(Contract):
    counts_micro_batches, by_epoch = True, True

    def make(self, **options):
        return HOOKS.build({"type": "ProbeHook", **options})

    def train(self, job):
        return run(job, by_epoch=self.by_epoch).model


class TestByIteration(TestByEpoch):
    by_epoch = False
    # The loop has no bearing on these.
    test_a_bad_option_is_refused_at_set_up = test_training_stays_bit_identical = None
    test_runs_with_different_loss_scales_agree_until_a_kernel_is_wrong = None
    test_the_brake_ends_with_status_0_and_everything_written = None

    def test_the_last_iteration_before_the_brake_is_saved_as_any_other(self, tmp_path):
        with pytest.raises(SystemExit) as ending:
            self.train(Job(tmp_path, {"config": {"dump_path": tmp_path / "dump"}, "brake_step": BATCHES}))
        assert ending.value.code == 0
        assert open_dump(tmp_path / "dump").complete and open_dump(tmp_path / "dump").steps == list(range(BATCHES))
        assert [path.name for path in tmp_path.glob("*.pth")] == [f"iter_{BATCHES}.pth"]


WRAPPERS = {
    "paramwise": (
        {"optimizer": {"type": "RMSprop", "lr": 0.01}, "paramwise_cfg": {"bias_lr_mult": 2.0}},
        ["Optimizer.RMSprop.step"],
    ),
    "dict": ({"model": "TwoPlayers", "constructor": "one_for_each_layer"}, ["Optimizer.AdamW.step"] * 2),
}


@pytest.mark.parametrize(("options", "updates"), WRAPPERS.values(), ids=WRAPPERS)
def test_whatever_build_optim_wrapper_builds(tmp_path, options, updates):
    hook = {"config": {"dump_path": tmp_path / "dump", "step": [5]}, "monitor": monitor_config(tmp_path / "monitor")}
    run(Job(tmp_path, hook), **options)
    for scope in ("unclipped", "reduced"):  # each of the four parameters once, whichever optimizer has it
        assert [len(norms) for norms in monitored(tmp_path / "monitor", "weight_grad", scope).values()] == [4] * 8
    assert [r.op for r in open_dump(tmp_path / "dump").records() if r.op.startswith("Optimizer.")] == updates
    assert passes(tmp_path / "dump") == [(5, BATCH)] * len(updates)


def test_a_rule_arms_the_debugger_for_training_steps_alone(tmp_path):
    alert = {"rules": [{"rule_name": "AnomalyNan", "args": {"threshold": 0}}], "debugger": {"steps": 3}}
    run(Job(tmp_path, {"monitor": monitor_config(tmp_path) | {"alert": alert}}), by_epoch=False)
    assert passes(tmp_path / "dump") == [(step, BATCH) for step in (1, 2, 3)]  # it validates after step 2


FUSED = {"type": "FusedSGD", "lr": 0.1}


@pytest.mark.parametrize(("kind", "scale"), [("FusedClipOptimWrapper", None), ("FusedClipAmpOptimWrapper", 1024.0)])
def test_fused_clipping_is_used_where_the_optimizer_has_it_and_gives_the_usual_weights(tmp_path, kind, scale):
    job, watched = Job(tmp_path, {}, scale=scale), Job(tmp_path, {"monitor": monitor_config(tmp_path)}, scale=scale)
    fused, usual = run(watched, type=kind, optimizer=FUSED), run(job, optimizer=FUSED)
    lacking = run(job, type=kind, optimizer={"type": "SGD", "lr": 0.1})
    norms = fused.optim_wrapper.optimizer.clippings
    assert len(norms) == 2 * BATCHES and not usual.optim_wrapper.optimizer.clippings
    assert fused.message_hub.get_scalar("train/grad_norm").current() == pytest.approx(norms[-1])
    before, after = (monitored(tmp_path, "weight_grad", scope)[2] for scope in ("unclipped", "reduced"))
    assert (math.hypot(*before), math.hypot(*after)) == pytest.approx((norms[2], MAX_NORM), rel=1e-4)
    torch.testing.assert_close(fused.model.state_dict(), usual.model.state_dict())
    torch.testing.assert_close(lacking.model.state_dict(), usual.model.state_dict(), rtol=0, atol=0)


def test_clipping_by_value_is_never_fused(tmp_path):
    clip = {"type": "value", "clip_value": 0.01}
    runner = run(Job(tmp_path), type="FusedClipOptimWrapper", optimizer=FUSED, clip_grad=clip)
    assert not runner.optim_wrapper.optimizer.clippings


def test_fused_clipping_survives_the_wrapper_that_mmengine_picks_on_an_npu(tmp_path):
    with mock.patch.multiple(builder, is_npu_available=lambda: True, is_npu_support_full_precision=lambda: False):
        wrapper = run(Job(tmp_path, {}), type="FusedClipOptimWrapper", optimizer=FUSED).optim_wrapper
    assert type(wrapper).__name__ == "AmpOptimWrapper" and len(wrapper.optimizer.clippings) == 2 * BATCHES
