"""Runs `check` on healthy programs: large models, small ones in several precisions, and torch's own op samples."""

import collections
import contextlib
import functools
import itertools
import tempfile
import warnings

import torch
from torch import nn

from benchmarks import workloads
from benchmarks.faults import models
from probe import PrecisionDebugger
from probe.analysis.check import check_dump
from probe.errors import ProbeError

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "autocast": torch.float32}
RECURRENT = {"lstm": nn.LSTM, "gru": nn.GRU}
SAMPLES_OF_EACH_OP = 3


def checked(program, model=None):
    with tempfile.TemporaryDirectory() as folder:
        with PrecisionDebugger(dump_path=folder, task="tensor", level="L1").record(model):
            program()
        return check_dump(folder, black_list=["randn_like"])  # which draws the samples' gradients


def large_models():
    print("| model | dtype | op records checked | computing ops | failed | not checked |")
    for name, dtype in itertools.product(("llama", "resnet", "gpt2"), (torch.float32, torch.bfloat16)):
        torch.set_default_dtype(dtype)  # for its batch too
        model, step = workloads.WORKLOADS[name]()
        torch.set_default_dtype(torch.float32)
        result = checked(step, model)
        count, details = result.coverage.compared, result.details
        figures = f"{count} of {count + result.coverage.target_only} | {details['computing_ops']} | {details['failed']}"
        print(f"| {name} | {dtype} | {figures} | {details['not_checked']} |", flush=True)


def small_model(name, dtype):
    """The model, and a function that gives its loss."""
    torch.manual_seed(0)
    if name in RECURRENT:
        model, sequences = RECURRENT[name](16, 32, 2, dtype=dtype), torch.randn(12, 4, 16, dtype=dtype)
        return model, lambda: model(sequences)[0].square().mean()
    model, draw = models.build(name, "sdpa", 0)
    batch = draw(torch.Generator().manual_seed(0))
    batch = {key: value.to(dtype) if value.is_floating_point() else value for key, value in batch.items()}
    return model.to(dtype), lambda: model(**batch).loss


def train(model, find_loss, autocasts):
    with torch.autocast("cpu", enabled=autocasts):
        loss = find_loss()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.AdamW(model.parameters(), eps=1e-4).step()  # the default is 0 in float16


def small_models():
    failed, runs = [], 0
    for name, (precision, dtype) in itertools.product([*models.NAMES, *RECURRENT], PRECISIONS.items()):
        if (name, precision) == ("lstm", "autocast"):  # torch runs that only on some processors
            continue
        model, find_loss = small_model(name, dtype)
        result = checked(functools.partial(train, model, find_loss, precision == "autocast"), model)
        failed += [f"{name} in {precision}: {suspect.name}" for suspect in result.suspects]
        runs += 1
    print(f"{runs} steps of small models; failed: {failed}", flush=True)


def run_samples(op, samples):
    for sample in samples:
        with contextlib.suppress(RuntimeError, AssertionError):  # some lack a kernel or a derivative, or need CUDA
            result = op.op(sample.input, *sample.args, **sample.kwargs)
            if isinstance(result, torch.Tensor) and result.requires_grad:
                result.backward(torch.randn_like(result))


def op_samples():
    from torch.testing._internal.common_methods_invocations import op_db

    counts, failed = collections.Counter(), collections.Counter()
    for op in (op for op in op_db if op.supports_dtype(torch.bfloat16, "cpu")):
        torch.manual_seed(0)
        samples = op.sample_inputs("cpu", torch.bfloat16, requires_grad=op.supports_autograd)
        samples = list(itertools.islice(samples, SAMPLES_OF_EACH_OP))
        with contextlib.suppress(ProbeError):  # some, such as `torch.empty`, leave no record
            result = checked(functools.partial(run_samples, op, samples))
            counts.update(checked=result.coverage.compared, not_checked=result.coverage.target_only)
            failed.update({op.name: result.details["failed"]})
    print(f"op samples in bfloat16: {dict(counts)}; failed: {dict(+failed)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    large_models()
    small_models()
    op_samples()
