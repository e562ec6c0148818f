"""One call of a collective, in the terms of torch.distributed. The facts are in c10d.yaml and distributed.yaml."""

import functools
import traceback
import weakref
from collections.abc import Callable
from itertools import islice
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from probe import op_facts, torch_internals
from probe.hooks.collectives import hccl

# Called once: with None when the program has waited and the result can be read, or else with why there is none.
Ending = Callable[[str | None], None]
Line = tuple[Any, ...]  # the calls along one line are made in the same order by all who take part

_C10D_MODULES = (torch_internals.C10D_MODULE, hccl.MODULE)
_CALLER_DEPTH = 26  # from the dispatcher up to `recv_object_list`, through decorators and function modes
_members: "weakref.WeakKeyDictionary[Any, tuple[int, ...]]" = weakref.WeakKeyDictionary()


class Collective:
    """One call, with global ranks. `frame` is the innermost Python frame, and is valid only while the call starts."""

    def __init__(self, kernel: str, arguments: dict[str, Any], frame: FrameType) -> None:
        self._kernel, self._arguments, self.frame = op_facts.table("c10d")[kernel], arguments, frame
        self.process_group = torch_internals.unboxed_group(arguments["process_group"])
        self.group = members_of(self.process_group)
        self.channel: str = self.process_group.group_name
        self.rank: int = self.group[self.process_group.rank()]
        self.root = self._global_rank(arguments.get("root_rank"))
        self.peer = self._global_rank(arguments.get("dst", arguments.get("src")))  # None: from any rank, until it ends
        self.tag: int | None = arguments.get("tag")  # None, unless it is point-to-point
        self.count: int | None = None  # of the earlier calls along its line, since the first was seen

    def let_go(self, *, is_needed: bool) -> None:
        """Drops the frame, which would keep the program's variables alive. If needed later, first reads from it."""
        if is_needed:
            _ = self.op, self.reduce
        del self.frame

    @property
    def line(self) -> Line | None:
        if self.tag is None:
            return (self.channel, self.group)
        return None if self.peer is None else (self.channel, self.group, self._kernel["op"], self.peer, self.tag)

    @functools.cached_property
    def op(self) -> str:
        """Such as "all_reduce"."""
        names = self._kernel.get("callers", ())
        return next((name for name in reversed(self._callers[0]) if name in names), str(self._kernel["op"]))

    @property
    def is_functional(self) -> bool:
        """Whether it returns its result, as those of DTensor and `_functional_collectives` do."""
        in_c10d, in_functional = self._callers
        return in_functional and not in_c10d and self.tag is None

    @property
    def is_asynchronous(self) -> bool:
        return bool(self._arguments.get("async_op", self._kernel["op"] != "monitored_barrier"))

    @functools.cached_property
    def reduce(self) -> str | None:
        """Such as "sum"."""
        reduction = self._arguments.get("reduce_op")
        return None if reduction is None else torch_internals.reduction_name(reduction, self._frames())

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """By slot: tensors, lists of them and plain values."""
        if not self._facts.keys() & {"sends", "receives"}:
            return {}
        named: dict[str, Any] = self._arguments | {"root": self.root, "peer": self.peer, "reduce": self.reduce}
        slots = {}
        for position, path in enumerate(self._kernel["slots"]):
            name, _, item = path.partition(".")
            slots[str(position)] = next(iter(named[name]), None) if item else named[name]
        return slots

    def slot(self, role: str) -> str | None:
        """That of the argument which it "sends" or "receives"."""
        return self._facts.get(role)

    @property
    def sent(self) -> list[torch.Tensor]:
        """What this rank gives to the others."""
        is_silent = self.op == "broadcast" and self.rank != self.root
        return [] if is_silent else self._tensors("sends")

    @property
    def received(self) -> list[torch.Tensor]:
        """Where the result goes. Until the collective has ended, these must not be read."""
        is_only_for_root = self.op in ("reduce", "gather_into_tensor")
        return [] if is_only_for_root and self.rank != self.root else self._tensors("receives")

    @property
    def _facts(self) -> dict[str, str]:
        return op_facts.table("distributed")[self.op]  # type: ignore[no-any-return]

    def _tensors(self, role: str) -> list[torch.Tensor]:
        leaves = torch_internals.leaves(self.arguments.get(self.slot(role) or ""))
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    @functools.cached_property
    def _callers(self) -> tuple[list[str], bool]:
        """The functions of torch.distributed that led here, innermost first, and whether a functional one did.

        A vendor's replacement for one of them, such as `_gather_object`, counts as the function that it replaces.
        """
        homes = [(str(frame.f_globals.get("__name__")), frame.f_code.co_name) for frame in self._frames()]
        return (
            [name.removeprefix("_") for home, name in homes if home in _C10D_MODULES],
            any(home == torch_internals.FUNCTIONAL_COLLECTIVES_MODULE for home, _ in homes),
        )

    def _frames(self) -> list[FrameType]:
        return [frame for frame, _ in islice(traceback.walk_stack(self.frame), _CALLER_DEPTH)]

    def _global_rank(self, rank: int | None) -> int | None:
        return None if rank is None or not 0 <= rank < len(self.group) else self.group[rank]


def members_of(group: Any) -> tuple[int, ...]:
    members = _members.get(group)
    if members is None:
        try:
            members = tuple(dist.get_process_group_ranks(group))
        except (KeyError, ValueError):  # it was made without torch.distributed's knowledge
            members = tuple(range(group.size()))
        _members[group] = members
    return members
