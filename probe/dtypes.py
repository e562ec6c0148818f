"""What each floating-point dtype can hold, and which huge values are masks and not overflows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


class Format(NamedTuple):
    """A floating-point format."""

    roundoff: float  # the largest relative error of one rounding to nearest: 2 ** -(bits of mantissa + 1)
    smallest: float  # the smallest subnormal
    largest: float


FORMATS = {
    "float64": Format(2.0**-53, 2.0**-1074, 1.7976931348623157e308),
    "float32": Format(2.0**-24, 2.0**-149, 3.4028234663852886e38),
    "tf32": Format(2.0**-11, 2.0**-136, 3.4028234663852886e38),
    "float16": Format(2.0**-11, 2.0**-24, 65504.0),
    "bfloat16": Format(2.0**-8, 2.0**-133, 3.3895313892515355e38),
    "float8_e4m3fn": Format(2.0**-4, 2.0**-9, 448.0),
    "float8_e4m3fnuz": Format(2.0**-4, 2.0**-10, 240.0),
    "float8_e5m2": Format(2.0**-3, 2.0**-16, 57344.0),
    "float8_e5m2fnuz": Format(2.0**-3, 2.0**-17, 57344.0),
    "float8_e8m0fnu": Format(2.0**-1, 2.0**-127, 2.0**127),
}
FORMATS |= {"complex128": FORMATS["float64"], "complex64": FORMATS["float32"], "complex32": FORMATS["float16"]}


def roundoff(dtype: str) -> float:
    """0 for integers and booleans, which are exact."""
    return FORMATS[dtype].roundoff if dtype in FORMATS else 0.0


def is_narrow(unit_roundoff: Any) -> Any:
    """Whether a roundoff, or each in an array, is that of a dtype coarser than float32."""
    return unit_roundoff > FORMATS["float32"].roundoff


# Attention masks hide positions with a fill at or below this. -10000 is the mildest fill in common use, and bfloat16
# rounds it toward zero.
MASK_FILL = -9.9e3
# A value this large stands for infinity, and absorbs what is added to it in any precision.
NEARLY_INFINITE = 1e30


def has_mask_argument(arguments: Iterable[Any]) -> bool:
    return any(isinstance(value, float | int) and value <= MASK_FILL for value in arguments)


def has_finite_mask(summaries: Any) -> Any:
    """Whether a summary, or each in an array, is huge on the negative side alone. An overflow goes both ways."""
    return (summaries["min"] <= MASK_FILL) & (summaries["max"] < -summaries["min"] / 50)


def looks_masked(summary: np.void | None) -> bool:
    """Whether a tensor may hold a mask's fill. A summary lacks the sign of an infinity, so any infinity counts."""
    return summary is not None and bool(has_finite_mask(summary) or summary["inf_count"])


def may_differ_only_in_fill(ours: np.void, theirs: np.void) -> bool:
    """Whether two masked tensors may hide the same positions with different fills.

    A summary counts -inf and a dtype's minimum, so unequal counts mean other positions. That does not hold if one fill
    is too mild to be counted, as -1e9 is in float32.
    """
    is_uncounted = any(not s["inf_count"] + s["extreme_count"] for s in (ours, theirs))
    has_mild_fill = any(min(-s["min"], s["sketched_norm"]) >= -MASK_FILL for s in (ours, theirs))
    return bool(ours["nan_count"] == theirs["nan_count"] and (is_uncounted or has_mild_fill))
