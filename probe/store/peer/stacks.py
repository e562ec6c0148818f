"""Reads `stack.json`, which lists each distinct stack once, innermost frame first."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from probe.records import Flag
from probe.store.schema import NONE

_FRAME = re.compile(r"File (.*?), line (\d+), in (.*?),\s*(.*)", re.DOTALL)
_LIBRARY = re.compile(r"(^|[/\\])(torch|torch_npu|msprobe)[/\\]")


@dataclass(frozen=True)
class CallStack:
    frames: tuple[tuple[str, int, str, str], ...]  # file, line, function and code; outermost first

    @functools.cached_property
    def flags(self) -> Flag:
        places = {(file.rpartition("/")[2], function) for file, _, function, _ in self.frames}
        if places & {("checkpoint.py", "recompute_fn"), ("checkpoint.py", "backward")}:
            return Flag.DURING_BACKWARD | Flag.RECOMPUTED
        return Flag.DURING_BACKWARD if any(function == "backward" for _, function in places) else Flag(0)

    @property
    def innermost_code(self) -> str:
        return self.frames[-1][3] if self.frames else ""

    @functools.cached_property
    def as_stored(self) -> str:
        entry: dict[str, Any] = {"outer": NONE, "frames": [frame[:3] for frame in self.frames]}
        for file, line, _, code in self.frames:
            if not _LIBRARY.search(file):
                entry["source"] = (file, line, code)
        return json.dumps(entry)


def stacks_by_name(content: Mapping[str, Any]) -> dict[str, CallStack]:
    stacks: dict[str, CallStack] = {}
    for key, value in content.items():
        is_shared = isinstance(value, list) and len(value) == 2 and isinstance(value[0], list)
        names, lines = value if is_shared else ([key], value)  # older releases give each record its own
        found = filter(None, map(_FRAME.fullmatch, reversed(lines or ())))
        stacks |= dict.fromkeys(names, CallStack(tuple((m[1], int(m[2]), m[3], m[4].strip()[:200]) for m in found)))
    return stacks
