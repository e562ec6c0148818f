"""The format `csv`, in mindstudio-probe's layout: `rank_<R>/<monitor>_step<a>-<b>.csv`."""

import csv
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from probe.errors import ProbeError, inert
from probe.monitor.config import MonitorConfig
from probe.monitor.outputs import Writer
from probe.monitor.outputs.csv_lines import read_lines
from probe.monitor.table import SKIPPED, STATISTICS, Metric, Table
from probe.records import Array

FILE_NAME = re.compile(r"(\w+)_step([0-9]+)-([0-9]+)\.csv")
ANY_NAME = re.compile(r"\w+_step[0-9]+-[0-9]+")  # how that of a copy or a workbook begins too

_STEP = "\0"  # stands for the step in a template; `inert` leaves it in no name
_FORMATS = dict.fromkeys(STATISTICS, "%.9g") | {"nans": "%d.0"}  # nine digits tell any two float32 apart
_HEADER_START = b"vpp_stage,step,module_name,scope,"
_TAIL_BYTES = 1 << 16
# The files of a step do not say how their rows were interleaved, so they are put in the order of a step's phases.
_PHASES = ("forward", "backward", "unreduced", "comm", "unclipped", "reduced", "param_origin", "exp_avg", "exp_avg_sq")
_SCOPE_ORDER = {scope: index for index, scope in enumerate(_PHASES)} | {SKIPPED: len(_PHASES) + 1}


class _Template(NamedTuple):
    """One monitor's lines, lacking only the numbers."""

    header: bytes
    text: bytes
    cells: tuple[Array, ...]  # index a table's values


class CsvWriter(Writer):
    """Appends a step to each monitor's file in a single write."""

    def __init__(self, config: MonitorConfig, rank: int, ops: Mapping[str, tuple[str, ...]]) -> None:
        super().__init__(config, rank, ops)
        self._layout: tuple[list[Metric], list[int]] | None = None
        self._templates: dict[str, _Template] = {}
        self._paths: dict[str, str] = {}  # the file that each monitor last wrote to
        for monitor, path in _latest_files(self.folder).items():
            if _is_as_written(path):
                _end_last_line(path)
            if monitor in ops and int(path.stem.rpartition("-")[2]) > (self.last_step(self.folder) or 0):
                self._check_header(monitor, path)

    def write(self, table: Table) -> None:
        if (layout := (table.metrics, table.micro_steps)) != self._layout:  # most steps are like the one before
            self._layout, self._templates = layout, self._lay_out(table)
        size = self.config.step_count_per_record
        first = table.step - (table.step - self.config.start_step) % size
        for monitor, template in self._templates.items():
            text = template.text.replace(_STEP.encode(), b"%d" % table.step)
            lines = text % tuple(table.values[template.cells].ravel().tolist())
            self._append(monitor, f"{self.folder}/{monitor}_step{first}-{first + size - 1}.csv", lines)

    def _append(self, monitor: str, path: str, lines: bytes) -> None:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            size = os.fstat(descriptor).st_size
            if size and path != self._paths.get(monitor):
                self._check_header(monitor, Path(path))
            self._paths[monitor] = path
            data = lines if size else self._templates[monitor].header + lines
            if os.write(descriptor, data) < len(data):
                os.ftruncate(descriptor, size)
                raise OSError("the disk is full")
        finally:
            os.close(descriptor)

    def _header(self, monitor: str) -> bytes:
        columns = ["vpp_stage", "step", "module_name", "scope"]
        if monitor == "weight_grad":
            columns.append("micro_step")
        return f"{','.join([*columns, *self.ops[monitor]])}\n".encode()

    def _check_header(self, monitor: str, path: Path) -> None:
        with path.open("rb") as file:
            if file.readline().strip() not in (b"", self._header(monitor).strip()):
                fault = (
                    "has other columns than the config's ops" if _is_as_written(path) else "was saved in another form"
                )
                raise ProbeError(f"{path} {fault}, so the monitor cannot add to it. Restore it, or change output_dir.")

    def _lay_out(self, table: Table) -> dict[str, _Template]:
        rows: dict[str, list[int]] = {}
        for row, metric in enumerate(table.metrics):
            rows.setdefault(metric.monitor, []).append(row)
        templates = {}
        for monitor, own in rows.items():
            numbers = ",".join(_FORMATS[op] for op in self.ops[monitor])
            lines = [f"{_label(table.metrics[row], table.micro_steps[row])},{numbers}\n" for row in own]
            columns = [STATISTICS.index(op) for op in self.ops[monitor]]
            templates[monitor] = _Template(self._header(monitor), "".join(lines).encode(), np.ix_(own, columns))
        return templates

    @staticmethod
    def last_step(folder: Path) -> int | None:
        steps = []
        for monitor, path in _latest_files(folder).items():
            if not _is_as_written(path):
                steps += [step for step, _, _ in read_lines(path, monitor, lambda *_: None)]
                continue
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
                found = re.findall(rb"\n-?[0-9]*,([0-9]+),[^\n]*(?=\n)", file.read())
            steps += [int(step) for step in found]
        return max(steps, default=None)


