"""Every code path computes one function, and that function is what keys.py says it is."""

import dataclasses
import functools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from probe.records import SKETCH_SIZE, SUMMARY
from probe.summary import device, host, numpy_kernel, torch_reducer, transfers
from probe.summary.keys import TILE, WIDTH
from probe.summary.results import DeviceResult

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
OTHERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.float8_e5m2, torch.cfloat]
SIZES = [1, 7, 8, WIDTH, WIDTH + 1, 3 * WIDTH + 130, TILE - 1, TILE, TILE + 9, 37 * TILE + 5]


def geometry_of(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return host.Geometry.of(name, tensor.element_size(), tuple(tensor.shape), tensor.stride())


def on_host(tensor):
    return host.summarise(tensor.data_ptr(), geometry_of(tensor))


def in_plain_c(tensor):
    if not host.HAS_NATIVE:
        pytest.skip("the C extension is not built, or PROBE_PORTABLE is set")
    from probe.summary._native import summarise

    geometry = geometry_of(tensor)
    if geometry.native_code is None:
        return on_host(tensor)
    return summarise(tensor.data_ptr(), geometry.native_code, geometry.shape, geometry.stride, True) or on_host(tensor)


def in_numpy(tensor):
    geometry = geometry_of(tensor)
    return numpy_kernel.summarise(np.ascontiguousarray(geometry.view(tensor.data_ptr())), geometry.dtype)


def in_batches(tensors, **options):
    """The path of an accelerator, which runs on CPU tensors as well."""
    results, complaints = {}, []
    summariser = device.DeviceSummariser(complaints.append, complaints.append)
    for index, tensor in enumerate(tensors):
        summariser.submit(tensor, functools.partial(results.__setitem__, index), **options)
    summariser.drain()
    summariser.close()
    assert not complaints
    return [results[index] for index in range(len(results))]


PATHS = {
    "best on the host": functools.partial(map, on_host),
    "plain C": functools.partial(map, in_plain_c),
    "NumPy": functools.partial(map, in_numpy),
    "device": lambda tensors: [result.summary for result in in_batches(tensors)],
}


def decoded(row):
    return np.frombuffer(row, SUMMARY)[0]


def samples(dtype):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        values = torch.randn(*shape, generator=generator, dtype=dtype if dtype.is_complex else torch.float64) * 30 + 9
        return (values > 0 if dtype is torch.bool else values).to(dtype)

    block = noise(6, 35, 50)
    tensors = [*map(noise, SIZES), block.permute(2, 0, 1), block[1:, ::3, 5:], block[:, :1].expand(-1, 40, -1)]
    tensors += [block[0, 0, 0], torch.zeros(TILE + 1).to(dtype)]
    if dtype in FLOATS:
        limits = torch.finfo(dtype)
        for odd in (math.nan, math.inf, -math.inf, limits.min, limits.max / 4, -0.0):
            tensors.append(noise(2 * TILE + 3).index_fill(0, torch.tensor([0, 11, TILE + 3, 2 * TILE + 2]), odd))
        tensors += [noise(TILE + 3) * limits.tiny, torch.full((9,), math.nan, dtype=dtype)]
    if dtype is torch.int64:
        tensors.append(torch.tensor([2**63 - 1, -(2**63), 2**40 + 1]))
    return tensors


def assert_statistics(summary, tensor):
    numbers = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().numpy()
    finite = numbers[np.isfinite(numbers)].astype(np.longdouble)  # whose range holds the squares of float64
    assert (summary["nan_count"], summary["inf_count"]) == (np.isnan(numbers).sum(), np.isinf(numbers).sum())
    if not finite.size:
        assert np.isnan([summary["max"], summary["min"], summary["mean"]]).all() and summary["norm"] == 0
        return
    assert (summary["max"], summary["min"]) == (finite.max(), finite.min())
    assert abs(summary["mean"] - finite.mean()) <= 1e-6 * np.abs(finite).mean()
    norm = np.sqrt(np.square(finite).sum())
    assert math.isinf(summary["norm"]) if norm > sys.float_info.max else abs(summary["norm"] - norm) <= 1e-6 * norm


def assert_is_summary_of(result, tensor):
    summary, expected = decoded(result.summary), decoded(in_numpy(tensor.contiguous()))
    assert_statistics(summary, tensor)
    assert (summary["digest"], summary["extreme_count"]) == (expected["digest"], expected["extreme_count"])
    assert summary["sketched_norm"] == pytest.approx(expected["sketched_norm"], rel=1e-6, abs=0)
    assert np.abs(summary["sketch"] - expected["sketch"]).max() <= 1e-6 * expected["sketched_norm"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_all_paths_give_the_true_statistics_and_one_digest_and_sketch(path, dtype):
    tensors = samples(dtype)
    for tensor, row in zip(tensors, PATHS[path](tensors), strict=True):
        assert_is_summary_of(DeviceResult(row), tensor)


@pytest.mark.parametrize("path", ["best on the host", "plain C", "NumPy"])
@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_the_lighter_pass_gives_the_true_statistics_and_counts_small_magnitudes(path, dtype):
    for tensor in samples(dtype):
        geometry, eps, measures = geometry_of(tensor), 9.0, None
        if path == "NumPy":
            geometry = dataclasses.replace(geometry, native_code=None)
        elif path == "plain C" and geometry.native_code is not None:
            arguments = (geometry.native_code, geometry.shape, geometry.stride, eps, True)
            measures = host._native.measure(tensor.data_ptr(), *arguments)
        *statistics, small = measures or host.measure(tensor.data_ptr(), geometry, eps)
        names = ("min", "max", "mean", "norm", "nan_count", "inf_count")
        assert_statistics(dict(zip(names, statistics, strict=True)), tensor)
        assert small == ((torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().abs() < eps).sum()


def test_sketch_and_digest_follow_their_definition():
    """Written out with Python's integers, so that a change of the file format cannot go unnoticed."""

    def splitmix(n):
        z = (n + 1) * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    tensor = torch.randn(4072 + 600, generator=torch.Generator().manual_seed(0))
    digest, columns = 0, [0.0] * 509
    for i, (value, word) in enumerate(zip(tensor.tolist(), tensor.view(torch.int32).tolist(), strict=True)):
        key = (splitmix(i % 4072) >> 32 | 1) * (splitmix(2**32 + i // 4072) >> 32 | 1) % 2**32
        key -= 2**32 * (key >= 2**31)
        digest += word * key
        columns[i % 509] += math.copysign(1, key) * value
    sketch = [sum(x * (1 - 2 * (splitmix(2**31 + c) >> k & 1)) for c, x in enumerate(columns)) for k in range(64)]
    summary = decoded(on_host(tensor))
    assert summary["digest"] == digest % 2**64
    np.testing.assert_allclose(summary["sketch"], sketch, atol=1e-4)


@pytest.mark.parametrize("with_values", [False, True], ids=["statistics", "values"])
def test_tensors_larger_than_a_staging_buffer(monkeypatch, with_values):
    monkeypatch.setattr(torch_reducer, "BUFFER_TILES", 3)
    monkeypatch.setattr(transfers, "OUTBOX_BYTES", 1 << 16)
    monkeypatch.setattr(transfers, "_PINNED_BYTES", 1 << 17)
    block = torch.randn(7, 3, 5000)
    tensors = [block[0, 0, :9], block, block.transpose(0, 2), block[:, ::2, 1:], block.view(-1)[::2], block.double()]
    for tensor, (row, values, *_) in zip(tensors, in_batches(tensors, with_values=with_values), strict=True):
        assert decoded(row)["digest"] == decoded(on_host(tensor))["digest"]
        assert_statistics(decoded(row), tensor)
        assert not with_values or np.array_equal(values, tensor.reshape(-1).numpy())


@pytest.mark.parametrize("size", [5, 2 * TILE])
def test_a_staged_tensor_may_change_at_once(size):
    tensor = torch.zeros(size)
    assert [decoded(result.summary)["max"] for result in in_batches(tensor.add_(1) for _ in range(3))] == [1, 2, 3]


def assert_monitors_figures(result, tensor, eps):
    assert_statistics(decoded(result.summary), tensor)
    numbers = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()
    assert result.small_count == (numbers.abs() < eps).sum()
    assert result.negative_inf_count == (numbers == -math.inf).sum()


@pytest.mark.parametrize("eps", [0.0, 9.0, 9.0 + 1e-9, 1e-60])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int16, torch.bool], ids=str)
def test_a_device_counts_small_magnitudes_and_negative_infinities_for_a_monitor(dtype, eps):
    tensors = samples(dtype)
    for tensor, result in zip(tensors, in_batches(tensors, eps=eps), strict=True):
        assert_monitors_figures(result, tensor, eps)


def test_tensors_of_one_buffer_may_each_have_their_own_eps():
    tensor, results = torch.arange(2.0 * TILE), []
    summariser = device.DeviceSummariser(results.append, results.append)
    for eps in (10.0, 0.0, 5000.5):
        summariser.submit(tensor, results.append, eps=eps)
    summariser.drain()
    summariser.close()
    assert [result.small_count for result in results] == [10, 0, 5001]


def one_element(x, rng):
    x[rng.integers(len(x)), rng.integers(x.shape[1])] += 1
    return x


def one_channel(x, rng):
    x[:, rng.integers(x.shape[1])] += 0.1
    return x


ERRORS = {
    "noise": lambda x, rng: x + rng.normal(0, 1e-3, x.shape),
    "permutation": lambda x, rng: np.roll(x, 1 + rng.integers(x.shape[1] - 1), axis=1),
    "offset": lambda x, rng: x + 0.01,
    "scale": lambda x, rng: x * 1.001,
    "one element": one_element,
    "one channel": one_channel,
}


def sketch_ratios(error, trials):
    rng = np.random.default_rng(0)
    for _ in range(trials):
        shape = rng.integers(2, 64), rng.choice([rng.integers(2, 700), 2 ** rng.integers(1, 11)])
        golden = rng.normal(size=shape).astype(np.float32)
        target = ERRORS[error](golden.copy(), rng).astype(np.float32)
        sketches = [decoded(on_host(torch.from_numpy(x)))["sketch"] for x in (target, golden)]
        yield np.linalg.norm(np.subtract(*sketches)) / math.sqrt(SKETCH_SIZE) / np.linalg.norm(target - golden)


@pytest.mark.parametrize("error", ERRORS)
def test_the_distance_between_sketches_estimates_the_error(error):
    assert np.mean([0.5 <= ratio <= 2 for ratio in sketch_ratios(error, 300)]) >= 0.99


@pytest.mark.parametrize("fill", ["-inf", "finfo.min"])
def test_a_mask_does_not_drown_the_sketch_in_any_dtype(fill):
    scores, future = torch.randn(40, 40).bfloat16(), torch.ones(40, 40, dtype=torch.bool).triu(1)
    expected = decoded(on_host(scores.masked_fill(future, 0)))["sketch"]
    for dtype in FLOATS:
        masked = scores.to(dtype).masked_fill(future, -math.inf if fill == "-inf" else torch.finfo(dtype).min)
        np.testing.assert_allclose(decoded(on_host(masked))["sketch"], expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64], ids=str)
def test_the_digest_sees_position_sign_and_every_bit(dtype):
    tensor = (torch.randn(6, TILE, generator=torch.Generator().manual_seed(0)) * 100).to(dtype)
    variants = [tensor, tensor.flip(0), tensor.flip(1), -tensor, tensor.roll(1), tensor.t().contiguous()]
    for bit in range(8 * tensor.element_size()):
        variants.append(tensor.clone())
        variants[-1].view(torch.uint8)[3, bit // 8] ^= 1 << bit % 8
    assert len({decoded(on_host(variant))["digest"] for variant in variants}) == len(variants)


def test_probe_portable_switches_the_c_extension_off(monkeypatch):
    monkeypatch.setenv("PROBE_PORTABLE", "1")
    code = """
import numpy as np
from probe.summary import host
values = np.arange(9000, dtype=np.float32)
geometry = host.Geometry.of("float32", 4, (4500,), (2,))
print(geometry.native_code, host.summarise(values.ctypes.data, geometry).hex())
"""
    native_code, row = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert native_code == "None" and bytes.fromhex(row) == in_numpy(torch.arange(9000.0)[::2])
