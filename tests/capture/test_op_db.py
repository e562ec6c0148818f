"""Torch's own operator samples, float32 forward and backward: a seeded slice, or all with PROBE_ALL_OPS=1."""

import functools
import itertools
import os
import random
import warnings
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from probe import PrecisionDebugger
from probe.records import tensors_of
from tests.support.observing import Recording, bits

EVERYTHING = os.environ.get("PROBE_ALL_OPS") == "1"
SHARDS = range(16 if EVERYTHING else 1)
SLICE_OPS, SLICE_SAMPLES = 60, 2

UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# Python functions that read their input in several ops, so that each record holds a part of its gradient.
SEVERAL_USES = {"masked.normalize", "masked.std", "masked.var"}


@functools.cache
def chosen_ops():
    with mock.patch("torch.backends.disable_global_flags"):  # importing torch's tests would freeze them for good
        from torch.testing._internal.common_methods_invocations import op_db

    ops = [op for op in op_db if op.supports_dtype(torch.float32, "cpu") and op.name not in UNINITIALISED]
    return ops if EVERYTHING else random.Random(0).sample(ops, SLICE_OPS)


def samples_of(op):
    torch.manual_seed(0)
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
    if op.name == "linalg.lstsq":  # this LAPACK driver differs from run to run on its own
        samples = (sample for sample in samples if "gelsy" not in (*sample.args[1:], *sample.kwargs.values()))
    return list(itertools.islice(samples, None if EVERYTHING else SLICE_SAMPLES))


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def run(function, sample, debugger=None):
    """Returns the outputs, the gradients and the random state, or the exception."""
    inputs = [tensor for tensor in tensors_in([sample.input, sample.args, sample.kwargs]) if tensor.requires_grad]
    torch.manual_seed(1)
    try:
        if debugger:
            debugger.start()
        try:
            result = function(sample.input, *sample.args, **sample.kwargs)
        finally:
            if debugger:
                debugger.stop()
        outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
        arriving = [torch.randn_like(y) if y.layout is torch.strided else y.detach() for y in outputs]
        gradients = torch.autograd.grad(outputs, inputs, arriving, allow_unused=True) if outputs and inputs else ()
    except Exception as error:
        return type(error)
    return result, gradients, torch.get_rng_state()


def check_op(op, folder, counts):
    debugger = PrecisionDebugger(dump_path=folder, task="tensor", level="L1", auto_step=False)
    plain = [bits(run(op, sample)) for sample in samples_of(op)]
    samples = samples_of(op)
    try:
        outcomes = [run(op, sample, debugger) for sample in samples]
    finally:
        debugger.step()
    dump = Recording(folder)
    assert not dump.errors
    differing = [index for index, outcome in enumerate(outcomes) if bits(outcome) != plain[index]]
    assert not differing, f"the probe changed samples {differing}"

    def values(phase):
        infos = (info for record in dump.where(phase=phase) for _, info in tensors_of(record.outputs))
        return {content(info.load()) for info in infos}

    recorded_outputs, recorded_gradients = values("forward"), values("backward")
    for index, (sample, outcome) in enumerate(zip(samples, outcomes, strict=True)):
        if isinstance(outcome, type):
            continue
        result, gradients, _ = outcome
        given = tensors_in([sample.input, sample.args, sample.kwargs])
        made = [tensor for tensor in tensors_in(result) if not any(tensor is other for other in given)]
        assert {content(tensor) for tensor in made} <= recorded_outputs, f"an output of sample {index} is missing"
        hands_back_input = len(made) < len(tensors_in(result))
        if not hands_back_input and op.name not in SEVERAL_USES:
            gradients = [gradient for gradient in gradients if gradient is not None]
            assert {content(g) for g in gradients} <= recorded_gradients, f"a gradient of sample {index} is missing"
            counts["gradients"] += len(gradients)
        counts["samples"] += 1


def content(tensor):
    _, shape, _, data = bits(tensor)
    return shape, data


@pytest.mark.parametrize("shard", SHARDS)
def test_operator_samples(tmp_path, shard):
    counts, failures = {"samples": 0, "gradients": 0}, {}
    ops = chosen_ops()[shard :: len(SHARDS)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in ops:
            try:
                check_op(op, tmp_path / op.full_name, counts)
            except AssertionError as error:
                failures[op.full_name] = str(error)[:200]
    print(f"{len(ops)} ops, {counts['samples']} samples, {counts['gradients']} gradients")
    assert not failures and counts["gradients"], "\n".join(f"{name}: {why}" for name, why in failures.items())
