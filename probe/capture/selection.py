"""Decides which calls are recorded, from `level`, `scope`, `list`, `tensor_list` and `data_mode`."""

import functools
import re
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from probe import op_facts
from probe.config.recording import Config
from probe.errors import ProbeError
from probe.records import record_name

FORWARD, BACKWARD = 1, 2
BOTH = FORWARD | BACKWARD

_RECORD_NAME = re.compile(r".+\.(\d+\.(forward|backward|debug)|(forward|backward|parameters_grad)\.\d+)(\.\d+)?")


@dataclass(slots=True)
class Choice:
    """Sets of phases, as bits. The calls inside a module inherit all but `wanted`."""

    wanted: int
    listed: int
    keeps_values: int
    starts_range: bool = False  # the range begins with this call's backward pass
    # The same, as each call asks for it.
    forward: bool = field(init=False)
    backward: bool = field(init=False)
    forward_values: bool = field(init=False)
    backward_values: bool = field(init=False)

    def __post_init__(self) -> None:
        self.forward, self.forward_values = self.wanted & FORWARD > 0, self.keeps_values & FORWARD > 0
        self.backward, self.backward_values = self.wanted & BACKWARD > 0, self.keeps_values & BACKWARD > 0

    def wanting(self, phases: int) -> "Choice":
        return _choice(phases, self.listed, self.keeps_values, self.starts_range)


_choice = functools.cache(Choice)


class Named(Protocol):
    """What a choice depends on, of the thing that is called."""

    kind: str
    stem: str
    hides_contents: bool


class RangeScope:
    """Admits the calls from where the first named record begins to where the last one ends."""

    kinds: ClassVar[frozenset[str]] = frozenset({"saved"})

    def __init__(self, names: tuple[str, ...]) -> None:
        self.first = op_facts.respell_operators(names[0]) if names else None
        self.last = op_facts.respell_operators(names[-1]) if names else None
        self.began = self.first is None
        self.ended = False
        for name in names:
            if not _RECORD_NAME.fullmatch(name):
                raise ProbeError(
                    f"scope needs whole record names, such as 'Functional.linear.0.forward' or "
                    f"'Module.fc1.Linear.forward.0', not {name!r}. Use 'list' to match a part of a name."
                )
            if "op" not in self.kinds and not name.startswith("Module."):
                raise ProbeError(f"scope names the op {name!r}, but this level records no ops. Use level L1 or mix.")

    @property
    def is_open(self) -> bool:
        return self.began and not self.ended

    def begin(self, name: str) -> bool:
        self.began = self.began or name == self.first
        return self.is_open

    def end(self, name: str) -> bool:
        was_open = self.is_open
        self.ended = self.ended or (self.began and name == self.last)
        return was_open


class APIRangeScope(RangeScope):
    """Level L1: ops."""

    kinds = RangeScope.kinds | {"op"}


class ModuleRangeScope(RangeScope):
    """Level L0: modules."""

    kinds = RangeScope.kinds | {"module", "parameter_grad"}


class MixRangeScope(RangeScope):
    """Level mix: ops and modules."""

    kinds = APIRangeScope.kinds | ModuleRangeScope.kinds


_SCOPES = {"debug": RangeScope, "L0": ModuleRangeScope, "L1": APIRangeScope, "mix": MixRangeScope}


class Selection:
    """The choices of one step."""

    def __init__(self, config: Config) -> None:
        self.scope = _SCOPES[config.level](tuple(_with_family(name, config) for name in config.scope))
        self.has_range = bool(config.scope)
        self._listed = [op_facts.respell_operators(part) for part in config.list]
        self._kept = [op_facts.respell_operators(part) for part in config.tensor_list]
        self.phases = _phases(config.includes("forward", "backward"), config.includes("backward", "forward"))
        self.wants_inputs, self.wants_outputs = config.includes("input", "output"), config.includes("output", "input")
        self.takes_whole_records = self.wants_inputs and self.wants_outputs and not self.has_range
        self.outermost = Choice(
            0, 0 if self._listed else BOTH, BOTH if config.task == "tensor" and not config.bench_path else 0
        )
        self._unfiltered = self.outermost.wanting(self.phases)
        self._is_filtered = bool(self._listed or self._kept or self.has_range)
        # The choice for every call of a kind, where that needs no closer look.
        self.by_kind = {} if self._is_filtered else dict.fromkeys(self.scope.kinds, self._unfiltered)

    def choose(self, callee: Named, count: int, outer: Choice) -> Choice:
        in_level = callee.kind in self.scope.kinds or callee.hides_contents
        if not self._is_filtered:
            return self._unfiltered if in_level else self.outermost
        kind, stem = callee.kind, callee.stem
        forced = callee.hides_contents or kind == "saved"  # whatever `list` says
        forward, backward = record_name(kind, stem, count, "forward"), record_name(kind, stem, count, "backward")
        listed = outer.listed | _matches(self._listed, forward, backward)
        return _choice(
            (BOTH if forced else listed) & self.phases if in_level else 0,
            listed,
            outer.keeps_values | _matches(self._kept, forward, backward),
            outer.starts_range or backward == self.scope.first,
        )


def _with_family(name: str, config: Config) -> str:
    """mindstudio-probe names the ops of `custom_op_namespaces` without the `Aten` that they have here."""
    return f"Aten.{name}" if name.partition(".")[0] in config.custom_op_namespaces else name


def _matches(parts: list[str], forward: str, backward: str) -> int:
    return _phases(any(part in forward for part in parts), any(part in backward for part in parts))


def _phases(forward: bool, backward: bool) -> int:
    return (FORWARD if forward else 0) | (BACKWARD if backward else 0)
