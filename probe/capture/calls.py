"""What the recorder knows about a call, and what it asks of the thing that is called."""

import functools
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from probe.capture.read_cache import LayerCaches, ReadCache, TensorRead
from probe.capture.selection import Choice
from probe.capture.sides import RecordSide
from probe.capture.stacks import Site
from probe.hooks.arguments import Slots, flatten, numbered
from probe.hooks.gradients import InputEdges
from probe.records import Flag, record_name
from probe.store.schema import NONE


class Detail(dict[str, Any]):
    """What a record says beyond its slots, such as the dtype of autocast. It is encoded once, and never changed."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        super().__init__(content)
        self.text = json.dumps(content)


@functools.lru_cache(maxsize=1024)
def _extended(detail_text: str, key: str, value: str) -> Detail:
    return Detail({**json.loads(detail_text), key: value})


Read = Callable[[torch.Tensor, bool], TensorRead]  # given a tensor, and whether to keep its values


@dataclass(slots=True, frozen=True)
class Binding:
    """What a callee says of a call, besides its slots. Calls that pass their arguments alike share one."""

    changed: Collection[str] = ()  # top-level slots that the call writes to
    detail: Detail | None = None
    # For tensors that cannot be read at the time of the record: a collective's result, or a gradient before DDP's.
    read_input: Read | None = None
    read_output: Read | None = None


PLAIN = Binding()
Arguments = tuple[Slots, Binding]


class Callee:
    """Something whose calls are recorded: an op, a module, an optimizer."""

    kind = "op"
    module: str | None = None  # None: that of the caller
    flags = 0
    hides_contents = False
    is_seen_anywhere = False  # also inside compiled code, and inside the kernels of a backward pass
    may_copy_to_host = False  # with `non_blocking`, its result may not be there when it returns
    has_margins = False  # it makes discrete choices from floats
    is_torchs_own = False  # an op that torch itself defines
    writes_nothing = False  # it is known to run no code that could change a tensor

    def __init__(self, op: str, flags: int = 0) -> None:
        self.op, self.flags = op, int(flags)
        self.name_as(op)

    def name_as(self, stem: str) -> None:
        self.stem = stem
        self.counted_as = f"{self.kind} {stem}"  # calls are numbered among those of the same kind and stem

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return flatten([*numbered(args), *kwargs.items()]), PLAIN

    def differentiable(self, slots: Slots) -> Slots:
        """The inputs whose gradients belong in the backward record."""
        return slots

    def runs_only_torch(self) -> bool:
        return False


class Boundary(Callee):
    """Code that cannot be seen into."""

    def __init__(self, op: str) -> None:
        super().__init__(op, Flag.OPAQUE | Flag.CONTAINER)


class Call:
    """One call. Autograd hooks keep it alive, so once the call has returned it must hold no tensor and no node.

    Most calls leave most of these defaults as they are, and so cost nothing for them.
    """

    site: Site | None = None
    detail: Detail | None = None
    backward_passes = 0  # that have reached it
    held: Any = None  # belongs to the recorder's `HeldTensors`
    layer_caches: LayerCaches | None = None  # of the layer that this call is, or works for

    # These, and `frame`, are there only while the call runs.
    arguments: Arguments | None = None
    inputs: RecordSide | None = None
    edges: InputEdges | int | None = None  # for an op that changes no argument, just the number of its first node
    versions: list[int] | None = None  # of a container's input tensors

    def __init__(
        self, callee: Callee, number: int, count: int, outer: "Call | None", choice: Choice, frame: FrameType | None
    ) -> None:
        self.callee, self.number, self.count = callee, number, count
        self.choice, self.frame, self.flags = choice, frame, callee.flags
        self.parent: int = outer.number if outer else NONE
        self.module: str = (outer.module if outer else "") if callee.module is None else callee.module
        self.cache: ReadCache = {}  # of its inputs

    def add_detail(self, key: str, value: str) -> None:
        self.detail = _extended(self.detail.text if self.detail else "{}", key, value)

    def name(self, phase: str, repeat: int = 0) -> str:
        return record_name(self.callee.kind, self.callee.stem, self.count, phase, repeat)
