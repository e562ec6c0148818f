"""Recomputes a recorded op in float64 from its own inputs, and judges its error against what rounding explains."""

from probe.analysis.replay.outcome import Outcome
from probe.analysis.replay.replaying import replay

__all__ = ["Outcome", "replay"]
