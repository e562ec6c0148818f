"""Puts C in front of a `TensorReader`, for the ordinary tensors in the host's memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from probe import extensions
from probe.capture.calls import Reading
from probe.capture.relay import Moment
from probe.store.heap import Data
from probe.store.writer import StepWriter
from probe.summary.host import HAS_NATIVE
from probe.summary.tensors import kind_of

if _IS_BUILT := HAS_NATIVE and extensions.is_usable("probe.capture._reading"):
    from probe.capture._reading import read_tensor
    from probe.summary import _native

ReadAtMoment = Callable[[torch.Tensor, bool, Moment], Reading]

_kinds: dict[bytes, Any] = {}


class Shortcut(NamedTuple):
    """C knows the items by position."""

    exchanges: dict[type, Any]
    kinds: dict[bytes, Any]  # what `describe` said, by dtype, shape and stride
    describe: Callable[[torch.Tensor], tuple[Any, ...] | None]
    summarise: Callable[..., bytes | None]
    number: Callable[[bytes], int]
    keep: Callable[[Data, int], int]
    otherwise: ReadAtMoment
    is_for_gradients: bool


def shortened(
    read: ReadAtMoment, writer: StepWriter, exchanges: dict[type, Any], *, for_gradients: bool
) -> ReadAtMoment:
    if not _IS_BUILT:
        return read
    summarise = _native.summarise
    shortcut = Shortcut(exchanges, _kinds, _describe, summarise, writer.summary, writer.raw_blob, read, for_gradients)
    return functools.partial(read_tensor, shortcut)


def _describe(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    _, text, geometry, _, _, needs_care = kind_of(tensor)
    if needs_care:
        return None
    return text, geometry.name, geometry.order, geometry.span, geometry.native_code, geometry.shape, geometry.stride
