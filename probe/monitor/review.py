"""Finds the earliest anomalies of a run: in its ranks' `anomaly.json`, or by applying rules to its statistics."""

import heapq
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from probe.config.schema import Numbers
from probe.errors import ProbeError
from probe.monitor import runs
from probe.monitor.anomalies import FILE_NAME, FOLDER_NAME, Anomaly, Detector, read_anomalies
from probe.monitor.outputs import csv_files, hdf5_file
from probe.monitor.rules import AnomalyTurbulence, make_rule
from probe.monitor.table import Table

DEFAULT_RULES = ({"rule_name": "AnomalyNan"}, {"rule_name": "AnomalyTurbulence", "args": {"threshold": 5}})
# What no healthy run shows, even in its first steps. The live rules may have been absent, or still warming up.
_GROSS_RULES = (
    {"rule_name": "AnomalyNan"},
    {"rule_name": "AnomalyTurbulence", "args": {"threshold": 1000, "warmup": 1}},
)


@dataclass
class Review:
    """What `msprobe anomalies` found in a run's folder."""

    folder: Path
    statistics: dict[int, Path]  # each rank's folder
    steps: Numbers
    anomalies: list[Anomaly] = field(default_factory=list)  # the earliest, causes first
    total: int = 0
    rank_count: int = 0
    has_judged: bool = False  # whether a rule is known to have seen a reading
    damaged: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    runs_by_rank: dict[int, list[runs.Run]] = field(default_factory=dict)  # empty if the folder holds one run

    def runs_of(self, anomaly: Anomaly) -> list[runs.Run]:
        """Those that have its step: several, if a later run repeated it. Empty if the folder holds one run."""
        return [run for run in self.runs_by_rank.get(anomaly.rank, []) if run.has(anomaly.step)]

    @property
    def all_runs(self) -> list[runs.Run]:
        """As the rank of the first anomaly saw them, or else the first rank. Empty if the folder holds one run."""
        ranks = [*(anomaly.rank for anomaly in self.anomalies[:1]), *self.runs_by_rank]
        return next((self.runs_by_rank[rank] for rank in ranks if rank in self.runs_by_rank), [])

    def tables(self, rank: int) -> Iterator[Table]:
        folder = self.statistics[rank]
        reader = hdf5_file if (folder / hdf5_file.FILE_NAME).exists() else csv_files
        return reader.read_tables(folder, rank, self.damaged.__setitem__)  # type: ignore[no-any-return]


def review_run(path: Path, *, top: int, steps: Numbers, rules: Sequence[Any] = ()) -> Review:
    """`path` is a monitor's `output_dir`, or any folder or file in it that holds anomalies or statistics."""
    if not path.exists():
        raise ProbeError(f"{path} does not exist. Give the monitor's output_dir.")
    try:
        review, files = Review(path if path.is_dir() else path.parent, _statistics(path), steps), _anomaly_files(path)
        for rank, folder in _rank_folders(path).items():
            if (folder / runs.FILE_NAME).exists():
                review.runs_by_rank[rank] = runs.read_runs(folder / runs.FILE_NAME, review.damaged.__setitem__)
    except OSError as error:
        raise ProbeError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
    if files and not rules:
        found = _recorded(review, files)
    elif review.statistics:
        if not rules:
            review.notes.append(f"There is no {FILE_NAME}, so AnomalyNan and AnomalyTurbulence:threshold=5 were used.")
        found = _detected(review, rules or DEFAULT_RULES)
    else:
        lacking = "no statistics in CSV or HDF5 to apply rules to" if rules else f"no {FILE_NAME} and no statistics"
        raise ProbeError(f"{path} holds {lacking}. Give the monitor's output_dir.")
    review.anomalies = heapq.nsmallest(top, _counted(review, found), key=Anomaly.position)
    if review.statistics and not rules and not review.anomalies:
        review.anomalies = heapq.nsmallest(top, _counted(review, _detected(review, _GROSS_RULES)), key=Anomaly.position)
        if review.anomalies:
            review.notes.append("The rules reported nothing, so the statistics were searched for NaN and gross jumps.")
    return review


def _counted(review: Review, anomalies: Iterator[Anomaly]) -> Iterator[Anomaly]:
    for anomaly in anomalies:
        if anomaly.step in review.steps:
            review.total += 1
            yield anomaly


def _recorded(review: Review, files: list[Path]) -> Iterator[Anomaly]:
    review.rank_count = len(files)
    for path in files:
        anomalies, problem = read_anomalies(path)
        if problem is not None:
            review.damaged[path] = problem
        # Event files cannot be read back, but show that there were readings.
        events = path.absolute().parent.parent.parent.glob("rank_*/events.out.tfevents.*")
        review.has_judged |= bool(anomalies) or any(events)
        yield from anomalies


def _detected(review: Review, entries: Sequence[Any]) -> Iterator[Anomaly]:
    review.rank_count, longest, warmup = len(review.statistics), 0, 0
    for rank in review.statistics:
        rules = [make_rule(entry, "the rules") for entry in entries]  # each rank has its own history
        warmup = max((rule.warmup for rule in rules if isinstance(rule, AnomalyTurbulence)), default=0)
        detector = Detector(rules, _refuse)
        for count, table in enumerate(review.tables(rank), 1):
            longest = max(longest, count)
            is_ready = any(not isinstance(rule, AnomalyTurbulence) or count > rule.warmup for rule in rules)
            review.has_judged |= is_ready and table.step in review.steps and bool(table.metrics)
            yield from detector.detect(table)
    if 0 < longest <= warmup and entries is not _GROSS_RULES:
        review.notes.append(
            f"AnomalyTurbulence was still warming up when the {longest} recorded steps ended. "
            "To judge so short a run: --rule AnomalyTurbulence:threshold=5,warmup=1"
        )


def _refuse(error: Exception) -> None:
    raise ProbeError(f"A rule failed: {type(error).__name__}: {error}. Mend it.") from error


def _anomaly_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix == ".json" else []
    patterns = (FILE_NAME, f"rank*/{FILE_NAME}", f"{FOLDER_NAME}/rank*/{FILE_NAME}")
    return sorted(file for pattern in patterns for file in path.glob(pattern))


def _rank_folders(path: Path) -> dict[int, Path]:
    """Those of the monitor's `output_dir`, also where `path` is one rank's anomalies in it."""
    path = path.absolute()
    holder = next((folder for folder in (path, *list(path.parents)[:2]) if folder.name == FOLDER_NAME), None)
    return _by_rank(path if holder is None else holder)


def _statistics(path: Path) -> dict[int, Path]:
    return {rank: folder for rank, folder in _by_rank(path).items() if _has_statistics(folder)}


def _by_rank(path: Path) -> dict[int, Path]:
    path = path.absolute()
    path = path.parent if path.name == FOLDER_NAME or not path.is_dir() else path
    matches = ((re.fullmatch(r"rank_([0-9]+)", folder.name), folder) for folder in (path, *path.glob("rank_*")))
    return dict(sorted((int(match[1]), folder) for match, folder in matches if match))


def _has_statistics(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    names = (file.name for file in folder.iterdir())
    return any(name == hdf5_file.FILE_NAME or csv_files.ANY_NAME.match(name) for name in names)
