"""What the recorder knows about a call, and what it asks of the thing that is called."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from probe.capture.read_cache import LayerCaches, ReadCache, TensorRead
from probe.capture.selection import Choice
from probe.capture.stacks import Site
from probe.forms import Form
from probe.hooks.arguments import Slots, flatten, numbered
from probe.records import Flag, record_name
from probe.store.writer import TensorRows


class FixedDetail(dict[str, Any]):
    """A detail that many calls share, encoded once."""

    def __init__(self, **content: Any) -> None:
        super().__init__(content)
        self.text = json.dumps(content)


@dataclass(slots=True)
class Arguments:
    """The inputs of one call."""

    slots: Slots
    changed: Collection[str] = ()  # top-level slots that the call writes to
    detail: Mapping[str, Any] | None = None
    # For tensors that cannot be read at the time of the record: a collective's result, or a gradient before DDP's.
    read_input: "Read | None" = None
    read_output: "Read | None" = None


class Callee:
    """Something whose calls are recorded: an op, a module, an optimizer."""

    kind = "op"
    module: str | None = None  # None: that of the caller
    flags = 0
    hides_contents = False
    is_seen_anywhere = False  # also inside compiled code, and inside the kernels of a backward pass
    may_copy_to_host = False  # with `non_blocking`, its result may not be there when it returns
    has_margins = False  # it makes discrete choices from floats
    writes_nothing = False  # it is known to run no code that could change a tensor

    def __init__(self, op: str, flags: int = 0) -> None:
        self.op = self.stem = op
        self.flags = int(flags)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(flatten([*numbered(args), *kwargs.items()]))

    def differentiable(self, slots: Slots) -> Slots:
        """The inputs whose gradients belong in the backward record."""
        return slots

    def runs_only_torch(self) -> bool:
        return False


class Boundary(Callee):
    """Code that cannot be seen into."""

    def __init__(self, op: str) -> None:
        super().__init__(op, Flag.OPAQUE | Flag.CONTAINER)


Read = Callable[[torch.Tensor, bool], TensorRead]  # given a tensor, and whether to keep its values
# A record's inputs or outputs, ready to be written: its form, and a row for each tensor.
RecordSide = tuple[Form, TensorRows]


@dataclass(slots=True, eq=False)
class Call:
    """One call. Autograd hooks keep it alive, so once the call has returned it must hold no tensor and no node."""

    callee: Callee
    number: int
    count: int
    parent: int
    module: str
    flags: int
    choice: Choice
    site: Site | None = None
    detail: Mapping[str, Any] | None = None
    running: "Running | None" = None
    names: tuple[int, ...] | None = None  # its columns that are strings, once written
    held: Any = None  # belongs to the recorder's `HeldTensors`

    def name(self, phase: str, repeat: int = 0) -> str:
        return record_name(self.callee.kind, self.callee.stem, self.count, phase, repeat)


@dataclass(slots=True, eq=False)
class Running:
    """What is needed only until a call returns."""

    frame: FrameType
    cache: ReadCache
    arguments: Arguments | None = None
    inputs: RecordSide | None = None
    edges: Any = None
    layer_caches: LayerCaches | None = None  # of the layer that this call is, or works for
    versions: Sequence[tuple[str, torch.Tensor, int]] = ()
