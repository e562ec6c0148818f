"""What a replay finds."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Outcome:
    """How one record fared in a replay, or one rank's result in a collective."""

    status: Literal["passed", "failed", "not_checked"]
    reason: str  # a sentence with the figures, or why the op was not checked
    slot: str | None = None  # the output that fared worst
    error: float = 0.0  # relative to the float64 result; infinite for a wrong shape or a NaN
    explained: float = 0.0  # the relative error that rounding explains; after a pass, at least this much
    remark: str = ""  # what limits a pass


class NotReplayable(Exception):
    """Its message completes "not checked: ...". It names no record, so that equal reasons can be counted."""
