"""Tells the program's device errors from the probe's own, and passes the former on.

A device reports a failed launch late, to whichever call comes next, and an NPU reports it only once. That call is
often one of ours. If we kept the error, the program would go on with a dead queue and stale memory.
"""

import functools
import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch

from probe import devices, torch_internals

_Result = TypeVar("_Result")
_MARK = "_belongs_to_the_program"


def device_call(action: Callable[[], _Result]) -> _Result:
    """Run an action that launches or waits on a device. It must do no harm to run it twice.

    A failure that does not come again was not this action's, so it is marked as the program's. One that does is ours,
    or else is permanent, and then the program will meet it by itself.
    """
    try:
        return action()
    except RuntimeError as error:
        if not (belongs_to_program(error) or is_out_of_memory(error) or _fails_again(action, error)):
            setattr(error, _MARK, True)
        raise


def computed_on(tensor: torch.Tensor, action: Callable[[], _Result]) -> _Result:
    """`device_call`, for an action on a tensor that may just as well be on the host."""
    return action() if tensor.is_cpu else device_call(action)


def belongs_to_program(error: Exception) -> bool:
    return hasattr(error, _MARK) or any(device.is_deferred_error(error) for device in devices.ACCELERATORS)


def is_out_of_memory(error: Exception) -> bool:
    """Whether an allocation of ours failed, which a smaller one may survive."""
    is_allocators = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
    return is_allocators and not belongs_to_program(error)


def pass_on(error: Exception) -> None:
    """Raise the program's error in the program: now, or in a backward pass as that ends.

    On a backend that is written in Python, an exception in an autograd hook would abort the process.
    """
    if torch_internals.backward_pass_id() < 0:
        raise error
    torch_internals.at_end_of_backward(functools.partial(_raise, error))


def _raise(error: Exception) -> NoReturn:
    raise error


def _fails_again(action: Callable[[], object], first: Exception) -> bool:
    try:
        action()
    except Exception as second:
        return _without_numbers(second) == _without_numbers(first)
    return False


def _without_numbers(error: Exception) -> str:
    """An NPU's messages hold the time."""
    return re.sub(r"\d+", "", repr(error))
