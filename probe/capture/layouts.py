"""How a strided tensor lies in memory, worked out once for all tensors that lie alike."""

import functools
from typing import NamedTuple

import torch

from probe import devices, torch_internals
from probe.capture.dense import MAX_BROADCAST_ELEMENTS, PLAIN_TYPES, dtype_name
from probe.records import Layout
from probe.store.forms import encode_layout
from probe.summary.host import Geometry

_HOST = torch.device("cpu")


class Kind(NamedTuple):
    """What all tensors of one dtype, shape, stride and device have in common."""

    layout: Layout
    text: str
    geometry: Geometry
    item_size: int
    on_host: bool
    needs_care: bool  # its memory may not be what it shows

    def place(self, offset: int) -> tuple[int, str]:
        """Equal for the tensors that show the same part of a storage in the same way. `_reading.c` makes these too."""
        return offset, self.geometry.name

    def fits(self, storage: torch.UntypedStorage, offset: int) -> bool:
        """A storage can be shrunk beneath its tensors."""
        return not self.geometry.span or offset * self.item_size + self.geometry.span <= storage.nbytes()


def kind_of(tensor: torch.Tensor) -> Kind:
    return _kind(tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.requires_grad)


def lies_in_memory(tensor: torch.Tensor, kind: Kind) -> bool:
    """False once its storage has been freed or shrunk. In a private format, only an empty storage shows that."""
    storage = tensor.untyped_storage()
    if kind.fits(storage, int(tensor.storage_offset())):
        return True
    with torch_internals.unobserved():
        return storage.nbytes() > 0 and devices.named(kind.layout.device).has_private_format(tensor)


def find_on_host(tensor: torch.Tensor) -> tuple[Kind, int, int] | None:
    """The kind, address and offset of an ordinary tensor in the host's memory, from as few questions as will do."""
    if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu:
        return None
    try:
        kind = _kind(tensor.dtype, tensor.shape, tensor.stride(), _HOST, tensor.requires_grad)
        address, offset = tensor.data_ptr(), int(tensor.storage_offset())
    except Exception:  # sparse, nested and transformed tensors refuse some of the questions
        return None
    has_memory = address > offset * kind.item_size  # FSDP frees it, and leaves only the offset in the address
    return (kind, address, offset) if has_memory and not kind.needs_care and not tensor.is_neg() else None


@functools.lru_cache(maxsize=4096)
def _kind(dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...], device: torch.device, grad: bool) -> Kind:
    name = dtype_name(dtype)
    layout = Layout(name, tuple(shape), str(device), stride, grad)
    needs_care = (
        device.type == "meta" or dtype.is_complex or name.startswith("q") or layout.size > MAX_BROADCAST_ELEMENTS
    )
    geometry = Geometry.of(name, dtype.itemsize, tuple(shape), stride)
    return Kind(layout, encode_layout(layout), geometry, dtype.itemsize, device.type == "cpu", needs_care)
