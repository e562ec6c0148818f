"""Puts C in front of a `TensorReader`, for the ordinary tensors in the host's memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from probe import compiled
from probe.capture.calls import Moment, Reading
from probe.capture.dense import EXCHANGES
from probe.capture.layouts import kind_of
from probe.summary.host import HAS_NATIVE, Geometry

if _IS_BUILT := HAS_NATIVE and compiled.is_usable("probe.capture._reading"):
    from probe.capture._reading import read_tensor
    from probe.summary._native import summarise

ReadAtMoment = Callable[[torch.Tensor, bool, Moment], Reading]

_kinds: dict[bytes, Any] = {}


class Shortcut(NamedTuple):
    """C knows the items by position."""

    exchanges: dict[type, Any]
    kinds: dict[bytes, Any]  # what `describe` said, by dtype, shape and stride
    describe: Callable[[torch.Tensor], tuple[Any, ...] | None]
    summarise: Callable[..., bytes | None]
    number: Callable[[bytes], int]
    keep: Callable[[int, Geometry], int]
    otherwise: ReadAtMoment
    is_for_gradients: bool


def shortened(
    read: ReadAtMoment, number: Callable[[bytes], int], keep: Callable[[int, Geometry], int], *, for_gradients: bool
) -> ReadAtMoment:
    """`number` stores a summary, and `keep` the values at an address."""
    if not _IS_BUILT:
        return read
    shortcut = Shortcut(EXCHANGES, _kinds, _describe, summarise, number, keep, read, for_gradients)
    return functools.partial(read_tensor, shortcut)


def _describe(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    _, text, geometry, _, _, needs_care = kind_of(tensor)
    if needs_care:
        return None
    return text, geometry, geometry.order, geometry.span, geometry.native_code, geometry.shape, geometry.stride
