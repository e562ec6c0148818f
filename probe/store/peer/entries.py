"""Reads the JSON files of one process and step into calls that are named, nested and linked as ours are."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from probe import op_facts
from probe.records import Flag
from probe.store.peer import gradients
from probe.store.peer.arguments import Slots, flatten, flatten_result, numbered, op_arguments, tensors_in
from probe.store.peer.stacks import CallStack
from probe.store.schema import NONE

DATA_FILES = ("dump.json", "debug.json")

_COUNT = r"(?P<count>\d{1,9})"
_NAMES = [
    ("module", re.compile(rf"(?P<stem>Module\..+)\.(?P<phase>forward|backward)\.{_COUNT}")),
    ("parameter_grad", re.compile(rf"(?P<stem>Module\..+)\.(?P<phase>parameters_grad)(?:\.{_COUNT})?")),
    ("op", re.compile(rf"(?P<stem>.+)\.{_COUNT}\.(?P<phase>forward|backward)")),
    ("saved", re.compile(rf"(?P<stem>.+?)(?P<phase>_grad|)\.{_COUNT}\.debug")),
]
_NARROW = ("bfloat16", "float16")


@dataclass
class Entry:
    name: str
    kind: str
    stem: str  # as the dump spells it: "Tensor.__add__" ...
    op: str  # ... for "Tensor.add"
    count: int
    is_backward: bool
    call: int = NONE
    parent: int = NONE
    module: str = ""
    flags: Flag = Flag(0)  # noqa: RUF009
    stack: CallStack | None = None
    detail: dict[str, Any] = field(default_factory=dict)
    inputs: Slots = field(default_factory=dict)
    outputs: Slots = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str, int]:
        """Shared by the forward and the backward record of a call."""
        return self.kind, self.stem, self.count


def read_entries(data: Mapping[str, Any], parents: Mapping[str, Any], stacks: Mapping[str, CallStack]) -> list[Entry]:
    """The arguments are the contents of `dump.json`, `construct.json` and `stack.json`."""
    entries = [_named(name) for name in data]
    calls: dict[tuple[str, str, int], int] = {}
    forwards: dict[tuple[str, str, int], Entry] = {}
    latest_calls: dict[str, Entry] = {}
    for entry in entries:
        entry.call = calls.setdefault(entry.key, len(calls))
        if isinstance(name := parents.get(entry.name), str) and name.startswith("Module."):  # and not "optimizer"
            outer = _named(name)
            entry.parent = calls.setdefault(outer.key, len(calls))
            entry.module = outer.module if entry.kind == "op" else entry.module
        if not entry.is_backward:
            _read_forward(entry, data[entry.name], stacks.get(entry.name))
            forwards[entry.key] = latest_calls[entry.stem] = entry
        elif entry.kind == "parameter_grad":
            _read_parameter_gradients(entry, data[entry.name], latest_calls.get(entry.stem))
        else:
            _read_backward(entry, data[entry.name], forwards.get(entry.key))
    _detach_from_earlier_calls(entries)
    return entries


def _named(name: str) -> Entry:
    for kind, pattern in _NAMES:
        if match := pattern.fullmatch(name):
            stem, is_backward = match["stem"], match["phase"] not in ("forward", "")
            entry = Entry(name, kind, stem, stem, int(match["count"] or 0), is_backward)
            if kind == "op":
                prefix, _, function = stem.partition(".")
                renamed = op_facts.table("operators")["renamed"].get(function) if prefix == "Tensor" else None
                entry.op = f"Tensor.{renamed}" if renamed else stem
            elif kind != "saved":
                entry.module, _, entry.op = stem.removeprefix("Module.").rpartition(".")
                entry.flags = Flag.CONTAINER if kind == "module" else Flag(0)
            return entry
    raise ValueError(f"{name!r:.80} is not the name of a PyTorch record")


def _read_forward(entry: Entry, content: Any, stack: CallStack | None) -> None:
    entry.stack = stack
    entry.flags |= stack.flags if stack else Flag(0)
    if entry.kind == "saved":
        entry.inputs = entry.outputs = flatten_result(content)
        return
    positional, keywords = content.get("input_args", []), content.get("input_kwargs") or {}
    entry.outputs = flatten_result(content.get("output"))
    entry.flags |= Flag.NO_INPUTS * ("input_args" not in content)
    if "output" not in content:
        entry.flags |= Flag.UNFINISHED if entry.flags & Flag.RECOMPUTED else Flag.NO_OUTPUTS
    if entry.kind == "module":
        own = content.get("parameters") or {}
        parameters = {f"parameters.{name}" if name in keywords else name: value for name, value in own.items()}
        entry.inputs = flatten([*numbered(positional), *keywords.items(), *parameters.items()])
        return
    entry.op = _with_namespace(entry.op, stack)
    entry.inputs, by_position = op_arguments(entry.op, positional, keywords)
    entry.detail = {"keywords": by_position} if by_position else {}
    if "collective" in op_facts.traits(entry.op):
        entry.outputs = _written_by_collective(entry)
    elif dtype := _autocast(entry):
        entry.detail["autocast"] = dtype


def _with_namespace(op: str, stack: CallStack | None) -> str:
    """`torch.linalg.norm` is named as `torch.norm` is, though their arguments differ. Only its line tells."""
    prefix, _, name = op.partition(".")
    found = (
        stack and prefix == "Torch" and re.search(rf"(linalg|special|fft)\.{re.escape(name)}\(", stack.innermost_code)
    )
    return f"Torch.{found[1]}.{name}" if found else op


def _written_by_collective(entry: Entry) -> Slots:
    """Its "output" is all its arguments, as they were afterwards."""
    changed = op_facts.table("inplace")["ops"].get(entry.op, {}).get("slots", ())
    return {f"mutated.{slot}": t for slot, t in tensors_in(entry.outputs).items() if slot.partition(".")[0] in changed}


def _autocast(entry: Entry) -> str | None:
    """The dump does not say so, but nothing else makes heavy compute return less than it is given."""
    given, made = ({t.layout.dtype for t in tensors_in(side).values()} for side in (entry.inputs, entry.outputs))
    is_lowered = "core" in op_facts.traits(entry.op) and "float32" in given
    return next((dtype for dtype in _NARROW if dtype in made), None) if is_lowered else None


def _read_parameter_gradients(entry: Entry, content: Any, owner: Entry | None) -> None:
    entry.outputs = dict(tensors_in(flatten((name, _only(value)) for name, value in content.items())))
    if owner is not None:
        entry.parent, entry.stack = owner.call, owner.stack


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _read_backward(entry: Entry, content: Any, forward: Entry | None) -> None:
    if entry.kind == "saved":
        entry.inputs = entry.outputs = dict(tensors_in(flatten_result(content)))
        return
    arriving, leaving = content.get("input") or [], content.get("output") or []
    entry.flags |= Flag.NO_INPUTS * ("input" not in content) | Flag.NO_OUTPUTS * ("output" not in content)
    sides = None
    if forward is not None:
        entry.op, entry.module, entry.parent = forward.op, forward.module, forward.parent
        entry.stack, entry.detail = forward.stack, forward.detail
        if entry.kind == "op":
            sides = gradients.of_op(entry.op, arriving, leaving, forward.inputs, forward.outputs)
        else:
            sides = gradients.by_shape(arriving, forward.outputs), gradients.by_shape(leaving, forward.inputs)
    entry.inputs, entry.outputs = sides or (gradients.as_listed(arriving), gradients.as_listed(leaving))
    entry.flags |= Flag.UNRELIABLE * (sides is None and entry.kind == "op")


def _detach_from_earlier_calls(entries: list[Entry]) -> None:
    """A call ends before the one around it. A recomputed one is filed under whichever backward pass asked for it."""
    ended = set()
    for entry in entries:
        if not entry.is_backward:
            ended.add(entry.call)
            entry.parent = NONE if entry.parent in ended else entry.parent
    parents = {entry.call: entry.parent for entry in entries if not entry.is_backward}
    for entry in entries:
        entry.parent = parents.get(entry.call, entry.parent)
