"""Task `tokens`: keeps a sketch of each token of each module's tensors, and the ids, positions and masks."""

import functools
import math

import torch

from probe import devices, op_facts
from probe.capture.attachments import Attachments
from probe.capture.calls import Call
from probe.hooks.arguments import Slots, tensors_in
from probe.records import Flag
from probe.store.schema import NONE
from probe.summary import tokens
from probe.summary.tokens import Shape

_MAX_INTEGERS = 2**22  # in one tensor of ids, or in one mask
_LEFT_OUT = Flag.DURING_BACKWARD | Flag.TRANSFORMED
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


class TokenSketches:
    """Those of one step. It follows the shape of the token ids, which says how a tensor divides into tokens."""

    def __init__(self, attachments: Attachments) -> None:
        self._attachments = attachments
        self._grid: Shape | None = None
        self._table: tuple[int, int] | None = None  # the token embedding's id and width, once the model has used it
        self._known_signs: dict[tuple[int, torch.device, int | None], torch.Tensor] = {}

    def call_began(self, call: Call, slots: Slots, *, is_recorded: bool) -> None:
        if call.flags & _LEFT_OUT:
            return
        if call.callee.kind == "module":
            arguments = call.callee.differentiable(slots)  # all but its parameters
            tensors, table = _dense(arguments), dict(tensors_in(slots[len(arguments) :])).get("weight")
            if call.parent == NONE:
                self._begin_model(tensors)
        elif op_facts.base_name(call.callee.op) == "embedding":
            tensors = [(slot, tensor) for slot, tensor in _dense(slots) if tensor.dtype in _INTEGERS]
            table = next((tensor for _, tensor in tensors_in(slots) if tensor.is_floating_point()), None)
        elif tokens.is_sketched_op(call.callee.op):
            tensors, table = _dense(slots)[:1], None
        else:
            return
        if tensors and tensors[0][1].dtype in _INTEGERS and table is not None and table.ndim == 2:
            self._look_up(tuple(tensors[0][1].shape), (id(table), table.shape[1]))
        if is_recorded:
            for slot, tensor in tensors:
                if tensor.dtype in _INTEGERS:
                    self._keep_integers(call, slot, tensor)
                elif "mask" not in slot:
                    self._sketch(call, tokens.attachment_name(slot, is_output=False), tensor)

    def call_ended(self, call: Call, outputs: Slots) -> None:
        if call.flags & _LEFT_OUT:
            return
        is_module = call.callee.kind == "module"
        if is_module or tokens.is_sketched_op(call.callee.op):
            for slot, tensor in _dense(outputs)[: None if is_module else 1]:
                self._sketch(call, tokens.attachment_name(slot, is_output=True), tensor)
        elif op_facts.base_name(call.callee.op) == "topk":
            for _, indices in _dense(outputs)[1:2]:
                self._attachments.add(call, lambda plain: {tokens.CHOICES: tokens.choice_codes(plain).int()}, indices)

    def _begin_model(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        self._table = None
        if (first := next((tensor for slot, tensor in tensors if tokens.may_hold_tokens(slot)), None)) is not None:
            grid = tuple(first.shape if first.dtype in _INTEGERS else first.shape[:-1])
            self._grid = grid if len(grid) in (1, 2) else None

    def _look_up(self, indices: Shape, table: tuple[int, int]) -> None:
        """Positions may be looked up too, before or after the tokens. Their table is as wide, and they are no more."""
        is_more = self._grid is None or math.prod(indices) > math.prod(self._grid)
        is_tokens = self._table in (None, table) or (is_more and self._table is not None and self._table[1] == table[1])
        if is_tokens and len(indices) in (1, 2):
            self._grid, self._table = indices, table

    def _keep_integers(self, call: Call, slot: str, tensor: torch.Tensor) -> None:
        """Inside the model, what is larger than the ids, such as a choice of experts, says nothing on sequences."""
        most = _MAX_INTEGERS if call.parent == NONE or self._grid is None else math.prod(self._grid) + 1
        if tensor.ndim in (1, 2) and 0 < tensor.numel() <= most:
            name, dtype = tokens.attachment_name(slot, is_output=False), torch.uint8 if "mask" in slot else torch.int32
            self._attachments.add(call, lambda plain: {name: plain.to(dtype, copy=True)}, tensor)

    def _sketch(self, call: Call, name: str, tensor: torch.Tensor) -> None:
        if self._grid is not None and tensor.dtype in _FLOATS:
            self._attachments.add(call, functools.partial(self._sketches, name, self._grid), tensor)

    def _sketches(self, name: str, grid: Shape, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        """`tokens.sketch_tokens`, on the tensor's device. It uses no matmul, which TF32 would round."""
        axes = tokens.token_axes(tuple(tensor.shape), tensor.stride(), grid)
        if axes is None:
            return {}
        leading = [tensor.shape[axis] for axis in axes]
        rows = tensor.movedim(axes, tuple(range(len(axes)))).reshape(math.prod(leading), -1)
        width, parts = rows.shape[1], []
        for block in rows.split(tokens.rows_at_once(width)):
            signed = block.float() * self._signs(width, tensor.device)
            if spare := -width % tokens.SUMS:
                signed = torch.nn.functional.pad(signed, (0, spare))
            sums = signed.reshape(len(block), -1, tokens.SUMS).sum(1)
            parts.append(torch.cat([sums, signed.square_().sum(1, keepdim=True).sqrt()], 1))
        return {name: torch.cat(parts).reshape(*leading, tokens.COLUMNS)}

    def _signs(self, width: int, device: torch.device) -> torch.Tensor:
        """They are computed on the device, since a copy would wait, and once for each stream, so that none races."""
        stream = None if device.type == "cpu" else devices.named(device.type).current_stream(device)
        key = (width, device, getattr(stream, "stream_id", None))
        if key not in self._known_signs:
            self._known_signs[key] = tokens.signs(torch.arange(width, device=device)).float()
        return self._known_signs[key]


def _dense(slots: Slots) -> list[tuple[str, torch.Tensor]]:
    return [(slot, tensor) for slot, tensor in tensors_in(slots) if not tensor.is_nested]
