"""What goes into blaming one file, what comes out of it, and what one step carries into the next."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from probe.analysis.result import Cause
from probe.records import Array
from probe.store.schema import NONE


@dataclass(frozen=True)
class Candidate:
    """A record that seems to make an error. It becomes a `Suspect` once it has its evidence and its next command."""

    record: int
    cause: Cause
    reason: str
    row: int  # the tensor that shows it, or NONE
    ops: Sequence[int] = ()  # the records that a replay could confirm it by
    evidence: Mapping[str, Any] = field(default_factory=dict)
    spoils: int = 0
    shown_by: int = 0  # the record at which the error came to light; later, if the op to blame has no partner
    may_follow_calls: bool = False  # its unrecorded ops may only have passed on the error of a call inside it


class Flip(NamedTuple):
    """A discrete choice that came out differently on a near tie. It is no fault, nor is what depends on it."""

    is_reported: bool
    doubt: str | None = None  # if it may as well be a fault
    is_choice: bool = True  # or else only the effect of an earlier one


class Upstream(NamedTuple):
    """What has happened before the record that is being examined."""

    after_fault: bool  # an error that has been blamed reaches it
    has_flipped: bool  # it depends on a flip
    has_diverged: bool  # a fault in an earlier step or on another rank may have reached any tensor


@dataclass(frozen=True)
class FlipHistory:
    """How the flips of earlier steps can reach this one."""

    is_everywhere: bool = False  # by the weights, or by ways that were not recorded
    digests: Array = field(default_factory=lambda: np.zeros(0, np.uint64))  # of the target's tensors that they reached
    size: float = 0.0  # the norm of the differences in the integers that Python may have been handed
    choice_left: bool = False  # one of those was the choice itself
    has_changed_inputs: bool = False  # a model was given another token or action


UNTRACED_FLIP = FlipHistory(is_everywhere=True, size=math.inf, has_changed_inputs=True)  # anything may follow from it


# The first call of a layer that gave some result for some input. Each rank keeps these, so they are small.
WEIGHT_USE = np.dtype(
    [
        ("key", "u8"),  # a hash of the module, and of the digests of the target's input and result
        ("golden_result", "u8"),  # a digest
        ("sketch", "f4", (16,)),  # the start of the weight's
    ]
)


class PairedParameters(NamedTuple):
    """By name, parameters of the target that together are some of the golden, in two programs."""

    target: Sequence[str]
    golden: Sequence[str]
    is_in_order: bool  # one on each side, with the same order of elements


@dataclass(frozen=True)
class History:
    """What the steps compared so far have shown about one rank."""

    steps: int = 0
    was_trained: bool = False  # before the first step that is compared, though its number does not say so
    noise: float = 0.0  # the level of relative error that forward tensors have reached
    flips: FlipHistory = field(default_factory=FlipHistory)
    is_lowered: bool = False  # a format coarser than float32 has had a part
    has_diverged: bool = False
    is_port: bool = False  # the runs are two programs, which are paired by content
    parameters: Sequence[PairedParameters] = ()  # of such programs
    # Digests of the last step: the target's tensors that differed, and each run's weights as read and as updated.
    differing: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    weights: Sequence[Sequence[Array]] = ()
    weight_uses: Array = field(default_factory=lambda: np.zeros(0, WEIGHT_USE))
    # By shape, the error in the gradients of steps that were only micro-batches, and ended without an update.
    accumulated: Mapping[tuple[int, ...], float] = field(default_factory=dict)


@dataclass(frozen=True)
class WrongResult:
    """A collective whose result is further off than the inputs of all its ranks explain."""

    record: int
    excess: float  # its error over the expected one
    input_error: float  # the largest on any rank
    ranks: tuple[int, ...] = ()  # those with such a result
    uncompared: tuple[int, ...] = ()  # the ranks whose inputs were not compared
    ahead: int = 0  # by how many calls its first rank has run ahead of the others, going by the golden


@dataclass(frozen=True)
class FromOtherRanks:
    """What the other ranks of a step show about this one."""

    reached: int | None = None  # the record at which an error from elsewhere arrives
    wrong_results: tuple[WrongResult, ...] = ()


@dataclass(frozen=True)
class Context:
    """What blaming one file must know about earlier steps and other ranks."""

    history: History
    exempt: Array  # the rows that are not judged here, and only explain others
    shared: Array  # the rows that another rank's error can reach by a way that this rank's records do not show
    reached: int | None  # the record at which such an error arrives
    candidates: tuple[Candidate, ...]  # collectives that were found wrong by looking at all their ranks


@dataclass(frozen=True)
class Blame:
    """What any of the three ways of blaming finds in one file."""

    context: Context
    candidates: Sequence[Candidate]
    blamed_for: Array  # for each record and a spare, a number for the error that it makes or inherits, or NONE
    history: History  # for the next step
    flips: Sequence[int] = ()  # records
    notes: Sequence[str] = ()
    doubts: Sequence[str] = ()  # each rules out "agrees"
    allowed: Array | None = None  # for each row, the relative error up to which it passed; NaN if none was worked out


def first_cause_only(context: Context, own: Candidate | None, history: History, records: int) -> Blame:
    """For the ways of blaming that cannot tell a second cause from the effects of the first."""
    candidates = [*context.candidates] if own is None else [own, *context.candidates]
    blamed_for = np.full(records + 1, NONE)
    if not candidates:
        return Blame(context, [], blamed_for, history)
    first = min(candidates, key=lambda candidate: candidate.record)
    blamed_for[first.record :] = 0
    return Blame(context, [replace(first, shown_by=first.record)], blamed_for, replace(history, has_diverged=True))
