"""The `cc` monitor: one row in a step for each argument of each kind of collective."""

import functools
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from probe.config.schema import Numbers, as_flag, as_numbers, as_texts, wrong_value
from probe.errors import ProbeError, warn
from probe.monitor import table
from probe.monitor.config import Keys
from probe.monitor.frameworks import Collective
from probe.monitor.monitors import Monitor
from probe.monitor.step import WHOLE_STEP, Recording
from probe.monitor.table import Figures, Metric

Line = tuple[str, int]

_PROBE = str(Path(__file__).parents[1])


def _lines(value: Any) -> tuple[Line, ...]:
    lines = []
    for text in as_texts(value):
        if not (match := re.fullmatch(r"(.+)\[([0-9]{1,9})\]", text)):
            raise wrong_value('lines such as "train.py[23]"', text)
        lines.append((match[1].removeprefix("./"), int(match[2])))
    return tuple(lines)


class CommunicationMonitor(Monitor):
    _keys: ClassVar[Keys] = {
        "cc_codeline": (_lines, ()),
        "cc_log_only": (as_flag, False),
        "cc_pre_hook": (as_flag, False),
        "module_ranks": (as_numbers, Numbers()),
    }

    @classmethod
    def _parse(cls, given: Mapping[Any, Any], where: str) -> dict[str, Any]:
        nested = given.get("cc_distribution") or {}
        if not isinstance(nested, Mapping):
            raise ProbeError(f"In {where}, 'cc_distribution' {wrong_value('a block of keys and values', nested)}")
        nested = {"enabled" if key == "enable" else key: value for key, value in nested.items()}
        return super()._parse(nested | {key: value for key, value in given.items() if key != "cc_distribution"}, where)

    def __init__(self, name: str, options: Mapping[str, Any], recording: Recording) -> None:
        super().__init__(name, options, recording)
        self._calls: dict[Metric, list[tuple[Figures, float]]] = {}
        self._places: dict[Metric, int] = {}
        self._logged: set[tuple[str, tuple[Line, ...]]] = set()

    def start(self) -> None:
        if self._recording.rank in self.options["module_ranks"]:
            self._undos.append(self._adapter.watch_collectives(self._begin))

    def _begin(self, call: Collective) -> Callable[[Collective], None] | None:
        if not self._recording.is_open or (self.options["cc_codeline"] and not self._comes_from_chosen_line()):
            return None
        if self.options["cc_log_only"]:
            self._log(call.op)
            return None
        scale = self._recording.scale if call.sums_gradients else 1.0
        if self.options["cc_pre_hook"]:
            self._take("pre", scale, call)
        return functools.partial(self._take, "post", scale)

    def _take(self, moment: str, scale: float, call: Collective) -> None:
        recording = self._recording
        for slot, tensor in call.arguments if recording.is_open else ():
            name = f"{call.op}/rank{recording.rank}/{moment}_{slot}"
            metric = Metric(self.name, name, "comm", None, self._adapter.is_discrete(tensor))
            values = self._adapter.measure(tensor, self._eps * scale, self._counts_zeros)
            # One row, however many dtypes the calls had. It is judged if any of them was floating-point.
            key = metric._replace(discrete=False)
            self._calls.setdefault(key, []).append((values, scale))
            if not metric.discrete:
                self._places[key] = len(recording.rows)

    def end_step(self) -> None:
        """A row stands where its last call ended, so that no effect of a call comes before its cause."""
        self._adapter.settle()
        calls, places, rows = self._calls, self._places, self._recording.rows
        self._calls, self._places = {}, {}
        in_order = sorted(calls, key=lambda metric: places.get(metric, len(rows)))
        end = len(rows)
        for metric in reversed(in_order):
            whole = table.combined([table.unscaled(values, scale) for values, scale in calls[metric]])
            rows.insert(places.get(metric, end), (metric._replace(discrete=metric not in places), WHOLE_STEP, whole, 1))

    def _comes_from_chosen_line(self) -> bool:
        return any(
            line == number and (file == name or file.endswith(f"/{name}"))
            for file, line in _stack()
            for name, number in self.options["cc_codeline"]
        )

    def _log(self, op: str) -> None:
        stack = tuple(line for line in _stack() if not line[0].startswith((_PROBE, self._adapter.library_folder)))
        if (op, stack) not in self._logged:
            self._logged.add((op, stack))
            lines = "".join(f"\n  {file}[{line}]" for file, line in stack)
            warn(f"{op} on rank {self._recording.rank} is called from:{lines or ' the framework itself'}")


def _stack() -> list[Line]:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1))]
