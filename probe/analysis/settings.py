"""What a step's settings allow. A switch may be set during a step, and no record says on which side of that it ran."""

from collections.abc import Mapping, Sequence
from typing import Any

from probe import devices
from probe.devices.base import OperandFormats
from probe.dtypes import roundoff

States = Sequence[Mapping[str, Any]]  # as `StepReader.settings` gives them


def operand_formats(device: str, states: States) -> OperandFormats:
    """For each kind of kernel, the coarsest format to which any of the states lets it round float32 operands."""
    formats: OperandFormats = {}
    for state in states:
        for kind, name in devices.named(device).operand_formats(state).items():
            formats[kind] = max(formats.get(kind, name), name, key=roundoff)
    return formats


def coarsest_state(device: str, states: States) -> Mapping[str, Any]:
    """The state that rounds most; of equal ones, the latest."""
    return max(reversed(states), key=lambda state: sum(map(roundoff, operand_formats(device, [state]).values())))
