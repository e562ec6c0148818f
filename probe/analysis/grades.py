"""How each record of one step and rank fared: the data behind tables and pages.

A graded is a few small arrays and the readers of its files, so a worker can send it and a result can hold many.
Names, statistics and stacks stay in the dump until they are shown.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from probe.analysis.dataflow import Dataflow
from probe.records import Array
from probe.store.reader import StepReader

if TYPE_CHECKING:
    from probe.analysis.compare.shards.fits import Fit


class Grade(enum.IntEnum):
    """From harmless to grave, so that the grade of a module is the largest among its records."""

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
    SKETCH = 0
    TENSORS = 1
    STATISTICS = 2  # all that mindstudio-probe keeps; it gives a lower bound
    SHARDS = 3  # the golden has the whole of what this rank has a part or a term of
    DIGEST = 4  # the bits are equal


@dataclass(frozen=True)
class Partners:
    """What only a comparison has. NONE stands for no partner."""

    golden: StepReader
    record: Array  # for each record of the target, its partner
    input_error: Array  # ... the largest relative error among its inputs
    row: Array  # for each tensor of the target, its partner
    row_error: Array  # ... their relative distance; NaN if they were not compared
    row_measurement: Array  # ... the `Measurement` that measured it
    scales: tuple[
        Array | None, Array | None
    ]  # for each tensor of each run, the loss scale that was divided out, if any
    parts: dict[int, Fit]  # by tensor, for the shards whose own part of the golden is known


@dataclass(frozen=True)
class FileGrades:
    """Arrays over the records of the target."""

    command: Literal["compare", "check", "overflow_check"]
    target: StepReader
    grade: Array
    measure: Array  # the largest relative error among the outputs; for `overflow_check`, the largest magnitude
    limit: Array  # how much of that rounding explains, or the dtype holds
    # Records that begin an error, by name. Those that the result names, be it in another step, are suspects.
    candidates: dict[int, str] = field(default_factory=dict)
    remarks: dict[int, str] = field(default_factory=dict)
    partners: Partners | None = None

    @property
    def place(self) -> tuple[int, int]:
        return self.target.step, self.target.rank


def _any_row(flow: Dataflow, rows: Array) -> Array:
    """For each record, whether any of its tensors is among those marked."""
    found: Array = np.bincount(flow.owner[:-1][rows[:-1]], minlength=len(flow.records)) > 0
    return found


def _narrow(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)
