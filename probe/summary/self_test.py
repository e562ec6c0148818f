"""A tensor whose summary is known. The device under suspicion may be wrong in the very ops that a summary needs."""

import functools
import math

import numpy as np
import torch

from probe.records import SUMMARY
from probe.summary.keys import TILE
from probe.summary.results import DeviceResult, result_by_waiting


@functools.cache
def known_tensor(dtype: torch.dtype) -> torch.Tensor:
    """On the host: whole tiles and a partial one, of ordinary numbers and of all the other kinds."""
    numbers = np.sin(np.arange(3 * TILE - 5) ** 2.0) * 40 + 50
    numbers[::7] = 0
    if dtype.is_floating_point:
        extreme = torch.finfo(dtype).max / (4 if dtype.itemsize > 2 else 1)
        numbers[:5] = math.nan, -math.inf, -3.0, extreme, -extreme  # the last two cancel, and leave the mean a test
    return torch.from_numpy(numbers > 50 if dtype is torch.bool else numbers).to(dtype)


def is_right(result: DeviceResult, dtype: torch.dtype, eps: float | None) -> bool:
    reference = result_by_waiting(known_tensor(dtype), eps)
    got, expected = (np.frombuffer(one.summary, SUMMARY)[0] for one in (result, reference))
    if any(got[name] != expected[name] for name in ("max", "min", "nan_count", "inf_count", "extreme_count")):
        return False
    if not all(math.isclose(got[name], expected[name], rel_tol=1e-5) for name in ("mean", "norm", "sketched_norm")):
        return False
    if eps is not None:
        return (result.small_count, result.negative_inf_count) == (reference.small_count, reference.negative_inf_count)
    sketch_error = np.abs(got["sketch"] - expected["sketch"]).max()
    return bool(got["digest"] == expected["digest"] and sketch_error <= 2e-6 * expected["sketched_norm"])
