"""A dump folder, ours or mindstudio-probe's: its files by step and rank, and finding records by a pattern."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from probe import op_facts
from probe.errors import ProbeError, as_ranges, suggest, warn
from probe.records import Record
from probe.store.folders import PROCESSES, in_natural_order
from probe.store.mindstudio.reader import mindstudio_readers
from probe.store.reader import StepReader
from probe.store.schema import Status
from probe.store.trace import Trace


class Dump:
    """The step files under one path. Each is read when it is asked for.

    They are those of one process or process group. `others` holds the dumps of the job's further ones, by name.
    """

    def __init__(self, path: Path) -> None:
        folders = _process_folders(path)
        if folders and not any(path.glob("step*/rank*.h5")):  # as on a machine that ran only part of the job
            path = folders.pop(0)
        self.path = path
        self.others = {folder.name: Dump(folder) for folder in folders}
        self._readers: dict[tuple[int, int], StepReader] = {}
        for reader in _open_readers(path):
            if (other := self._readers.setdefault((reader.step, reader.rank), reader)) is not reader:
                raise ProbeError(f"{other.path} and {reader.path} hold the same step and rank. Move one of them away.")
        self._readers = dict(sorted(self._readers.items()))

    @property
    def process(self) -> str:
        """The name of the process or process group whose files these are."""
        return self.files()[0].header.process

    @property
    def steps(self) -> list[int]:
        return sorted({step for step, _ in self._readers})

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for _, rank in self._readers})

    @property
    def world_size(self) -> int:
        return max(file.header.world_size for file in self.files())

    @property
    def complete(self) -> bool:
        """Whether every step was recorded to its end."""
        return all(reader.status is Status.COMPLETE for reader in self._readers.values())

    @property
    def notes(self) -> list[str]:
        """What limits this dump: incomplete steps, opaque regions, errors of the probe, mixed runs."""
        places: dict[str, list[tuple[int, int]]] = {}
        for place, reader in self._readers.items():
            for note in reader.notes():
                places.setdefault(note["message"], []).append(place)
        notes = self.mixed_runs() + [f"{_describe(where)}: {message}" for message, where in places.items()]
        if self.others:
            folder = next(iter(self.others.values())).path.parent
            notes.append(f"this is {self.process}; {folder} holds the job's other processes: {', '.join(self.others)}")
        return notes

    def records(self, step: int | None = None, rank: int | None = None) -> Iterator[Record]:
        """By step, then rank, then in execution order. A module's record follows those of its contents."""
        for trace in self.traces(step, rank):
            yield from trace

    def files(self, step: int | None = None, rank: int | None = None) -> list[StepReader]:
        """The files of this step and rank, or of all. By step, then rank."""
        return [file for file in self._readers.values() if step in (None, file.step) and rank in (None, file.rank)]

    def file(self, step: int, rank: int) -> StepReader | None:
        return self._readers.get((step, rank))

    def traces(self, step: int | None = None, rank: int | None = None) -> Iterator[Trace]:
        """The same files as `files`, each read when its turn comes."""
        return map(Trace, self.files(step, rank))

    def require(self, step: int | None, rank: int | None) -> None:
        """Refuses a step or a rank that a user asked for and the dump lacks."""
        for noun, wanted, present in (("step", step, self.steps), ("rank", rank, self.ranks)):
            if wanted is not None and wanted not in present:
                raise ProbeError(f"{self.path} has no {noun} {wanted}. It has {noun} {as_ranges(present)}.")
        if not self.files(step, rank):
            raise ProbeError(f"{self.path} has no step {step} for rank {rank}. Leave out --step or --rank.")

    def mixed_runs(self) -> list[str]:
        """A note if the files come from more than one run."""
        runs: dict[int, dict[str, list[int]]] = {}
        for (step, rank), reader in self._readers.items():
            runs.setdefault(rank, {}).setdefault(reader.header.run, []).append(step)
        for rank, steps_by_run in runs.items():
            if len(steps_by_run) > 1:
                parts = "; ".join(f"step {as_ranges(steps)}" for steps in steps_by_run.values())
                return [f"{self.path} holds several runs ({len(steps_by_run)} for rank {rank}: {parts})"]
        sizes = sorted({reader.header.world_size for reader in self._readers.values()})
        return [f"{self.path} holds several runs (of world size {as_ranges(sizes)})"] if len(sizes) > 1 else []

    def __repr__(self) -> str:
        return f"<Dump {self.path}: steps {self.steps}, ranks {self.ranks}>"


DumpSource = Dump | str | os.PathLike[str]


