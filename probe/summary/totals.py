"""The running sums from which a summary is made."""

import math
import struct
from dataclasses import dataclass, field

import numpy as np

from probe.records import Array
from probe.summary.keys import MIXER, WIDTH

EXTREME_SCALE = 2.0**-72  # keeps sums of extreme values in range, and their squares in float32's

_pack_head = struct.Struct("<5d3qQ").pack


@dataclass
class Totals:
    count: int = 0
    max: float = -math.inf
    min: float = math.inf
    sum: float = 0.0
    extreme_sum: float = 0.0  # times EXTREME_SCALE
    sketched_norm: float = 0.0
    extreme_norm: float = 0.0
    nan_count: int = 0
    inf_count: int = 0
    extreme_count: int = 0
    digest: int = 0
    columns: Array = field(default_factory=lambda: np.zeros(WIDTH))

    def summary(self) -> bytes:
        """A row of `records.SUMMARY`."""
        finite = self.count - self.nan_count - self.inf_count
        mean = finite and self.sum / finite + self.extreme_sum / finite / EXTREME_SCALE
        spread = (self.max + 0.0, self.min + 0.0, mean) if finite else (math.nan,) * 3
        norms = (math.hypot(self.sketched_norm, self.extreme_norm), self.sketched_norm)
        head = _pack_head(*spread, *norms, self.nan_count, self.inf_count, self.extreme_count, self.digest % 2**64)
        sketch: Array = np.einsum("c,ck->k", self.columns, MIXER)  # not BLAS, whose threads would fight torch's
        return head + sketch.astype("<f4").tobytes()
