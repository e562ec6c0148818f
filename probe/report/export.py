"""`msprobe export`: writes the tensors of records to files of their own."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from probe.errors import ProbeError
from probe.records import TensorInfo, numpy_dtype, tensors_of
from probe.store.drafts import drafted
from probe.store.tensor_names import TensorName
from probe.store.trace import Trace

_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class Export:
    """The files that were written, and how many tensors had no values to write."""

    written: list[Path]
    without_values: int


def export(
    matches: Iterable[tuple[Trace, int]],
    folder: Path,
    suffix: str,
    *,
    only: TensorName | None = None,
    overwrite: bool = False,
) -> Export:
    """To `<folder>/step<N>/rank<R>/<tensor name>.<suffix>`. A clash is refused before anything is written."""
    tensors = list(_named_tensors(matches, folder, suffix, only if only and only.slot else None))
    if only and only.slot and not tensors:
        raise ProbeError(f"{only.record} has no tensor {only.slot!r} on that side. `msprobe show` lists its slots.")
    kept = [(path, info) for path, info in tensors if info.has_values]
    if not kept:
        raise ProbeError(
            "The matching records hold no tensor values. Record them with `msprobe dump --task tensor`, "
            "or name them in tensor_list."
        )
    if not overwrite and (clash := next((path for path, _ in kept if os.path.lexists(path)), None)):
        raise ProbeError(f"{clash} exists already. Give another -o, or add --overwrite.")
    for path, info in kept:
        try:
            _write(path, info)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
            raise ProbeError(f"Cannot write {path} ({error}). Free space, or give another -o.") from error
    return Export([path for path, _ in kept], len(tensors) - len(kept))


def safe_name(name: str) -> str:
    """A name that is legal everywhere and stays in its folder. One that had to change gets a hash to keep it unique."""
    safe = re.sub(r"[^\w.-]|^[.-]", "_", name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _named_tensors(
    matches: Iterable[tuple[Trace, int]], folder: Path, suffix: str, only: TensorName | None
) -> Iterator[tuple[Path, TensorInfo]]:
    for trace, row in matches:
        record = trace.record(row)
        for side, slots in (("input", record.inputs), ("output", record.outputs)):
            for slot, info in tensors_of(slots):
                if only and (only.is_output, only.slot_in(trace, row)) != (side == "output", slot):
                    continue
                name = safe_name(f"{record.name}.{side}.{slot}")
                if suffix == "npy" and _needs_raw_bits(info):
                    name += f".{safe_name(info._layout.value_dtype)}"
                yield folder / f"step{record.step}" / f"rank{record.rank}" / f"{name}.{suffix}", info


def _write(path: Path, info: TensorInfo) -> None:
    with drafted(path) as draft, draft.open("wb") as file:
        if path.suffix == ".npy":
            values = info.numpy()
            np.save(file, values.view(f"u{values.itemsize}") if _needs_raw_bits(info) else values)
        else:
            import torch

            torch.save(info.load(), file)


def _needs_raw_bits(info: TensorInfo) -> bool:
    """`.npy` has no name for bfloat16 or float8, so the file's name carries the dtype."""
    dtype = numpy_dtype(info._layout.value_dtype)
    return dtype is None or dtype.type.__module__ != "numpy"