def open_dump(path: "str | os.PathLike[str]") -> Dump:
    """Open a dump folder, one step's folder or one file."""
    dump = as_dump(path)
    for message in dump.mixed_runs():
        warn(message)
    return dump


def as_dump(source: DumpSource) -> Dump:
    if isinstance(source, Dump):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ProbeError(f"A dump is a path or the result of open_dump(), not {type(source).__name__}.")
    return Dump(Path(os.path.expanduser(source)))  # noqa: PTH111 - never raises


def _describe(places: list[tuple[int, int]]) -> str:
    steps, ranks = (sorted(set(numbers)) for numbers in zip(*places, strict=True))
    return f"step {as_ranges(steps)}, rank {as_ranges(ranks)}"


def _process_folders(path: Path) -> list[Path]:
    """One that may not be read is listed too, so that opening it says so."""
    try:
        folders = [folder for folder in (path / PROCESSES).iterdir() if folder.is_dir()]
    except OSError as error:
        if os.path.isdir(path / PROCESSES):  # noqa: PTH112 - never raises
            raise ProbeError(f"Cannot read {path / PROCESSES}: {error.strerror}. Check its permissions.") from error
        return []
    written = [folder for folder in folders if not os.access(folder, os.R_OK) or any(folder.glob("step*"))]
    return sorted(written, key=lambda folder: in_natural_order(folder.name))


def death_notice(file: Path) -> Path:
    """Beside a run's last file, if the program failed after finishing that. It holds the header's `run`."""
    return file.with_suffix(".died")


def died_after(file: StepReader) -> bool:
    with contextlib.suppress(OSError):
        return death_notice(file.path).read_bytes() == file.header.run.encode()
    return False


def _open_readers(path: Path) -> Sequence[StepReader]:
    try:
        if path.is_file():
            return mindstudio_readers(path) or [StepReader(path)]
        if not path.is_dir():
            raise ProbeError(f"{path} does not exist. Give a dump folder, one step's folder or one .h5 file.")
        folders = [path, *(folder for folder in path.glob("step*") if folder.is_dir())]
        files = [file for folder in folders for file in folder.iterdir()]  # `glob` would skip what it may not read
        ours = sorted(file for file in files if re.fullmatch(r"rank\d+\.h5", file.name))
        if readers := [StepReader(file) for file in ours] or mindstudio_readers(path):
            return readers
    except OSError as error:
        raise ProbeError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check the path and its permissions."
        ) from error
    inner = sorted({str(file.parent.parent) for name in ("rank*", "proc*") for file in path.glob(f"*/step*/{name}")})
    remedy = f"Did you mean {' or '.join(inner[:4])}?" if inner else "Give the folder that `msprobe dump -o` wrote."
    raise ProbeError(f"{path} holds no dump (no step<N>/rank<R>.h5). {remedy}")


def find(dump: Dump, pattern: str, step: int | None = None, rank: int | None = None) -> Iterator[tuple[Trace, int]]:
    """Each matching record's trace and row. Refuses a pattern that matches nothing.

    A record's whole name means that record. Any other text matches the names that contain it, and all that ran in
    the module of that path. With `*`, `?` or `[`, it must cover the whole name.
    """
    dump.require(step, rank)
    trace, found = None, False
    for trace in dump.traces(step, rank):
        for row in _matching_rows(trace, pattern) or _matching_rows(trace, pattern, respelt=True):
            found = True
            yield trace, row
    if not found:
        names = [trace.name(row) for row in range(min(len(trace), 20_000))] if trace else []
        hint = suggest(pattern, names)
        remedy = hint if hint.startswith("Did") else "`msprobe show DUMP '*'` lists them all."
        raise ProbeError(f"No record of {dump.path} matches {pattern!r}. {remedy}")


def _matching_rows(trace: Trace, pattern: str, *, respelt: bool = False) -> list[int]:
    names = [trace.name(row) for row in range(len(trace))]
    if respelt:  # either may say `Tensor.__add__` for `Tensor.add`
        pattern, *names = map(op_facts.respell_operators, (pattern, *names))
    if pattern in names:
        return [row for row, name in enumerate(names) if name == pattern]
    if any(wildcard in pattern for wildcard in "*?["):
        matches = re.compile(fnmatch.translate(pattern)).match
        return [row for row, name in enumerate(names) if matches(name)]
    modules = trace.records["module"].tolist()
    inside = {module for module in set(modules) if f"{trace.string(module)}.".startswith(f"{pattern}.")}
    return [row for row, name in enumerate(names) if pattern in name or modules[row] in inside]
