"""The runners of MMCV 1.x. `make test-mmcv` runs these."""

import functools
import logging
from unittest import mock

import pytest
import torch
from torch import nn

from probe import ProbeError
from tests.integrations.contract import BATCH, BATCHES, MAX_NORM, Contract, Job, layers, loaders, loss_of, passes

runners = pytest.importorskip("mmcv.runner", reason="MMCV 1.x needs its own environment: run `make test-mmcv`")

import probe.integrations.mmcv  # noqa: E402 - registers


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, x):
        return {"loss": loss_of(self.layers, x), "num_samples": len(x)}

    def train_step(self, x, optimizer=None):
        return self(x)

    val_step = train_step


class Parallel(nn.parallel.DistributedDataParallel):
    """MMCV's own wrapper needs an accelerator."""

    train_step = val_step = Toy.train_step


class Evaluation(runners.Hook):
    """Runs inside `after_train_iter`, as `EvalHook` does."""

    def after_train_iter(self, runner):
        with torch.no_grad():
            runner.model(next(iter(loaders()[1])))


def run(job, *, by_epoch=True, model=None, kind=None, priority="NORMAL"):
    model = model or Toy()
    if job.distributed:
        model = Parallel(model)
        pytest.importorskip("mmcv.parallel").MODULE_WRAPPERS.register_module(module=Parallel, force=True)
    kind = kind or (runners.EpochBasedRunner if by_epoch else runners.IterBasedRunner)
    length = {"max_epochs": 2} if by_epoch else {"max_iters": 2 * BATCHES}
    optimizer, logger = torch.optim.AdamW(model.parameters()), logging.getLogger("runner")
    runner = kind(model, optimizer=optimizer, work_dir=str(job.folder), logger=logger, meta={}, **length)
    updater = {"type": f"{'GradientCumulative' * (job.accumulate > 1)}{'Fp16' * bool(job.scale)}OptimizerHook"}
    updater |= {"cumulative_iters": job.accumulate} if job.accumulate > 1 else {}
    updater |= {"loss_scale": job.scale} if job.scale else {}
    on_the_cpu = functools.partial(torch.amp.GradScaler, "cpu")
    with mock.patch("mmcv.runner.hooks.optimizer.GradScaler", on_the_cpu):
        runner.register_optimizer_hook(updater | {"grad_clip": {"max_norm": MAX_NORM}})
    runner.register_checkpoint_hook({"interval": 1} if by_epoch else {"interval": BATCHES, "by_epoch": False})
    runner.register_hook(Evaluation())
    if job.options is not None:
        runner.register_custom_hooks([{"type": "ProbeHook", "priority": priority, **job.options}])
    if job.resume:
        runner.resume(str(job.folder / ("epoch_1.pth" if by_epoch else f"iter_{BATCHES}.pth")), map_location="cpu")
    with (
        mock.patch(f"{runners.EpochBasedRunner.__module__}.time"),
        mock.patch(f"{runners.IterBasedRunner.__module__}.time"),
    ):
        runner.run(list(loaders()), [("train", 1 if by_epoch else 3), ("val", 1)])  # without its pauses
    return runner


class TestByEpoch(Contract):
    counts_micro_batches, by_epoch = True, True

    def make(self, **options):
        return runners.HOOKS.build({"type": "ProbeHook", **options})

    def train(self, job):
        return run(job, by_epoch=self.by_epoch).model


class TestByIteration(TestByEpoch):
    by_epoch = False
    resumes_at = BATCHES - 1  # this runner saves the number of the iteration just done, and so repeats it


@pytest.mark.parametrize("priority", ["HIGHEST", "LOWEST"])
def test_a_step_holds_the_backward_pass_and_no_evaluation_at_any_priority(tmp_path, priority):
    run(Job(tmp_path, {"config": {"dump_path": tmp_path / "dump", "step": [0]}}), priority=priority)
    assert passes(tmp_path / "dump") == [(0, BATCH)]
    assert "Optimizer.AdamW.step" in {record.op for record in probe.open_dump(tmp_path / "dump").records()}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_parameters_that_get_no_gradient_are_named_once(tmp_path, caplog, accumulate):
    run(Job(tmp_path, {}, accumulate))
    assert "no gradient" not in caplog.text
    model = Toy()
    model.spare, model.frozen = nn.Linear(2, 3, bias=False), nn.Linear(2, 3).requires_grad_(False)
    run(Job(tmp_path, {}, accumulate), model=model)
    assert [message for message in caplog.messages if "no gradient" in message] == [
        "precision-probe: spare.weight, of shape [3, 2], got no gradient in step 0."
    ]


def test_an_ipu_runner_is_refused_before_it_trains(tmp_path):
    from mmcv.device.ipu import runner as ipu

    model = Toy()
    with (
        mock.patch.object(ipu.IPUBaseRunner, "__init__", runners.BaseRunner.__init__),  # the real one needs an IPU
        mock.patch.object(ipu.IPUBaseRunner, "register_optimizer_hook"),
        mock.patch.object(ipu.IPUBaseRunner, "run", runners.EpochBasedRunner.run),
        pytest.raises(ProbeError, match="IPUEpochBasedRunner compiles the whole graph"),
    ):
        run(Job(tmp_path, {}), model=model, kind=ipu.IPUEpochBasedRunner)
    assert all(parameter.grad is None for parameter in model.parameters())
