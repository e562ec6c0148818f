from collections.abc import Callable
from typing import Any

def summarise(
    address: int, dtype_code: int, shape: tuple[int, ...], stride: tuple[int, ...], without_avx2: bool = ..., /
) -> bytes | None:
    """A row of `records.SUMMARY`, or None for float64 values whose squares do not fit float64."""

def measure(
    address: int,
    dtype_code: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    eps: float,
    without_avx2: bool = ...,
    /,
) -> tuple[float, float, float, float, int, int, int] | None:
    """`host.Measures`, or None likewise."""

def measure_tensor(
    exchanges: dict[type, Any],
    otherwise: Callable[[Any, float, bool], bytes | bytearray],
    tensor: Any,
    eps: float,
    count_zeros: bool,
    /,
) -> bytes | bytearray:
    """A monitor's figures: from `otherwise`, unless it is an ordinary torch tensor on the host with finite elements."""
