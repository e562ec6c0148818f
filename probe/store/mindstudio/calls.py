"""Reads the JSON files of one process and step into records that are named, nested and linked as ours are."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from probe import op_facts
from probe.forms import Symbol
from probe.records import Flag, Layout
from probe.store.schema import NONE

UNRECORDED = Symbol("<not recorded>")


@dataclass(frozen=True)
class Tensor:
    """One tensor as the JSON describes it."""

    layout: Layout
    facts: Mapping[str, Any]  # its JSON: statistics, checksum and file name
    is_transposed: bool = False  # against its file


Slots = dict[str, Any]  # each value is a `Tensor` or a plain value


def tensors_in(slots: Slots) -> dict[str, Tensor]:
    return {slot: value for slot, value in slots.items() if isinstance(value, Tensor)}


def numbered(values: Any) -> Iterable[tuple[str, Any]]:
    return ((str(index), value) for index, value in enumerate(values if isinstance(values, list) else [values]))


def flatten(named: Iterable[tuple[str, Any]]) -> Slots:
    """As in our own dumps, a sequence that holds no tensor stays whole."""
    slots: Slots = {}
    for slot, value in named:
        if _is_tensor(value):
            slots[slot] = Tensor(_layout(value), value)
        elif _holds_tensor(value):
            parts = value.items() if isinstance(value, dict) else numbered(value)
            slots |= flatten((f"{slot}.{name}", part) for name, part in parts)
        else:
            slots[slot] = _plain(value)
    return slots


def flatten_result(values: Any) -> Slots:
    """The JSON wraps a single result in a list, be it a dict."""
    only = values[0] if isinstance(values, list) and len(values) == 1 else values
    if only is None:
        return {}
    return flatten(only.items() if isinstance(only, dict) and not _is_leaf(only) else numbered(values))


def op_arguments(op: str, positional: Any, keywords: Mapping[str, Any]) -> tuple[Slots, dict[str, str]]:
    """The slots, and the keyword of each numbered one that was passed by name."""
    parameters = ["input" if name == "self" else name for name in op_facts.table("signatures").get(op, ())]
    named = dict(numbered(positional))
    by_position = {str(parameters.index(name)): name for name in keywords if name in parameters}
    by_position = {slot: by_position[slot] for slot in sorted(by_position, key=int) if slot not in named}
    named |= {slot: keywords[name] for slot, name in by_position.items()}
    named |= {name: value for name, value in sorted(keywords.items()) if name not in by_position.values()}
    slots = flatten(named.items())
    if op in ("Tensor.__getitem__", "Tensor.__setitem__") and isinstance(index := slots.get("1"), list):
        # JSON writes x[0, 1] and x[[0, 1]] alike.
        slots["1"] = Symbol(str(index)) if all(isinstance(item, int | list) for item in index) else tuple(index)
    return slots, by_position


def _is_leaf(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _is_tensor(value: Any) -> bool:
    return _is_leaf(value) and value["type"].startswith("torch.") and "shape" in value and "dtype" in value


def _holds_tensor(value: Any) -> bool:
    if _is_leaf(value) or not isinstance(value, dict | list):
        return _is_tensor(value)
    return any(map(_holds_tensor, value.values() if isinstance(value, dict) else value))


def _layout(facts: Mapping[str, Any]) -> Layout:
    shape = tuple(facts["shape"])
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape!r:.60} is not a shape")
    dtype, device = facts["dtype"].removeprefix("torch."), str(facts.get("device", "unknown"))
    return Layout(dtype, shape, device, requires_grad=bool(facts.get("requires_grad")))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    kind, content = value.get("type"), value.get("value")
    match kind, content:
        case "slice", [_, _, _] if all(bound is None or isinstance(bound, int) for bound in content):
            return slice(*content)
        case "ellipsis", _:
            return ...
        case "torch.Size", list():
            return tuple(map(_plain, content))
        case "torch.dtype" | "torch.layout" | "torch.memory_format", str():
            return Symbol(content, "torch")
        case "torch.device", str():
            return Symbol(content, "device")
        case ("str", str()) | (_, bool() | int() | float()):
            return content
        case str(), _:
            return Symbol(content if isinstance(content, str) else f"<{kind.rpartition('.')[2]}>")
        case _:
            return UNRECORDED


# ---- stacks ----

_FRAME = re.compile(r"File (.*?), line (\d+), in (.*?),\s*(.*)", re.DOTALL)
_LIBRARY = re.compile(r"(^|[/\\])(torch|torch_npu|msprobe)[/\\]")


@dataclass(frozen=True)
class CallStack:
    """One stack of `stack.json`, which lists each distinct stack once."""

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


# ---- records ----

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
class JsonRecord:
    """One record of `dump.json`, in our terms."""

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


def read_entries(
    data: Mapping[str, Any], parents: Mapping[str, Any], stacks: Mapping[str, CallStack]
) -> list[JsonRecord]:
    """The arguments are the contents of `dump.json`, `construct.json` and `stack.json`."""
    entries = [_named(name) for name in data]
    calls: dict[tuple[str, str, int], int] = {}
    forwards: dict[tuple[str, str, int], JsonRecord] = {}
    latest_calls: dict[str, JsonRecord] = {}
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


def _named(name: str) -> JsonRecord:
    for kind, pattern in _NAMES:
        if match := pattern.fullmatch(name):
            stem, is_backward = match["stem"], match["phase"] not in ("forward", "")
            entry = JsonRecord(name, kind, stem, stem, int(match["count"] or 0), is_backward)
            if kind == "op":
                prefix, _, function = stem.partition(".")
                renamed = op_facts.table("operators")["renamed"].get(function) if prefix == "Tensor" else None
                entry.op = f"Tensor.{renamed}" if renamed else stem
            elif kind != "saved":
                entry.module, _, entry.op = stem.removeprefix("Module.").rpartition(".")
                entry.flags = Flag.CONTAINER if kind == "module" else Flag(0)
            return entry
    raise ValueError(f"{name!r:.80} is not the name of a PyTorch record")


def _read_forward(entry: JsonRecord, content: Any, stack: CallStack | None) -> None:
    entry.stack = stack
    entry.flags |= stack.flags if stack else Flag(0)
    if entry.kind == "saved":
        entry.inputs = entry.outputs = flatten_result(content)
        return
    positional, keywords = content.get("input_args", []), content.get("input_kwargs") or {}
    entry.outputs = flatten_result(content.get("output"))
    if "input_args" not in content:
        entry.flags |= Flag.NO_INPUTS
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
    """`torch.linalg.norm` is named as `torch.norm` is, though their arguments differ. Only its line tells.

    The same goes for an op of `custom_op_namespaces`, whose name could as well be that of a registered function.
    """
    if stack and f"ops.{op}" in stack.innermost_code:
        return f"Aten.{op}"
    prefix, _, name = op.partition(".")
    pattern = rf"(linalg|special|fft)\.{re.escape(name)}\("
    found = stack and prefix == "Torch" and re.search(pattern, stack.innermost_code)
    return f"Torch.{found[1]}.{name}" if found else op


def _written_by_collective(entry: JsonRecord) -> Slots:
    """Its "output" is all its arguments, as they were afterwards."""
    changed = op_facts.table("inplace")["ops"].get(entry.op, {}).get("slots", ())
    return {f"mutated.{slot}": t for slot, t in tensors_in(entry.outputs).items() if slot.partition(".")[0] in changed}


def _autocast(entry: JsonRecord) -> str | None:
    """The dump does not say so, but nothing else makes heavy compute return less than it is given."""
    given, made = ({t.layout.dtype for t in tensors_in(side).values()} for side in (entry.inputs, entry.outputs))
    is_lowered = "core" in op_facts.traits(entry.op) and "float32" in given
    return next((dtype for dtype in _NARROW if dtype in made), None) if is_lowered else None


def _read_parameter_gradients(entry: JsonRecord, content: Any, owner: JsonRecord | None) -> None:
    entry.outputs = dict(tensors_in(flatten((name, _only(value)) for name, value in content.items())))
    if owner is not None:
        entry.parent, entry.stack = owner.call, owner.stack


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _read_backward(entry: JsonRecord, content: Any, forward: JsonRecord | None) -> None:
    if entry.kind == "saved":
        entry.inputs = entry.outputs = dict(tensors_in(flatten_result(content)))
        return
    arriving, leaving = content.get("input") or [], content.get("output") or []
    if "input" not in content:
        entry.flags |= Flag.NO_INPUTS
    if "output" not in content:
        entry.flags |= Flag.NO_OUTPUTS
    sides = None
    if forward is not None:
        entry.op, entry.module, entry.parent = forward.op, forward.module, forward.parent
        entry.stack, entry.detail = forward.stack, forward.detail
        if entry.kind == "op":
            sides = of_op(entry.op, arriving, leaving, forward.inputs, forward.outputs)
        else:
            sides = by_shape(arriving, forward.outputs), by_shape(leaving, forward.inputs)
    entry.inputs, entry.outputs = sides or (as_listed(arriving), as_listed(leaving))
    if sides is None and entry.kind == "op":
        entry.flags |= Flag.UNRELIABLE


def _detach_from_earlier_calls(entries: list[JsonRecord]) -> None:
    """A call ends before the one around it. A recomputed one is filed under whichever backward pass asked for it."""
    ended = set()
    for entry in entries:
        if not entry.is_backward:
            ended.add(entry.call)
            entry.parent = NONE if entry.parent in ended else entry.parent
    parents = {entry.call: entry.parent for entry in entries if not entry.is_backward}
    for entry in entries:
        entry.parent = parents.get(entry.call, entry.parent)


# ---- gradients ----
#
# They get the slots of their forward tensors. support_ops/mindstudio_gradients.yaml says for which ops that works.


def as_listed(gradients: Any) -> Slots:
    return dict(tensors_in(flatten(numbered(gradients))))


def by_shape(gradients: Any, forward: Slots) -> Slots:
    """By position where that fits. A dict's or a nested tuple's tensors are listed flat, so otherwise in order."""
    free = {slot: tensor.layout for slot, tensor in tensors_in(forward).items()}
    slots = {}
    for position, gradient in as_listed(gradients).items():
        fitting = [slot for slot, layout in free.items() if layout.shape == gradient.layout.shape]
        fitting.sort(key=lambda slot: (slot != position, not free[slot].requires_grad))
        slot = fitting[0] if fitting and fitting[0] not in slots else position
        free.pop(slot, None)
        slots[slot] = gradient
    return slots


def of_op(op: str, arriving: Any, leaving: Any, inputs: Slots, outputs: Slots) -> tuple[Slots, Slots] | None:
    """Both sides of an op's backward record, or None if its node may not be the whole op."""
    given, made = tensors_in(inputs), tensors_in(outputs)
    incoming, outgoing = as_listed(arriving), as_listed(leaving)
    if set(incoming) != {"0"} or "0" not in made or incoming["0"].layout.shape != made["0"].layout.shape:
        return None
    if _shows_another_node(op, inputs):
        return None
    order = dict(numbered(_slots_of_node(op, given, len(leaving))))
    slots = {}
    for position, gradient in outgoing.items():
        slot = order.get(position, "")
        if slot.endswith("T"):
            slot, gradient = slot[:-1], _transposed(gradient)
        layout = given[slot].layout if slot in given else None
        if layout is None or layout.shape != gradient.layout.shape or not layout.requires_grad:
            return None
        slots[slot] = gradient
    return incoming, {slot: slots[slot] for slot in given if slot in slots}


def _slots_of_node(op: str, given: dict[str, Tensor], count: int) -> list[str]:
    table, name = op_facts.table("mindstudio_gradients"), op_facts.base_name(op)
    if op_facts.is_foreach(op):
        return []
    if name in table["for_matrices"] and all(len(given[s].layout.shape) == 2 for s in "01" if s in given):
        return next((list(slots) for slots in table["for_matrices"][name] if len(slots) == count), [])
    return list(table["by_slot"].get(op) or (given if name in table["in_order"] else ()))


def _shows_another_node(op: str, inputs: Slots) -> bool:
    """A change in place may move a view's history to its base, and a dropout that is off makes no node at all."""
    flag = next((str(n) for n, name in enumerate(op_facts.table("signatures").get(op, ())) if name == "inplace"), "")
    is_idle = op_facts.base_name(op) == "dropout" and not op_facts.draws_random_numbers(op, inputs)
    return op.endswith("_") or inputs.get(flag) is True or is_idle


def _transposed(gradient: Tensor) -> Tensor:
    layout = dataclasses.replace(gradient.layout, shape=gradient.layout.shape[::-1])
    return Tensor(layout, gradient.facts, is_transposed=True)
