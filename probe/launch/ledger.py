"""Gives each process of a job its name and its folder, through a small file that those on one machine share.

The ranks of one process group share a folder, and a process outside any group has one of its own. One of these
folders is the dump's own, and the others lie under `processes/`. Which one it is does not depend on who comes first:
it is that of the first group, or else of the main process, or else the first by name. So a process may find that
another has moved its files.

| entry    | says |
|----------|------|
| started  | the lineage of a program's parent, and the program's token |
| actor    | the id of a Ray actor, and its lineage |
| recorded | a name that is taken |
| joined   | the address and size of a process group, a rank, and the group's name |
| top      | the name and run of whoever has the dump's own folder |
| others   | that the first process is a `parent`, is `watched` from outside, or has `warned` of an empty dump |
"""

import contextlib
import fcntl
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from probe.launch.startup.process import ROOT, Job
from probe.run import Destination
from probe.store.dump import death_notice
from probe.store.folders import in_natural_order, process_folder, step_path

_FIRST_GROUP = "group-1"
_LONGEST_NAME = 120
_HEADER_WITHIN = 1 << 16  # bytes from the start of a step file


class Membership(NamedTuple):
    """A process's place in a process group of several ranks."""

    rank: int
    size: int
    address: str  # where its ranks met, which tells it from another group that runs at the same time. May be empty.


class ProcessDestination(Destination):
    """Where one process of a job writes. Making it takes a name, but the folder is taken only with the first file."""

    def __init__(
        self, job: Job, dump_path: Path, lineage: str, group: Membership | None, *, host: str, overwrite: bool
    ) -> None:
        """`host` sets this job apart from those that write to the same dump from elsewhere, and may be empty."""
        super().__init__(dump_path)
        self.group = group
        self._job, self._overwrite = job, overwrite
        with self._locked():
            taken = {name for (name,) in job.entries("recorded")}
            self.origin = _name_of(job, lineage, host)
            self.name = self._join(group) if group else _unique(self.origin, taken)
            job.add("recorded", self.name)
        self._identity = None if host else job.ledger.rpartition("-")[2]
        self._may_be_top = self.name == _FIRST_GROUP if group else not host

    def world_size(self) -> int:
        return self.group.size if self.group else 1

    def header(self) -> dict[str, Any]:
        return {"process": self.name, "origin": self.origin, "job": self._identity}

    def folder(self) -> Path:
        tops = self._job.entries("top") if self._may_be_top else []
        if self._may_be_top and (not tops or _precedence(self.name) <= _precedence(tops[-1][0])):
            return self.dump_path
        return process_folder(self.dump_path, self.name)

    def is_taken(self, path: Path) -> bool:
        """The file of a process that has to make way is not in the way."""
        with self._locked():
            tops = self._job.entries("top")
            return os.path.lexists(path) and not (tops and tops[-1][0] != self.name and _is_of_run(path, tops[-1][1]))

    @contextlib.contextmanager
    def creating(self, step: int, rank: int, run: str) -> Iterator[Path]:
        with self._locked():
            folder, tops = self.folder(), self._job.entries("top")
            if folder == self.dump_path and (not tops or tops[-1][0] != self.name):
                if tops:
                    self._move_away(*tops[-1])
                self._job.add("top", self.name, run)
            yield step_path(folder, step, rank)

    def _join(self, group: Membership) -> str:
        """The name of the first group at this address that lacks this rank. A job may use one address many times."""
        joined = self._job.entries("joined")
        names = list(dict.fromkeys(name for *_, name in joined))
        candidates = {name for _, size, _, name in joined if int(size) == group.size}
        candidates -= {name for address, *_, name in joined if address and group.address not in ("", address)}
        candidates -= {name for _, _, rank, name in joined if int(rank) == group.rank}
        name = next((name for name in names if name in candidates), f"group-{len(names) + 1}")
        self._job.add("joined", group.address, group.size, group.rank, name)
        return name

    def _move_away(self, name: str, run: str) -> None:
        """Its process may go on writing to a file that is open."""
        for file in list(self.dump_path.glob("step*/rank0.h5")):
            if _is_of_run(file, run):
                moved = process_folder(self.dump_path, name) / file.relative_to(self.dump_path)
                if moved.exists() and not self._overwrite:
                    raise FileExistsError(f"{moved} exists already")
                moved.parent.mkdir(parents=True, exist_ok=True)
                file.replace(moved)
                with contextlib.suppress(FileNotFoundError):
                    death_notice(file).replace(death_notice(moved))
                with contextlib.suppress(OSError):
                    file.parent.rmdir()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = self._job.open_ledger()
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile has the descriptor too
            os.close(descriptor)


def _name_of(job: Job, lineage: str, host: str) -> str:
    """Such as "main", "worker-2" or "train-1.worker-2"."""
    labels = _labels_of(job, lineage)
    if len(labels) > 1 and labels[0] == ROOT:
        del labels[0]
    return ".".join(filter(None, (host, *labels)))[-_LONGEST_NAME:].lstrip(".")


def _labels_of(job: Job, lineage: str) -> list[str]:
    parent, _, token = lineage.rpartition("/")
    if token.startswith("~"):
        known = [own for actor, own in job.entries("actor") if actor == token[1:]]
        return _labels_of(job, known[0]) if known else ["actor"]
    if token.startswith("@"):
        # By now the siblings that started earlier have had the time of an import of torch to say so.
        label = token.partition(":")[0]
        siblings = {own for theirs, own in job.entries("started") if theirs == parent and own.startswith(f"{label}:")}
        token = f"{label[1:]}-{sorted(siblings | {token}, key=_start_of).index(token) + 1}"
    return [*_labels_of(job, parent), token] if parent else [token]


def _start_of(token: str) -> tuple[int, int]:
    _, pid, ticks = token.split(":")
    return int(ticks), int(pid)


def _unique(name: str, taken: set[str]) -> str:
    """A script named group.py must not take the name of a process group."""
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(one for one in candidates if one not in taken and not re.fullmatch(r"group-\d+", one))


def _precedence(name: str) -> tuple[Any, ...]:
    return name != _FIRST_GROUP, name != ROOT, in_natural_order(name)


def _is_of_run(file: Path, run: str) -> bool:
    """Without HDF5, which cannot open a file that this process has inherited open from its parent."""
    try:
        with file.open("rb") as stream:
            return run.encode() in stream.read(_HEADER_WITHIN)
    except OSError:
        return False
