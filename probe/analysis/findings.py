"""The result that `compare`, `check` and `overflow_check` share. Text and JSON are views of it."""

import enum
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from probe.analysis.sheets import Sheet
from probe.records import PHASES
from probe.store.trace import Trace
from probe.text import printable

Verdict = Literal["identical", "agrees", "diverged", "inconclusive"]


class Cause(str, enum.Enum):
    COMPUTATION = "computation"
    ARGUMENT = "argument"
    INPUT_DATA = "input data"
    WEIGHTS = "weights"
    RANDOM_NUMBERS = "random numbers"
    CHANGED_TENSOR = "changed tensor"
    OVERFLOW = "overflow"
    EXCEPTION = "exception"

    def __str__(self) -> str:
        return self.value


class _AlsoByKey:
    """So that code written against the JSON works on the objects."""

    def __getitem__(self, key: str) -> Any:
        if key not in vars(self):
            raise KeyError(key)
        return vars(self)[key]


@dataclass(frozen=True, repr=False)
class Suspect(_AlsoByKey):
    name: str
    op: str
    module: str
    phase: str
    step: int
    rank: int
    source: str
    reason: str
    cause: Cause
    code: str = ""  # the text of the source line
    spoils: int | None = None  # how many later records differ because of it
    command: str = ""  # confirms or narrows it
    evidence: Mapping[str, Any] = field(default_factory=dict)
    index: int | None = None  # of its record among those of its step and rank

    def __repr__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        return printable(f"<Suspect {self.name}{where}, step {self.step}, rank {self.rank}: {self.reason}>")


@dataclass(frozen=True)
class Coverage(_AlsoByKey):
    """In records. For the commands that take one dump, `target_only` counts those that could not be judged."""

    compared: int = 0
    target_only: int = 0
    golden_only: int = 0


@dataclass(frozen=True, repr=False)
class Result:
    verdict: Verdict
    suspects: list[Suspect]  # earliest cause first; empty unless the verdict is "diverged"
    coverage: Coverage
    summary: str  # one sentence for a verdict that has no suspect
    notes: list[str] = field(default_factory=list)  # what limits the verdict
    details: Mapping[str, Any] = field(default_factory=dict)  # more keys for the JSON, particular to the command
    # How each record fared, if the analysis was asked to itemise; else `_again` runs it once more, and asks.
    _sheets: Sequence[Sheet] | None = field(default=None, compare=False)
    _again: "Callable[[], Result] | None" = field(default=None, compare=False)

    def __repr__(self) -> str:
        finding = f"{self.suspects[0].name}: {self.suspects[0].reason}" if self.suspects else self.summary
        return printable(f"<{self.verdict}: {finding}>")

    def __str__(self) -> str:
        """The verdict as the command prints it."""
        from probe.report.verdict import as_text

        return as_text(self)

    def rows(self) -> list[dict[str, Any]]:
        """A flat dict for each record, ready for `pandas.DataFrame`. The dumps must still be there."""
        from probe.analysis.entries import Entries
        from probe.analysis.grading import graded_sheets

        return [row for sheet in graded_sheets(self) for row in Entries(sheet).rows()]


def suspect_at(trace: Trace, index: int, reason: str, cause: Cause, **more: Any) -> Suspect:
    row = trace.records[index]
    stack = trace.stack(int(row["stack"]))
    op, module = trace.string(int(row["op"])), trace.string(int(row["module"]))
    place = (trace.name(index), op, module, PHASES[row["phase"]], trace.step, trace.rank, stack.source)
    return Suspect(*place, reason, cause, stack.code, index=int(index), **more)


def rerun_command(trace: Trace, folder: str, *options: str, then: str = "", remark: str = "") -> str:
    """The `msprobe dump` that records this step again, with other options, and the command that follows it."""
    remarks = [remark] * bool(remark)
    if not (program := trace.header.get("command")):
        script = trace.header.get("script") or "train.py"
        program = script.split() if script.startswith("-m ") else [script]
        remarks.append("set these in the script's debugger")  # or else `msprobe dump` steps aside
    size = trace.header.get("world_size", 1)
    launcher = ["torchrun", "--nproc-per-node", str(size), "-m", "probe"] if size > 1 else ["msprobe"]
    ranks = ["--rank", str(trace.rank)] * (size > 1)
    command = shlex.join([*launcher, "dump", "-o", folder, *options, "--step", str(trace.step), *ranks, *program])
    return command + f" && {then}" * bool(then) + f"  # {', '.join(remarks)}" * bool(remarks)
