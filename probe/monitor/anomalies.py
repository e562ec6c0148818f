"""An anomaly, the order of cause and effect among anomalies, and `anomaly.json`."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probe.monitor.table import Metric

FILE_NAME, FOLDER_NAME = "anomaly.json", "anomaly_detected"

# mindstudio-probe's words for scopes, which end an anomaly's tag.
_KINDS = {"forward": "actv", "backward": "actv_grad", "unreduced": "acc_grad", "reduced": "post_grad"}
_FORWARD, _BACKWARD, _OPTIMIZER = range(3)
_STAGES = {"actv": _FORWARD} | dict.fromkeys(
    ("actv_grad", "acc_grad", "pre_grad", "comm", "unclipped", "post_grad"), _BACKWARD
)
_END = b"\n}\n"


@dataclass(frozen=True)
class Anomaly:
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
        """None if a field is missing, or of the wrong type."""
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
    def stage(self) -> int:
        return _STAGES.get(self.tag_name.rpartition("/")[2], _OPTIMIZER)

    @property
    def stage_name(self) -> str:
        return ("forward", "backward", "optimizer")[self.stage]

    def position(self) -> tuple[int, ...]:
        """Causes sort before their effects. Gradients run through a pipeline from its end."""
        way = 1 if self.stage == _FORWARD else -1
        place = (way * self.vpp_stage, way * self.pp_stage, self.call_id)
        return self.step, self.micro_step, self.stage, *place, self.rank


def tag_of(metric: Metric, rank: int) -> str:
    return f"{metric.name}/rank{rank}/{_KINDS.get(metric.scope, metric.scope)}"


def as_object(anomalies: Iterable[Anomaly]) -> dict[str, Any]:
    """In order. A key is made unique, since a file of another's making need not name its rank."""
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
    """Valid JSON after every step, at a cost that does not grow: one write replaces the closing brace."""

    def __init__(self, output_dir: Path, rank: int) -> None:
        self._path = path = output_dir / FOLDER_NAME / f"rank{rank}" / FILE_NAME
        path.parent.mkdir(parents=True, exist_ok=True)
        earlier, problem = read_anomalies(path) if path.exists() else ([], None)
        if problem is not None:
            path.with_suffix(".damaged").write_bytes(path.read_bytes())
        self._earlier = {anomaly.key for anomaly in earlier}  # a run that repeats steps may find them again
        self._is_empty = not earlier
        draft = path.with_suffix(".tmp")
        draft.write_bytes(b"{" + _lines(earlier) + _END)
        draft.replace(path)

    def append(self, anomalies: list[Anomaly]) -> None:
        if lines := _lines(anomaly for anomaly in anomalies if anomaly.key not in self._earlier):
            with self._path.open("r+b", buffering=0) as file:
                file.seek(-len(_END), os.SEEK_END)
                file.write(b"," * (not self._is_empty) + lines + _END)
            self._is_empty = False


def _lines(anomalies: Iterable[Anomaly]) -> bytes:
    return ",".join(
        f"\n {json.dumps(key)}: {json.dumps(entry)}" for key, entry in as_object(anomalies).items()
    ).encode()
