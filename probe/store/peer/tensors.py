"""A tensor's values, from its `.pt` file, or else what its four statistics can fill of a summary."""

import math
import pickle
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash

from probe.errors import ProbeError
from probe.records import SUMMARY, Array, Layout, TensorInfo, numpy_dtype
from probe.summary import host
from probe.summary.keys import extreme_limit

_STATISTICS = ("Max", "Min", "Mean", "Norm")


def load_bytes(folder: Path, name: str, layout: Layout, *, is_transposed: bool) -> Array:
    """Runs no code from the file, and reads nothing outside `folder`, whatever `dump_data_dir` says."""
    path = folder / "dump_tensor_data" / name
    try:
        file = path.resolve()
        if not file.is_relative_to(folder.resolve()):
            raise ProbeError(f"{path} leads out of the dump, so it was not read. Put the file itself there.")
        if not file.is_file():
            raise ProbeError(f"{path} is missing. Copy the dump again, with its dump_tensor_data.")
    except (OSError, RuntimeError, ValueError) as error:  # a loop of links, or no name at all
        raise ProbeError(f"Cannot read {path} ({error}). Copy the dump again.") from error
    import torch

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensor = torch.load(file, map_location="cpu", weights_only=True)
        tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
        tensor = tensor.T if is_transposed else tensor
        if (str(tensor.dtype), tuple(tensor.shape)) != (f"torch.{layout.dtype}", layout.shape):
            raise ValueError("it is not the tensor that dump.json describes")
        packed = torch.empty(layout.size, dtype=tensor.dtype, device="cpu").copy_(tensor.reshape(-1))
        return packed.view(torch.uint8).numpy()
    except pickle.UnpicklingError as error:
        raise ProbeError(
            f"{path} is damaged or holds more than a tensor, so it was not loaded. Copy it again."
        ) from error
    except Exception as error:  # a damaged archive raises almost anything
        reason = str(error).partition("\n")[0]
        raise ProbeError(f"{path} is truncated or damaged ({reason:.80}). Copy it again.") from error


def full_summary(data: Array, layout: Layout) -> bytes:
    item_size = data.size // layout.size if layout.size else getattr(numpy_dtype(layout.dtype), "itemsize", 1)
    return host.summarise(data.ctypes.data, host.Geometry.of(layout.dtype, item_size, (layout.size,), (1,)))


def crc_of(facts: Mapping[str, Any]) -> str | None:
    """Under the same key, summary_mode "xor" writes a longer checksum, to which order makes no difference."""
    checksum = facts.get("md5")
    return checksum if isinstance(checksum, str) and len(checksum) == 8 else None


def coarse_summary(facts: Mapping[str, Any], layout: Layout) -> bytes | None:
    """NaN stands for whatever is not known, the sketch above all. Counts say only whether there are any.

    The statistics were taken over all elements, so one infinity hides an extreme, the mean and the norm.
    """
    given = high, low, mean, norm = [_number(facts.get(key)) for key in _STATISTICS]
    if facts.get("Max") is None and not crc_of(facts):
        return None
    if layout.dtype.startswith("complex"):  # those are of magnitudes
        high, low, mean = (value if not math.isfinite(value) else math.nan for value in (high, low, mean))
    row = np.zeros(1, SUMMARY)
    row["sketch"] = math.nan
    row["nan_count"] = facts.get("Max") is not None and math.isnan(given[0])
    row["inf_count"] = math.isinf(high) or math.isinf(low)
    sizes, limit = [abs(value) for value in (high, low)], extreme_limit(layout.dtype)
    row["extreme_count"] = any(limit <= size < math.inf for size in sizes)
    for name, value in zip(("max", "min", "mean", "norm"), (high, low, mean, abs(norm)), strict=True):
        row[name] = value if math.isfinite(value) else math.nan
    # Errors are measured against this, so there has to be one: take the largest ordinary value for three deviations.
    guess = max((size for size in sizes if size < limit), default=0.0) * max(1.0, math.sqrt(layout.size) / 3)
    row["sketched_norm"] = abs(norm) if math.isfinite(norm) and not row["extreme_count"][0] else guess
    row["digest"] = _digest(layout, crc_of(facts) or given)
    return row.tobytes()


def matches_checksum(info: TensorInfo, digest: int, *, is_gradient: bool) -> bool:
    """summary_mode "md5" is really the CRC-32 of a tensor's bytes. A weight's gradient may be seen transposed."""
    orders: tuple[Literal["C", "F"], ...] = ("C", "F") if is_gradient and len(info.shape) == 2 else ("C",)
    return any(_digest(info._layout, f"{zlib.crc32(info.numpy().tobytes(order)):08x}") == digest for order in orders)


def _digest(layout: Layout, content: object) -> int:
    return xxhash.xxh3_64_intdigest(f"{layout.dtype}{layout.size}{content}".encode())


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)
