"""Anomalies: finding them with rules, their order of cause and effect, and `anomaly.json`."""

import dataclasses
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probe.monitor.rules import Rule, judged_rows
from probe.monitor.table import Metric, Table
from probe.store.drafts import drafted

FILE_NAME, FOLDER_NAME = "anomaly.json", "anomaly_detected"

# mindstudio-probe's words for scopes, which end an anomaly's tag.
_KINDS = {"forward": "actv", "backward": "actv_grad", "unreduced": "acc_grad", "reduced": "post_grad"}
_FORWARD, _BACKWARD, _OPTIMIZER = range(3)
_STAGES = {"actv": _FORWARD} | dict.fromkeys(
    ("actv_grad", "acc_grad", "pre_grad", "comm", "unclipped", "post_grad"), _BACKWARD
)
_END = b"\n}\n"

# A repeat is an anomaly of a metric that had one in the step before. A run that has turned to NaN for good would fill
# the disk with them, so past this many a step keeps only its earliest anomaly and the new ones.
_MAX_REPEATS = 10_000


@dataclass(frozen=True)
class Anomaly:
    """A reading that a rule fired on, with the fields of an entry of `anomaly.json`."""

    rank: int
    step: int
    micro_step: int
    pp_stage: int
    vpp_stage: int
    call_id: int
    tag_name: str
    message: str
    group_mates: list[int]

    @classmethod
    def of(cls, entry: Any) -> "Anomaly | None":
        """From an entry of a file. None if a field is missing, or of the wrong type."""
        if not isinstance(entry, dict):
            return None
        entry = entry | {"group_mates": entry.get("group_mates") or []}
        kinds = {field.name: getattr(field.type, "__origin__", field.type) for field in dataclasses.fields(cls)}
        is_whole = all(type(entry.get(name)) is kind for name, kind in kinds.items())
        return cls(**{name: entry[name] for name in kinds}) if is_whole else None

    @property
    def key(self) -> str:
        return f"{self.tag_name}_step_{self.step}_call_{self.call_id}"

    @property
    def name(self) -> str:
        """Of its metric, which is the same on every rank."""
        return re.sub(r"/rank\d+(?=/)", "", self.tag_name).rpartition("/")[0] or self.tag_name

    @property
    def kind(self) -> str:
        return self.tag_name.rpartition("/")[2]

    @property
    def stage(self) -> int:
        return _STAGES.get(self.kind, _OPTIMIZER)

    @property
    def stage_name(self) -> str:
        return ("forward", "backward", "optimizer")[self.stage]

    def position(self) -> tuple[int, ...]:
        """Causes sort before their effects. Gradients run through a pipeline from its end."""
        way = 1 if self.stage == _FORWARD else -1
        place = (way * self.vpp_stage, way * self.pp_stage, self.call_id)
        return self.step, self.micro_step, self.stage, *place, self.rank


class Detector:
    """Applies rules to one rank's tables, step after step."""

    def __init__(
        self,
        rules: Sequence[Rule],
        on_error: Callable[[Exception], None],
        pp_stage: int = 0,
        group_mates: list[int] | None = None,
    ) -> None:
        self._rules, self._on_error, self._pp_stage, self._group_mates = rules, on_error, pp_stage, group_mates
        self._firing: set[Metric] = set()
        self._repeats = 0

    def detect(self, table: Table) -> list[Anomaly]:
        """One anomaly for each metric, however many rules fire on however many of its readings."""
        judged = judged_rows(table)
        findings: dict[int, list[str]] = {}
        for rule in self._rules:
            try:
                for row, finding in rule._scan(table, judged):
                    findings.setdefault(row, []).append(f"{type(rule).__name__}: {finding}")
            except Exception as error:  # a user's rule must not silence the others
                self._on_error(error)
        first_rows = {table.metrics[row]: row for row in sorted(findings, reverse=True)}
        repeated, self._firing = self._firing & first_rows.keys(), set(first_rows)
        self._repeats += len(repeated)
        found = [self._anomaly(table, row, findings[row]) for row in first_rows.values()]
        found.sort(key=Anomaly.position)
        if self._repeats <= _MAX_REPEATS:
            return found
        return found[:1] + [anomaly for anomaly in found[1:] if table.metrics[anomaly.call_id] not in repeated]

    def _anomaly(self, table: Table, row: int, findings: list[str]) -> Anomaly:
        metric = table.metrics[row]
        return Anomaly(
            rank=table.rank,
            step=table.step,
            micro_step=table.micro_steps[row],
            pp_stage=self._pp_stage,
            vpp_stage=max(metric.vpp_stage or 0, 0),
            call_id=row,
            tag_name=tag_of(metric, table.rank),
            message="; ".join(findings),
            group_mates=self._group_mates or [table.rank],
        )


