"""What a call did besides returning: the arguments that it changed, the copies that it began, and how it failed."""

import torch

from probe import redaction, torch_internals
from probe.capture.calls import Call
from probe.hooks.arguments import Slots, tensors_in
from probe.records import Flag

NamedTensors = list[tuple[str, torch.Tensor]]


def versions_of(inputs: Slots) -> list[int]:
    return [torch_internals.version(value) for _, value in inputs if not isinstance(value, str)]


def changed_inputs(call: Call) -> NamedTensors:
    """An op's are known from its name. No list says what a module changes, so there the versions tell."""
    assert call.arguments is not None
    slots, binding = call.arguments
    if binding.changed:
        return [(slot, tensor) for slot, tensor in tensors_in(slots) if slot.partition(".")[0] in binding.changed]
    if call.versions is None or (now := versions_of(slots)) == call.versions:
        return []
    return [named for named, old, new in zip(tensors_in(slots), call.versions, now, strict=True) if old != new]


def with_changed(outputs: Slots, changed: NamedTensors) -> Slots:
    """A changed input is an output too, if the call does not return it."""
    returned = {id(value) for _, value in outputs}
    return outputs + [(f"mutated.{slot}", tensor) for slot, tensor in changed if id(tensor) not in returned]


def positions_among(outputs: Slots, changed: NamedTensors) -> set[int]:
    ids = {id(tensor) for _, tensor in changed}
    return {position for position, (_, tensor) in enumerate(tensors_in(outputs)) if id(tensor) in ids}


def cards_copied_from(inputs: Slots, outputs: Slots) -> set[torch.device]:
    """For a cast or a copy: those from which it may still be writing to the host's memory."""
    if "true" not in [value for _, value in inputs if isinstance(value, str)]:  # no `non_blocking`
        return set()
    tensors = [tensor for _, tensor in tensors_in([*inputs, *outputs])]
    cards = {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}
    is_upload = all(not tensor.is_cpu for _, tensor in tensors_in(outputs)) and bool(tensors_in(outputs))
    return cards if any(tensor.is_cpu for tensor in tensors) and not is_upload else set()


def mark_failed(call: Call, error: BaseException) -> None:
    if torch_internals.ends_recomputation(error):
        call.flags |= Flag.UNFINISHED.value
    else:
        call.flags |= Flag.RAISED.value
        call.add_detail("error", f"{type(error).__name__}: {redaction.text(str(error)[:2000]):.500}")
