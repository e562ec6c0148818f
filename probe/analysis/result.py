"""The result that `compare`, `check` and `overflow_check` share: the verdict's rule, and its text and JSON."""

import collections
import dataclasses
import enum
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TextIO

from probe import redaction
from probe.analysis.equal_rows import EqualRows
from probe.analysis.grades import FileGrades, Grade
from probe.analysis.rows import RecordTable
from probe.errors import counted, printable, strict
from probe.records import PHASES
from probe.store.trace import Trace

Verdict = Literal["identical", "agrees", "diverged", "inconclusive"]

_RESOLVED = 2  # times the resolution; from there on, the sketches' own rounding adds little to an estimate


class Cause(str, enum.Enum):
    """Why a suspect differs. docs/verdicts.md explains each."""

    COMPUTATION = "computation"
    ARGUMENT = "argument"
    INPUT_DATA = "input data"
    WEIGHTS = "weights"
    RANDOM_NUMBERS = "random numbers"
    CHANGED_TENSOR = "changed tensor"
    OVERFLOW = "overflow"
    EXCEPTION = "exception"
    LOST_PRECISION = "lost precision"
    AMPLIFICATION = "amplification"
    TRAINING_STATE = "training state"

    def __str__(self) -> str:
        return self.value


class _AlsoByKey:
    """Lets attributes be read as keys, so that code written against the JSON works on the objects."""

    def __getitem__(self, key: str) -> Any:
        if key not in vars(self):
            raise KeyError(key)
        return vars(self)[key]


@dataclass(frozen=True, repr=False)
class Suspect(_AlsoByKey):
    """A record that is to blame, as the user is told of it."""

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
    process: str = ""  # the process or process group, if the job had several

    def __repr__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        return printable(f"<Suspect {self.name}{where}, {place_of(self)}: {self.reason}>")


def command_label(suspect: Suspect) -> str:
    """What its command is for. Once a replay has confirmed it, that is to go on from there."""
    return "Next" if suspect.evidence.get("confirmed") else "Confirm it"


def place_of(suspect: Suspect) -> str:
    return f"step {suspect.step}, rank {suspect.rank}" + (f" of {suspect.process}" if suspect.process else "")


@dataclass(frozen=True)
class Coverage(_AlsoByKey):
    """How many records were compared. Of one dump, `target_only` counts those that could not be judged."""

    compared: int = 0
    target_only: int = 0
    golden_only: int = 0


@dataclass(frozen=True, repr=False)
class Result:
    """What `compare`, `check` or `overflow_check` found."""

    verdict: Verdict
    suspects: list[Suspect]  # earliest cause first; empty unless the verdict is "diverged"
    coverage: Coverage
    summary: str  # one sentence for a verdict that has no suspect
    notes: list[str] = field(default_factory=list)  # what limits the verdict
    details: Mapping[str, Any] = field(default_factory=dict)  # more keys for the JSON, particular to the command
    graded_files: Sequence[FileGrades] = field(default=(), compare=False)  # by step, then rank; only if asked for

    def __repr__(self) -> str:
        finding = f"{self.suspects[0].name}: {self.suspects[0].reason}" if self.suspects else self.summary
        return printable(f"<{self.verdict}: {finding}>")

    def __str__(self) -> str:
        """The verdict as the command prints it."""

        return as_text(self)

    def rows(self, *, skip_equal: bool = False) -> list[dict[str, Any]]:
        """A flat dict for each record, ready for `pandas.DataFrame`. The dumps must still be there.

        `skip_equal` leaves out the records whose tensors and arguments are all plainly equal in the two runs.
        """
        rows = []
        for table in map(RecordTable, self.graded_files):
            equal = EqualRows(table)
            for entry, row in zip(table, table.rows(), strict=True):
                if not (skip_equal and equal.has_record(entry)):
                    rows.append(row)
        return rows


@dataclass(frozen=True)
class Findings:
    """What a command hands back to `jobs.run_analysis`. The verdict follows from it by one rule for all commands."""

    suspects: list[Suspect]  # earliest cause first
    doubts: list[str]  # each rules out "agrees"
    coverage: Coverage
    summaries: Mapping[Verdict, str]  # the command's sentence for each verdict that it can reach
    notes: list[str]
    details: Mapping[str, Any] = field(default_factory=dict)
    graded_files: Sequence[FileGrades] = ()
    is_identical: bool = False

    @property
    def verdict(self) -> Verdict:
        if self.suspects:
            return "diverged"
        if self.doubts:
            return "inconclusive"
        return "identical" if self.is_identical else "agrees"

    def as_result(self) -> Result:
        graded_files = _with_suspects(sorted(self.graded_files, key=lambda graded: graded.place), self.suspects)
        summary = self.summaries[self.verdict]
        return Result(self.verdict, self.suspects, self.coverage, summary, self.notes, self.details, list(graded_files))


