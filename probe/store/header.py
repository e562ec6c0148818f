"""The header of a step file: which step and rank it holds, how it was recorded, and what its writer could record."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from probe import redaction


@dataclass(frozen=True)
class Tool:
    """A program that writes dumps, and what it can record. Analysis asks for the ability, and not for the name."""

    name: str
    always_sketches: bool = True  # else a tensor whose values were not kept has only max, min, mean and norm
    always_nests: bool = True  # else the dump may not say which call made which
    records_every_op: bool = True  # else it leaves out views, casts, `empty` and others
    records_defaults: bool = True  # the arguments that a function filled in itself
    records_settings: bool = True  # versions, hardware, and the switches that change numbers


PRECISION_PROBE = Tool("precision-probe")
MINDSTUDIO = Tool(
    "mindstudio-probe",
    always_sketches=False,
    always_nests=False,
    records_every_op=False,
    records_defaults=False,
    records_settings=False,
)


@dataclass(frozen=True)
class Header:
    """What is known about a step file without reading its tables. docs/format.md lists the stored keys."""

    step: int
    rank: int
    run: str  # the same in all files that one debugger wrote
    world_size: int = 1
    command: Sequence[str] | None = None  # what followed `msprobe dump`
    starts_ranks: bool = False  # that command does so itself, and needs no launcher around it
    process: str = "main"  # the name of the job's process, or process group, that wrote the file
    origin: str = "main"  # the name of the process itself, also in a group. Two runs are paired by it.
    job: str | None = None  # the same in all files that one `msprobe dump` wrote, unless several write to one dump
    script: str | None = None
    fallbacks: str | None = None  # a sentence on the fused ops that ran in plain torch
    config: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    tool: Tool = PRECISION_PROBE

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Header":
        """An older file may hold secrets. Those of its command may turn up in its records too."""
        redaction.learn(stored.get("command") or ())
        stored = redaction.value("", stored)
        keys = ("command", "starts_ranks", "process", "origin", "job", "script", "fallbacks", "config", "settings")
        optional = {key: stored[key] for key in keys if key in stored}
        return cls(
            int(stored["step"]), int(stored["rank"]), stored["run"], int(stored.get("world_size", 1)), **optional
        )

    @property
    def task(self) -> str | None:
        return self.config.get("task")

    @property
    def level(self) -> str | None:
        return self.config.get("level")

    @property
    def records_ops(self) -> bool:
        return self.level != "L0"

    @property
    def records_modules(self) -> bool:
        """And with them, their parameters' gradients."""
        return self.level != "L1"

    @property
    def is_multi_rank(self) -> bool:
        return self.world_size > 1

    @property
    def selects_by_name(self) -> bool:
        """Whether `list` or `scope` chose the calls to record."""
        return bool(self.config.get("list") or self.config.get("scope"))

    @property
    def is_partial(self) -> bool:
        """Whether the records may begin in the middle of the model."""
        return self.selects_by_name or self.level == "debug"

    @property
    def leaves_out_ops(self) -> bool:
        """Whether ops may have run between two recorded ones without a record of their own."""
        is_filtered = self.config.get("risk_level", "ALL") != "ALL" or bool(self.config.get("drop_ops"))
        return self.is_partial or is_filtered or not self.tool.records_every_op

    def selects_like(self, other: "Header") -> bool:
        """Whether both files were told to record the same calls."""
        keys = ("level", "list", "scope", "step", "drop_ops", "data_mode")
        return all(self.config.get(key) == other.config.get(key) for key in keys)

    def chosen_ranks(self, ranks: set[int]) -> set[int]:
        """Those of these ranks that the run was told to record."""
        return self._chosen("rank", ranks)

    def chosen_steps(self, steps: set[int]) -> set[int]:
        """Those of these steps that the run is known to have been told to record."""
        return self._chosen("step", steps) if "step" in self.config else set()

    def _chosen(self, key: str, numbers: set[int]) -> set[int]:
        chosen = str(self.config.get(key))  # "all", or "0, 4-6"
        spans = [range(int(low), int(high or low) + 1) for low, high in re.findall(r"(\d+)(?:-(\d+))?", chosen)]
        return {number for number in numbers if not spans or any(number in span for span in spans)}
