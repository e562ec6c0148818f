"""The loss scale in a step's file: marks that divide its records into the stages of a gradient scaler's work."""

import enum
import math
from typing import Any, NamedTuple

from probe.store.reader import StepReader

MARK = "scaler"  # the kind of the notes that hold a mark
NOTE = "loss_scale"  # the kind of the note that tells a person


class Stage(enum.Enum):
    """What a gradient scaler is doing."""

    SCALED = "scaled"  # the loss is scaled, and so is any `.grad`
    BACKWARD = "backward"  # a backward pass from a scaled loss
    UNSCALING = "unscaling"  # the scaler's own ops, which divide `.grad`
    CHECKING = "checking"  # the scaler's own ops, which only look for an overflow
    FUSED = "fused"  # an optimizer that takes scaled gradients
    SKIPPED = "skipped"  # the scaler found an overflow, and left the weights alone
    UNSCALED = "unscaled"


class Mark(NamedTuple):
    """The point in a step at which the scaler enters a stage."""

    record: int  # the first to which it applies; it holds until the next mark
    stage: Stage
    scale: float


def encode(mark: Mark) -> dict[str, Any]:
    """A mark as the data of a note. A scale that has decayed to zero, or grown to infinity, cannot be divided out."""
    return {"record": mark.record, "stage": mark.stage.value, "scale": mark.scale if 0 < mark.scale < math.inf else 1.0}


def read_marks(reader: StepReader) -> list[Mark]:
    with reader.explaining_damage():
        return [Mark(int(d["record"]), Stage(d["stage"]), float(d["scale"])) for d in reader.note_data(MARK)]