def _with_suspects(graded_files: Sequence[FileGrades], suspects: Sequence[Suspect]) -> Iterator[FileGrades]:
    """Marks the suspects in the grades, and the records that repeat one in a later step or on another rank."""
    by_place: dict[tuple[int, int], dict[int, Suspect]] = collections.defaultdict(dict)
    for suspect in suspects:
        if suspect.index is not None:
            by_place[suspect.step, suspect.rank].setdefault(suspect.index, suspect)
    by_name = {(rank, s.name): s for s in reversed(suspects) for rank in s.evidence.get("ranks", [s.rank])}
    for graded in graded_files:
        (step, rank), grade, limit, remarks = graded.place, graded.grade.copy(), graded.limit.copy(), {**graded.remarks}
        for record, name in graded.first_errors.items():
            if (first := by_name.get((rank, name))) is not None and first.step <= step:
                grade[record] = Grade.SUSPECT
                remarks[record] = f"the same fault as in step {first.step} of rank {first.rank}"
        for record, suspect in by_place[step, rank].items():
            grade[record], remarks[record] = Grade.SUSPECT, suspect.reason
            if 0 < (expected := suspect.evidence.get("expected_error", 0.0)) < math.inf:
                limit[record] = expected  # the figure that its reason gives
        yield dataclasses.replace(graded, grade=grade, limit=limit, remarks=remarks)


def suspect_at(trace: Trace, index: int, reason: str, cause: Cause, **more: Any) -> Suspect:
    row = trace.records[index]
    stack = trace.stack(int(row["stack"]))
    op, module = trace.string(int(row["op"])), trace.string(int(row["module"]))
    place = (trace.name(index), op, module, PHASES[row["phase"]], trace.step, trace.rank, stack.source)
    return Suspect(*place, reason, cause, stack.code, index=int(index), **more)


def rerun_command(
    trace: Trace, folder: str, *options: str, then: str = "", remark: str = "", every_step: bool = False
) -> str:
    """The `msprobe dump` that records this step again, with other options, and the command that follows it."""
    header, remarks = trace.header, [remark] if remark else []
    if not (program := header.command):
        script = header.script or "train.py"
        program = script.split() if script.startswith("-m ") else [script]
        remarks.append("set these in the script's debugger")  # or else `msprobe dump` steps aside
    launcher, place = ["msprobe"], [] if every_step else ["--step", str(trace.step)]
    if header.is_multi_rank:
        place += ["--rank", str(trace.rank)]
        if not header.starts_ranks:
            launcher = ["torchrun", "--nproc-per-node", str(header.world_size), "-m", "probe"]
    command, variables = redaction.shell_line([*launcher, "dump", "-o", folder, *options, *place, *program])
    if variables:
        remarks.append(f"first set {' and '.join(variables)}")
    if then:
        command += f" && {then}"
    return f"{command}  # {', '.join(remarks)}" if remarks else command


# ---- text and JSON ----

_SCREEN = os.terminal_size((80, 24))  # where the real one is unknown
_SPARE_ROWS = 3  # for the paths of the table and the report, and the prompt
_BOLD, _RED, _GREEN, _YELLOW, _CYAN = "1", "1;31", "1;32", "1;33", "36"
_COLOURS = {"identical": _GREEN, "agrees": _GREEN, "diverged": _RED, "inconclusive": _YELLOW}


class _Budget(NamedTuple):
    """How much of a result the text may show."""

    described: int  # suspects
    named: int  # further suspects
    notes: int
    characters: int  # of a line


# The first that fits is used. Later suspects give way before notes, which say what limits the verdict.
_BUDGETS = (
    *(_Budget(described, 3, 6, 600) for described in (3, 2, 1)),
    *(_Budget(1, 1, notes, 400) for notes in (6, 4)),
    *(_Budget(1, 0, notes, 240) for notes in (4, 3, 2, 1, 0)),
    _Budget(1, 0, 0, 160),
)


class _Line(NamedTuple):
    """One line of the text."""

    text: str
    prefix: str = ""  # goes before the text, in colour
    colour: str = ""


