"""The `Trainer` of Lightning, under both of its names."""

import contextlib
import pickle

import lightning.pytorch
import pytest
import pytorch_lightning
import torch

from probe import open_dump
from probe.integrations.lightning import ProbeCallback
from tests.integrations.contract import BATCH, BATCHES, MAX_NORM, Contract, Job, layers, loaders, loss_of, passes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")  # Lightning's advice


class Steps:
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def training_step(self, x):
        return loss_of(self.layers, x)

    def validation_step(self, x):
        return loss_of(self.layers, x)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Toy(Steps, lightning.pytorch.LightningModule):
    pass


class OnlyScaling(lightning.pytorch.plugins.MixedPrecision):
    def forward_context(self):
        return contextlib.nullcontext()


def fit(job, model=None, package=lightning.pytorch, **settings):
    scaler = job.scale and torch.amp.GradScaler("cpu", job.scale)
    checkpoints = package.callbacks.ModelCheckpoint(job.folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
    defaults = {
        "max_epochs": 2,
        "accelerator": "cpu",
        "accumulate_grad_batches": job.accumulate,
        "gradient_clip_val": MAX_NORM,
        "val_check_interval": 1,  # so also in the middle of an accumulation
        "plugins": [OnlyScaling("16-mixed", "cpu", scaler)] if scaler else [],
        "callbacks": [checkpoints] + ([] if job.options is None else [ProbeCallback(**job.options)]),
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = package.Trainer(**defaults | ({"strategy": "ddp", "devices": 2} if job.distributed else {}) | settings)
    trainer.fit(model or Toy(), *loaders(), ckpt_path=job.folder / "epoch=0.ckpt" if job.resume else None)
    return trainer


class TestTrainer(Contract):
    make = ProbeCallback

    def train(self, job):
        return fit(job).lightning_module


def test_pytorch_lightning_takes_the_same_callback_even_after_a_trip_to_another_process(tmp_path):
    callback = pickle.loads(pickle.dumps(ProbeCallback({"dump_path": tmp_path / "dump"}, brake_step=2)))
    model = type("Toy", (Steps, pytorch_lightning.LightningModule), {})()
    fit(Job(tmp_path), model, pytorch_lightning, callbacks=callback, enable_checkpointing=False)
    assert passes(tmp_path / "dump") == [(0, BATCH), (1, BATCH)]


def test_the_brake_does_not_wait_for_min_epochs_and_leaves_the_limits_as_they_were(tmp_path):
    trainer = fit(Job(tmp_path, {"brake_step": 2}), min_epochs=2)
    assert (trainer.global_step, trainer.max_steps) == (2, -1)


def test_manual_optimization_counts_each_optimizer_s_step(tmp_path):
    class TwoPlayers(Toy):
        automatic_optimization = False

        def training_step(self, x):
            self.manual_backward(loss_of(self.layers, x))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.layers[n].parameters(), 0.1) for n in (0, 3)]

    fit(Job(tmp_path, {"config": {"dump_path": tmp_path / "dump"}}), TwoPlayers(), gradient_clip_val=None)
    assert passes(tmp_path / "dump") == [(2 * batch, BATCH) for batch in range(2 * BATCHES)]


def test_an_exception_ends_the_recording_and_keeps_the_step(tmp_path):
    class Failing(Toy):
        def training_step(self, x):
            return loss_of(self.layers, x)[5]

    with pytest.raises(IndexError):
        fit(Job(tmp_path, {"config": {"dump_path": tmp_path / "dump"}}), Failing())
    assert not torch._C._len_torch_function_stack()
    assert passes(tmp_path / "dump") == [(0, BATCH)] and not open_dump(tmp_path / "dump").complete
