"""How each record fared: the data behind tables and pages.

The grades of a file are a few small arrays and the readers of its files, so a worker can send them and a result can
hold many. Names, statistics and stacks stay in the dump until they are shown.
"""

import enum
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from probe.analysis.shard_cuts import GoldenPart
from probe.records import Array
from probe.store.reader import StepReader


class Grade(enum.IntEnum):
    """How one record fared. From harmless to grave, so that a module's grade is the largest among its records."""

    PASSED_OVER = 0  # by `check`: a module, which is checked through its ops, or an op that the lists leave out
    IDENTICAL = 1
    AGREES = 2  # within rounding; for `overflow_check`, finite
    NOT_JUDGED = 3
    GOLDEN_ONLY = 4
    TARGET_ONLY = 5
    DIFFERS = 6  # beyond rounding, but neither a suspect nor traced to one
    INHERITS = 7
    SUSPECT = 8

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Measurement(enum.IntEnum):
    """What the distance between two tensors was measured from."""

    SKETCH = 0
    TENSORS = 1
    STATISTICS = 2  # all that mindstudio-probe keeps; it gives a lower bound
    SHARDS = 3  # the golden has the whole of what this rank has a part or a term of
    DIGEST = 4  # the bits are equal


@dataclass(frozen=True)
class Partners:
    """The golden's side of a compared file. NONE stands for no partner."""

    golden: StepReader
    record: Array  # for each record of the target, its partner
    input_error: Array  # ... the largest relative error among its inputs
    allowed: Array  # ... the error up to which the comparison passed it; NaN if it needed no such figure
    row: Array  # for each tensor of the target, its partner
    row_error: Array  # ... their relative distance; NaN if they were not compared
    row_measurement: Array  # ... the `Measurement` that measured it
    scales: tuple[Array | None, Array | None]  # for each tensor of each run, the loss scale that was divided out
    parts: dict[int, GoldenPart]  # by tensor, for the shards whose own part of the golden is known


@dataclass(frozen=True)
class FileGrades:
    """How each record of one file fared. The arrays are over the records of the target."""

    command: Literal["compare", "check", "overflow_check"]
    target: StepReader
    grade: Array
    measure: Array  # the largest relative error among the outputs; for `overflow_check`, the largest magnitude
    limit: Array  # how much of that rounding explains, or the dtype holds
    # The records at which an error first shows, with their names. One that repeats a suspect is graded as a suspect.
    first_errors: dict[int, str] = field(default_factory=dict)
    remarks: dict[int, str] = field(default_factory=dict)
    partners: Partners | None = None

    @property
    def place(self) -> tuple[int, int]:
        return self.target.step, self.target.rank


def as_float32(values: Array) -> Array:
    """Halves the size of figures that are only shown."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32)
