"""What the judge finds in one step, what it hears from other ranks, and what it carries to the next."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probe.analysis.result import Cause
from probe.records import Array


@dataclass
class Candidate:
    """A record that makes an error, before it is put into words for a user."""

    record: int
    cause: Cause
    reason: str
    row: int  # the tensor that shows it
    ops: list[int] = field(default_factory=list)  # the records that a replay could confirm it by
    evidence: dict[str, Any] = field(default_factory=dict)
    spoils: int = 0
    shown_by: int = 0  # the record at which the error came to light, which a gap's candidate precedes or encloses


@dataclass(frozen=True)
class WrongResult:
    """A collective whose result is further off than the inputs of all its ranks explain."""

    record: int
    excess: float
    input_error: float  # the largest on any rank
    ranks: tuple[int, ...] = ()  # those with such a result
    unheard: tuple[int, ...] = ()  # ranks whose inputs were not compared
    ahead: int = 0  # by how many calls its first rank has run ahead of the others, going by the golden


@dataclass(frozen=True)
class Tidings:
    """What the other ranks tell about this one, in one step."""

    reached: int | None = None  # the record at which an error from elsewhere arrives
    accusations: tuple[WrongResult, ...] = ()


@dataclass(frozen=True)
class Briefing:
    """What the judge of one rank must know about the others."""

    exempt: Array  # rows that are not judged here, and only explain others
    shared: Array  # rows that another rank's error can reach by a way that this rank's records do not show
    reached: int | None = None
    candidates: tuple[Candidate, ...] = ()


@dataclass
class History:
    """Of one rank, over the steps compared so far."""

    steps: int = 0
    noise: float = 0.0  # the largest relative error in a forward tensor
    flipped: bool = False
    diverged: bool = False
    # Digests of the last step: the target's tensors that differed, and each run's weights as read and as updated.
    differing: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    weights: list[list[Array]] = field(default_factory=list)
    # By shape, the error in the gradients of steps that were only micro-batches, and ended without an update.
    accumulated: dict[tuple[int, ...], float] = field(default_factory=dict)
