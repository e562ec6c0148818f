"""What is kept of one compared file once its tables are dropped. A worker sends it back, so it is small."""

import bisect
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probe.analysis.collectives import CollectiveRecord
from probe.analysis.compare import choices
from probe.analysis.compare.collectives import CollectiveErrors, collective_errors
from probe.analysis.compare.evidence import as_suspect
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.grades import grade_comparison
from probe.analysis.compare.state import Blame, History
from probe.analysis.grades import FileGrades
from probe.analysis.result import Suspect
from probe.records import Array
from probe.store.reader import StepReader
from probe.store.schema import NONE

FLIPS_KEPT = 100


@dataclass(frozen=True)
class FileResult:
    """The suspects of one step of one rank, and what is needed to follow its errors to other ranks and steps."""

    file: StepReader  # the target's
    length: int  # in records
    suspects: list[tuple[int, Suspect]]  # each with the record that brought it to light
    flips: list[tuple[int, dict[str, Any]]]  # each with its record
    notes: Sequence[str]
    doubts: Sequence[str]
    graded: FileGrades | None
    had_diverged: bool  # before this step
    history: History  # for the next step
    unblamed: Array  # packed bits: the records that differ without inheriting from a suspect of this rank
    collective_errors: list[CollectiveErrors]
    has_unseen_links: bool  # to other ranks, which `collective_errors` do not show
    clock: Array | None  # for each record, how far the golden had come, where all ranks have the same golden

    def time(self, record: int) -> float:
        """When a record ran, in terms that all ranks share. Without a clock, it is the share of the step gone by."""
        return record / max(self.length, 1) if self.clock is None else float(self.clock[min(record, self.length)])

    def record_after(self, time: float) -> int:
        return bisect.bisect_right(range(self.length), time, key=self.time)

    def count_unblamed(self, start: int) -> int:
        return int(np.unpackbits(self.unblamed)[start:].sum())


def result_of(
    expect: Expectations, calls: Sequence[CollectiveRecord], blame: Blame, *, bitwise: bool, with_grades: bool
) -> FileResult:
    d, trace = expect.distances, expect.target.trace
    suspects = [(candidate.shown_by, as_suspect(candidate, expect)) for candidate in blame.candidates]
    if bitwise:  # a replay would pass a last bit, so what is left to ask is whether it is more than rounding
        command = shlex.join(["msprobe", "compare", str(trace.reader.path), str(d.golden.trace.reader.path)])
        suspects = [(record, replace(suspect, command=command)) for record, suspect in suspects]
    flips = [(at, _flip_facts(expect, at)) for at in blame.flips[:FLIPS_KEPT]]
    # If only one run has skipped its update, the weights differ from now on, which is no new cause.
    history = replace(blame.history, has_diverged=True) if d.set_aside.doubts else blame.history
    return FileResult(
        file=trace.reader,
        length=len(trace),
        suspects=suspects,
        flips=flips,
        notes=blame.notes,
        doubts=blame.doubts,
        graded=grade_comparison(expect, None if bitwise else blame) if with_grades else None,
        had_diverged=blame.context.history.has_diverged,
        history=history,
        unblamed=np.packbits((blame.blamed_for == NONE) & (expect.output_error > 0)),
        collective_errors=collective_errors(expect, calls),
        has_unseen_links=d.is_sharded or (not calls and trace.header.is_multi_rank),
        clock=np.maximum.accumulate(d.golden_of).astype(np.int32) if d.is_sharded else None,
    )


def _flip_facts(expect: Expectations, record: int) -> dict[str, Any]:
    """With the first decision that changed, if the dumps show it."""
    target, trace = expect.target, expect.target.trace
    facts = {"name": trace.name(record), "module": target.module(record), "step": trace.step, "rank": trace.rank}
    for change in choices.changes(expect.distances, record)[:1]:
        facts |= choices.facts_of(change)
    return facts
