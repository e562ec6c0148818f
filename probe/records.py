"""The vocabulary that every part shares: records, and what is known about a tensor."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from probe.errors import ProbeError

if TYPE_CHECKING:
    import torch

Array = NDArray[Any]

KINDS = ("op", "module", "parameter_grad", "saved")
PHASES = ("forward", "backward")
SKETCH_SIZE = 64
FINAL_GRADIENTS = "final gradients"  # a kind of note
DECISIONS_KEPT = 16  # of a call that chooses or compares: those with the smallest margins
TAPS_NOTE = "taps"  # the kind of the notes that say how far taps have moved the results of a compiled graph

# One tensor, summarised. The C extension writes this layout too.
SUMMARY = np.dtype(
    [
        ("max", "<f8"),
        ("min", "<f8"),
        ("mean", "<f8"),
        ("norm", "<f8"),
        ("sketched_norm", "<f8"),  # of the elements in the sketch: those that are finite and not extreme
        ("nan_count", "<i8"),
        ("inf_count", "<i8"),
        ("extreme_count", "<i8"),  # finite, but so large that they stand for infinity, as in a mask
        ("digest", "<u8"),
        ("sketch", "<f4", (SKETCH_SIZE,)),
    ]
)


class Flag(enum.IntFlag):
    """The circumstances of a call."""

    DURING_BACKWARD = 1  # a forward call made by a backward pass
    RECOMPUTED = 2  # ... to rebuild a checkpoint
    OPAQUE = 4  # compiled or scripted: nothing inside it was seen
    RAISED = 8
    UNFINISHED = 16  # it had not returned when its step ended, or a checkpoint cut it short
    CONTAINER = 32  # calls made inside it have records of their own
    SHARED_INPUT = 64  # one tensor filled several slots, and its gradient is not told apart by slot
    NO_INPUTS = 128  # data_mode left this side out
    NO_OUTPUTS = 256
    TRANSFORMED = 512  # under torch.func: tensors are whole batches
    UNRELIABLE = 1 << 15  # a backward record of mindstudio-probe's that may show only a part of its op, or another op


def record_name(kind: str, stem: str, count: int, phase: str, repeat: int = 0) -> str:
    """`stem` is "Functional.linear" for an op, "Module.fc1.Linear" for a module or its parameters."""
    if kind == "op":
        name = f"{stem}.{count}.{phase}"
    elif kind == "module":
        name = f"{stem}.{phase}.{count}"
    elif kind == "parameter_grad":
        name = f"{stem}.parameters_grad.{count}"
    else:
        name = f"{stem}{'_grad' if phase == 'backward' else ''}.{count}.debug"
    return f"{name}.{repeat}" if repeat else name


@dataclass(frozen=True)
class Layout:
    """All that is known about a tensor without reading its elements."""

    dtype: str
    shape: tuple[int, ...]
    device: str = "cpu"
    stride: tuple[int, ...] | None = None
    requires_grad: bool = False
    storage: str = "strided"  # or "sparse_coo", "nested", "quantized", ...: summarised in a dense form
    dense_dtype: str | None = None  # of that dense form, where it differs
    dense_shape: tuple[int, ...] | None = None
    sharding: Mapping[str, Any] | None = field(default=None, hash=False)  # of a DTensor; `shape` is the local one
    unreadable: str | None = None  # why it has no summary

    @property
    def value_dtype(self) -> str:
        return self.dense_dtype or self.dtype

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.shape if self.dense_shape is None else self.dense_shape

    @property
    def size(self) -> int:
        return math.prod(self.value_shape)


class TensorInfo:
    """One tensor of a record. Statistics cover its finite elements, and are None where none were taken."""

    __slots__ = ("_fetch", "_layout", "_summary")

    def __init__(self, layout: Layout, summary: np.void | None, fetch: Callable[[], Array] | None) -> None:
        self._layout, self._summary, self._fetch = layout, summary, fetch

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> str:
        return self._layout.dtype

    @property
    def device(self) -> str:
        return self._layout.device

    @property
    def requires_grad(self) -> bool:
        return self._layout.requires_grad

    @property
    def max(self) -> float | None:
        return self._statistic("max")

    @property
    def min(self) -> float | None:
        return self._statistic("min")

    @property
    def mean(self) -> float | None:
        return self._statistic("mean")

    @property
    def norm(self) -> float | None:
        return self._statistic("norm")

    @property
    def nan_count(self) -> int | None:
        return None if self._summary is None else int(self._summary["nan_count"])

    @property
    def inf_count(self) -> int | None:
        return None if self._summary is None else int(self._summary["inf_count"])

    @property
    def missing(self) -> str | None:
        """Why the tensor has no statistics, or None if it has them."""
        if self._summary is not None:
            return None
        return self._layout.unreadable or "the step ended before its collective finished, or before it left the device"

    @property
    def has_values(self) -> bool:
        return self._fetch is not None

    def numpy(self) -> Array:
        """The values, bit-exact. bfloat16 and float8 use the dtypes of `ml_dtypes`."""
        if self._fetch is None:
            raise ProbeError(
                f"This tensor has no values: {self.missing}."
                if self.missing
                else 'Only the statistics of this tensor were kept. Record with task "tensor" to keep its values.'
            )
        return self._fetch()

    def load(self) -> torch.Tensor:
        """The values as a CPU tensor, bit-exact."""
        import torch

        values, dtype = self.numpy(), getattr(torch, self._layout.value_dtype)
        if not values.size:
            return torch.empty(self._layout.value_shape, dtype=dtype, device="cpu")
        return torch.from_numpy(values.reshape(-1).view(np.uint8)).view(dtype).reshape(self._layout.value_shape)

    def _statistic(self, name: str) -> float | None:
        if self._summary is None:
            return None
        value = float(self._summary[name])
        return None if math.isnan(value) and self._is_coarse else value

    @property
    def _is_coarse(self) -> bool:
        """Whether it comes from mindstudio-probe's statistics: no sketch, and counts that are only 0 or 1."""
        return self._summary is not None and math.isnan(self._summary["sketch"][0])

    def __repr__(self) -> str:
        head = f"{self.dtype}[{', '.join(map(str, self.shape))}] {self.device}"
        if self._summary is None:
            return f"{head} (missing: {self.missing})"
        sign, values = ">=" if self._is_coarse else "=", {n: self._statistic(n) for n in ("max", "min", "mean", "norm")}
        counts = "".join(f" {name}{sign}{n}" for name, n in (("nan", self.nan_count), ("inf", self.inf_count)) if n)
        return head + "".join(f" {name}={value:.6g}" for name, value in values.items() if value is not None) + counts


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """One call, forward or backward. A backward record maps output gradients to input gradients."""

    name: str
    kind: str
    op: str
    module: str
    phase: str
    step: int
    rank: int
    source: str
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    stack: tuple[str, ...] = ()  # outermost frame first
    _flags: int = 0
    _detail: Mapping[str, Any] = field(default_factory=dict)

    @property
    def during_backward(self) -> bool:
        return bool(self._flags & Flag.DURING_BACKWARD)

    @property
    def recomputed(self) -> bool:
        return bool(self._flags & Flag.RECOMPUTED)

    @property
    def opaque(self) -> bool:
        return bool(self._flags & Flag.OPAQUE)

    @property
    def error(self) -> str | None:
        """The exception that the call raised, as text."""
        return self._detail.get("error")

    def __repr__(self) -> str:
        return f"<Record {self.name}, step {self.step}, rank {self.rank}>"


def tensors_of(side: Mapping[str, Any]) -> Iterator[tuple[str, TensorInfo]]:
    """The tensor slots among a record's inputs or outputs."""
    return ((slot, value) for slot, value in side.items() if isinstance(value, TensorInfo))


def numpy_dtype(name: str) -> np.dtype[Any] | None:
    """NumPy's dtype for one of torch's, or None for packed and other exotic ones."""
    if name == "bfloat16" or name.startswith("float8"):
        import ml_dtypes

        scalar = getattr(ml_dtypes, name, None)
        return None if scalar is None else np.dtype(scalar)
    return np.dtype(name) if name in _NUMPY_DTYPES else None


_NUMPY_DTYPES = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
