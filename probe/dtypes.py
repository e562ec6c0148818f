"""What each floating-point dtype can hold."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


class Format(NamedTuple):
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


# ---- Tells the huge values that hide positions on purpose from those that an overflow makes.

_MASK_MAGNITUDE = 9.9e3  # -10000 is the mildest fill in common use, and bfloat16 rounds it toward zero


def has_mask_argument(arguments: Iterable[Any]) -> bool:
    return any(isinstance(value, float | int) and value <= -_MASK_MAGNITUDE for value in arguments)


def looks_masked(summary: np.void | None) -> bool:
    """Huge on the negative side alone. A summary does not hold the sign of an infinity, so those count too."""
    if summary is None:
        return False
    one_sided = summary["min"] <= -_MASK_MAGNITUDE and summary["max"] < -summary["min"] / 50
    return bool(one_sided or summary["inf_count"])


def may_differ_only_in_fill(ours: np.void, theirs: np.void) -> bool:
    """Of two masked tensors. -inf and a dtype's minimum are counted, so unequal counts mean other positions, unless
    one fill is too mild to be counted, as -1e9 is in float32."""
    is_mild = (
        not s["inf_count"] + s["extreme_count"] or min(-s["min"], s["sketched_norm"]) >= _MASK_MAGNITUDE
        for s in (ours, theirs)
    )
    return bool(ours["nan_count"] == theirs["nan_count"] and any(is_mild))
