"""The `Trainer` of Transformers."""

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from probe.integrations.transformers import ProbeCallback
from tests.integrations.contract import BATCH, BATCHES, MAX_NORM, VALIDATION_BATCH, Contract, layers, loss_of, samples


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, x, return_loss=True):
        return {"loss": loss_of(self.layers, x)}


class TestTrainer(Contract):
    make = ProbeCallback

    def train(self, job):
        arguments = TrainingArguments(
            job.folder,
            num_train_epochs=2,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=VALIDATION_BATCH,
            gradient_accumulation_steps=job.accumulate,
            max_grad_norm=MAX_NORM,
            eval_strategy="steps",
            eval_steps=1,
            save_strategy="epoch",
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = Trainer(
            Toy(),
            arguments,
            train_dataset=[{"x": x} for x in samples(BATCH * BATCHES)],
            eval_dataset=[{"x": x} for x in samples(VALIDATION_BATCH)],
            callbacks=[] if job.options is None else [ProbeCallback(**job.options)],
        )
        if job.scale:  # Accelerate makes a scaler only on an accelerator
            trainer.accelerator.scaler = scaler = torch.amp.GradScaler("cpu", job.scale)
            trainer.accelerator.unscale_gradients = lambda: scaler.unscale_(trainer.optimizer.optimizer)
        trainer.train(str(job.folder / f"checkpoint-{BATCHES // job.accumulate}") if job.resume else None)
        return trainer.model