def _label(metric: Metric, micro_step: int) -> str:
    stage = "" if metric.vpp_stage is None else metric.vpp_stage
    micro = f",{micro_step + 1}" if metric.monitor == "weight_grad" else ""
    return f"{stage},{_STEP},{_cell(metric.name)},{_cell(metric.scope)}{micro}"


def _cell(text: str) -> str:
    text = inert(text).replace("%", "%%")
    return '"{}"'.format(text.replace('"', '""')) if "," in text or '"' in text else text


def _files(folder: Path) -> list[tuple[int, str, Path]]:
    """With their first step and their monitor, in order."""
    matches = (FILE_NAME.fullmatch(name) for name in os.listdir(folder))  # noqa: PTH208 - there may be millions
    return sorted((int(match[2]), match[1], folder / match[0]) for match in matches if match)


def _latest_files(folder: Path) -> dict[str, Path]:
    """A kill may have left the very last one empty."""
    latest: dict[str, Path] = {}
    for _, monitor, path in reversed(_files(folder)):
        if monitor not in latest and path.stat().st_size:
            latest[monitor] = path
    return latest


def _is_as_written(path: Path) -> bool:
    """False for a file that a spreadsheet has saved in another form."""
    with path.open("rb") as file:
        first = file.readline(_TAIL_BYTES).rstrip()
    return b"\r" not in first and _HEADER_START.startswith(first[: len(_HEADER_START)])


def _end_last_line(path: Path) -> None:
    """One that a kill has torn is dropped. One that only lacks its line end, as an editor may leave it, is kept."""
    with path.open("r+b") as file:
        columns = file.readline().count(b",") + 1
        start = file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        tail = file.read()
        before, newline, last = tail.rpartition(b"\n")
        cells = next(csv.reader([last.decode(errors="replace")]), [])
        if newline and len(cells) == columns and cells[-1]:
            file.write(b"\n")
        elif last:
            file.truncate(start + len(before + newline))


def read_tables(folder: Path, rank: int, on_damage: Callable[[Path, str], None]) -> Iterator[Table]:
    """Also mindstudio-probe's own files."""
    names = set(os.listdir(folder))  # noqa: PTH208 - there may be millions
    for renamed in filter(None, map(ANY_NAME.match, sorted(names))):
        if f"{renamed[0]}.csv" not in names:
            on_damage(folder / renamed.string, f"was not read. Save it as CSV, under the name {renamed[0]}.csv")
    every = _files(folder)
    for first, _, path in every:
        if first < every[-1][0] and path.is_file() and not path.stat().st_size:
            on_damage(path, "is empty")
    for _, files in itertools.groupby(every, key=lambda file: file[0]):
        lines = [line for _, monitor, path in files for line in read_lines(path, monitor, on_damage)]
        lines.sort(key=lambda line: (line[0], _SCOPE_ORDER.get(line[1].scope, len(_PHASES))))
        for step, own in itertools.groupby(lines, key=lambda line: line[0]):
            _, metrics, cells = zip(*own, strict=True)
            known = np.array([[cell is not None for cell in row] for row in cells])
            yield Table(rank, step, list(metrics), [0] * len(metrics), np.array(cells, np.float64), known)