def as_text(result: Result, stream: TextIO | None = None) -> str:
    """The verdict on one screen. For a terminal it is fitted to its size, and coloured unless NO_COLOR is set."""
    is_terminal = stream is not None and stream.isatty()
    size = os.get_terminal_size(stream.fileno()) if stream is not None and is_terminal else _SCREEN
    columns, rows = size if all(size) else _SCREEN
    for budget in _BUDGETS:
        lines = [line._replace(text=_clipped(line.text, budget.characters)) for line in _lines(result, budget)]
        if sum(-(-len(line.prefix + line.text) // columns) for line in lines) <= rows - _SPARE_ROWS:
            break
    in_colour = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if in_colour:
        lines = [x._replace(prefix=f"\x1b[{x.colour}m{x.prefix}\x1b[0m") if x.colour else x for x in lines]
    return "\n".join(line.prefix + line.text for line in lines)


def as_json(result: Result) -> str:
    content = {
        "verdict": result.verdict,
        "suspects": [dataclasses.asdict(suspect) for suspect in result.suspects],
        "coverage": dataclasses.asdict(result.coverage),
        "summary": result.summary,
        "notes": result.notes,
        **result.details,
    }
    return json.dumps(strict(content), indent=2, allow_nan=False)


def _lines(result: Result, budget: _Budget) -> Iterator[_Line]:
    verdict = _Line(f" {result.summary}", f"{result.verdict.capitalize()}.", _COLOURS[result.verdict])
    outcomes = outcomes_text(result)
    if not result.suspects:
        yield verdict
        if outcomes:
            yield _Line(f" {outcomes}", "Outcomes:", _BOLD)
    elif outcomes:
        yield verdict._replace(text=f" Outcomes: {outcomes}")
    for number, suspect in enumerate(result.suspects[: budget.described + budget.named]):
        title = f"{suspect.name}    {place_of(suspect)}"
        if number or outcomes:
            yield _Line(f" {title}", "Also:" if number else "First suspect:", _BOLD)
        else:
            yield verdict._replace(text=f" First suspect: {title}")
        if number < budget.described:
            yield from _describe(suspect, budget)
    if (more := len(result.suspects) - budget.described - budget.named) > 0:
        yield _Line(f"{counted(more, 'more suspect')}; --json or -o DIR lists all.")
    if result.suspects:
        yield _Line(result.summary)
    yield from (_Line(f" {note}", "Note:", _YELLOW) for note in result.notes[: budget.notes])
    if (more := len(result.notes) - budget.notes) > 0:
        yield _Line(f"{counted(more, 'more note')}; --json or -o DIR lists all.")


def outcomes_text(result: Result) -> str:
    """How far apart the runs end. Empty for a command that has one run, and for identical ones."""
    outcomes = {} if result.verdict == "identical" else result.details.get("outcomes", {})
    nonfinite = [kind for kind, outcome in outcomes.items() if outcome.get("error") == math.inf]
    texts = [_outcome_text(kind, outcome) for kind, outcome in outcomes.items() if kind not in nonfinite]
    if nonfinite:
        texts.append(f"NaN or Inf in one run's {', '.join(nonfinite)}")
    return ", ".join(texts)


def _outcome_text(kind: str, outcome: Mapping[str, Any]) -> str:
    if kind == "token":
        return _token_text(outcome)
    if not outcome["error"]:
        return f"{kind} equal"
    if "target" in outcome:
        return f"{kind} {outcome_values(outcome)}"
    if bound := unresolved_bound(outcome):
        return f"{kind} off by under {bound:.1e}"
    return f"{kind} off by {outcome['error']:.0e}"


def outcome_values(outcome: Mapping[str, Any]) -> str:
    """For one that is a single number: both runs', with enough digits to tell them apart."""
    error = outcome["error"]
    digits = min(max(4, 2 - math.floor(math.log10(error))), 9) if 0 < error < math.inf else 6
    ours, theirs = (f"{outcome[run]:.{digits}g}" for run in ("target", "golden"))
    return f"{ours} against {theirs}" if error else ours


def unresolved_bound(outcome: Mapping[str, Any]) -> float | None:
    """All that can be said of an error which is mostly the rounding of the sketches themselves."""
    bound: float = _RESOLVED * outcome.get("resolution", 0.0)
    return bound if 0 < outcome["error"] < bound else None


def _token_text(token: Mapping[str, Any]) -> str:
    place = f"new token {token['index']}" + (f" of step {token['step']}" if token["step"] else "")
    if "target" not in token:
        return f"{place} is the first that differs"
    margin = "" if token["margin"] is None else f", margin {token['margin']:.2g}"
    choice = f"sequence {token['sequence']}: {token['target']} against {token['golden']}{margin}"
    return f"{place} is the first that differs ({choice})"


def _describe(suspect: Suspect, budget: _Budget) -> Iterator[_Line]:
    if place := ", ".join(filter(None, (suspect.module, suspect.source))):
        yield _Line(f"  in {place}" + (f":  {suspect.code:.80}" if suspect.code else ""))
    yield _Line(f"  {suspect.reason}")
    if suspect.spoils:
        yield _Line(f"  it spoils {counted(suspect.spoils, 'later record')}")
    if suspect.command:
        is_whole = len(printable(suspect.command)) < budget.characters  # part of a command is of no use
        command = suspect.command if is_whole else "the command is long; --json has it"
        yield _Line(f" {command}", f"  {command_label(suspect)}:", _CYAN)


def _clipped(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length * 2 // 3]}...{text[3 - length // 3 :]}"
