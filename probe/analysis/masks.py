"""Tells the huge values that hide positions on purpose from those that an overflow makes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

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