def tag_of(metric: Metric, rank: int) -> str:
    return f"{metric.name}/rank{rank}/{_KINDS.get(metric.scope, metric.scope)}"


def as_object(anomalies: Iterable[Anomaly]) -> dict[str, Any]:
    """The JSON object of the anomalies, in order. A key is made unique, since a foreign one may lack its rank."""
    entries: dict[str, Any] = {}
    for anomaly in anomalies:
        key = anomaly.key if anomaly.key not in entries else f"{anomaly.key}_{len(entries)}"
        entries[key] = dataclasses.asdict(anomaly)
    return entries


def read_anomalies(path: Path) -> tuple[list[Anomaly], str | None]:
    """All that can be read, and what is wrong with the file."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        return [], f"cannot be read ({error.strerror})"
    problem = None
    try:
        content = json.loads(text)
        if not isinstance(content, dict):
            return [], "does not hold a JSON object"
        entries = list(content.values())
    except (ValueError, RecursionError):
        entries, problem = _salvage(text), "is not valid JSON"
    found = [anomaly for anomaly in map(Anomaly.of, entries) if anomaly is not None]
    if problem is None and len(found) < len(entries):
        problem = f"has entries with missing or wrong fields ({len(entries) - len(found):,})"
    return found, problem


def _salvage(text: str) -> list[Any]:
    entries = []
    for start in re.finditer(r'":\s*(?=\{\s*"rank")', text):
        try:
            entries.append(json.JSONDecoder().raw_decode(text, start.end())[0])
        except (ValueError, RecursionError):
            continue
    return entries


class AnomalyFile:
    """One rank's `anomaly.json`. Each change replaces it whole, so that it is valid JSON whenever its writer dies."""

    def __init__(self, output_dir: Path, rank: int) -> None:
        self._path = path = output_dir / FOLDER_NAME / f"rank{rank}" / FILE_NAME
        earlier, problem = read_anomalies(path) if path.exists() else ([], None)
        if problem is not None:
            path.with_suffix(".damaged").write_bytes(path.read_bytes())
        self._earlier = {anomaly.key for anomaly in earlier}  # a run that repeats steps may find them again
        self._separator = b"," if earlier else b""
        with drafted(path, sole_writer=True) as draft:
            draft.write_bytes(b"{" + _lines(earlier) + _END)

    def append(self, anomalies: list[Anomaly]) -> None:
        if lines := _lines(anomaly for anomaly in anomalies if anomaly.key not in self._earlier):
            with drafted(self._path, sole_writer=True) as draft:
                shutil.copyfile(self._path, draft)
                with draft.open("r+b") as file:
                    file.seek(-len(_END), os.SEEK_END)
                    file.write(self._separator + lines + _END)
            self._separator = b","


def _lines(anomalies: Iterable[Anomaly]) -> bytes:
    return ",".join(
        f"\n {json.dumps(key)}: {json.dumps(entry)}" for key, entry in as_object(anomalies).items()
    ).encode()
