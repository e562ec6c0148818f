"""Finds the plain memory behind any tensor, or says why there is none. It serves the recorder and the monitor."""

import functools
from typing import Any, NamedTuple

import torch

from probe import devices, torch_internals
from probe.devices.errors import computed_on
from probe.forms import encode_layout
from probe.records import Layout
from probe.summary.device import CAPTURING
from probe.summary.host import Geometry

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
FREED = "its memory had been freed"
_HOST = torch.device("cpu")
_MAX_DENSE_ELEMENTS = 1 << 24
MAX_BROADCAST_ELEMENTS = 1 << 31  # a larger view costs the program nothing, but would stall or exhaust the probe


class Exchange(NamedTuple):
    """How C finds the elements of one class of tensor. `exchange.h` knows the items by position."""

    api: Any  # DLPack's
    storage_size: int | None = torch_internals.STORAGE_SIZE_ADDRESS
    # Torch's own methods and properties, which then need no look-up.
    data_ptr: Any = torch_internals.NATIVE_TENSOR.data_ptr
    storage_offset: Any = torch_internals.NATIVE_TENSOR.storage_offset
    is_neg: Any = torch_internals.NATIVE_TENSOR.is_neg
    untyped_storage: Any = torch_internals.NATIVE_TENSOR.untyped_storage
    cdata: Any = torch_internals.CDATA
    requires_grad: Any = torch_internals.NATIVE_TENSOR.requires_grad


# Older releases of torch lack that API, and leave the finding to Python.
EXCHANGES: dict[type, Exchange] = {
    kind: Exchange(api) for kind in PLAIN_TYPES if (api := getattr(kind, "__dlpack_c_exchange_api__", None))
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether ops on it reach a kernel with no class or transform in between."""
    return not (
        torch_internals.is_transformed(tensor)
        or (type(tensor) is not torch.Tensor and torch_internals.intercepts_dispatch(tensor))
        or torch_internals.is_legacy_batched(tensor)
    )


def densify(tensor: torch.Tensor) -> tuple[torch.Tensor | None, Layout]:
    fields: dict[str, Any] = {"requires_grad": tensor.requires_grad}
    if torch.nn.parameter.is_lazy(tensor):
        return None, Layout(dtype_name(tensor.dtype), (), unreadable="its lazy module has not run yet", **fields)
    torch_internals.apply_pending_writes(tensor)
    if shard := torch_internals.local_shard(tensor):
        tensor, fields["sharding"] = shard
    with torch_internals.unobserved():
        tensor = torch_internals.without_transforms(tensor)
        dense, storage = computed_on(tensor, lambda: _dense_form(tensor))
        shape = None if tensor.is_nested or not all(type(size) is int for size in tensor.shape) else tuple(tensor.shape)
        fields |= {"dtype": dtype_name(tensor.dtype), "device": str(tensor.device), "storage": storage}
        if isinstance(dense, str):
            return None, Layout(shape=shape or (), unreadable=dense, **fields)
        if dense.dtype != tensor.dtype:
            fields["dense_dtype"] = dtype_name(dense.dtype)
        if shape not in (None, dense.shape):
            fields["dense_shape"] = tuple(dense.shape)
        return dense, Layout(shape=tuple(dense.shape) if shape is None else shape, **fields)


def _dense_form(tensor: torch.Tensor) -> tuple[torch.Tensor | str, str]:
    if tensor.is_meta or torch_internals.is_legacy_batched(tensor):
        return "it is on the meta device" if tensor.is_meta else "it is batched by autograd", "strided"
    if torch_internals.intercepts_dispatch(tensor):
        return _unwrap_subclass(tensor), "nested" if tensor.is_nested else "strided"
    is_as_shown = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    if not (is_as_shown or tensor.is_cpu) and devices.is_capturing():
        return CAPTURING, "strided"
    if tensor.is_quantized or not is_as_shown:  # torch's kernels would read it unchecked
        parts = torch_internals.stored_parts(tensor.detach())
        if not all(lies_in_memory(part, memory_layout_of(part)) for part in parts):
            return FREED, "strided"
    if tensor.is_nested:
        parts = [part.reshape(-1) for part in tensor.unbind()]
        return torch.cat(parts) if parts else torch.empty(0, dtype=tensor.dtype, device=tensor.device), "nested"
    if tensor.is_quantized:
        return tensor.dequantize(), "quantized"
    if tensor.layout is not torch.strided:
        storage = str(tensor.layout).removeprefix("torch.").lstrip("_")
        if tensor.is_mkldnn or tensor.numel() <= _MAX_DENSE_ELEMENTS:
            return tensor.detach().to_dense(), storage
        return torch_internals.sparse_values(tensor.detach()), storage
    if tensor.numel() > MAX_BROADCAST_ELEMENTS and 0 in tensor.stride():
        return f"it is a broadcast of {tensor.numel():,} elements", "strided"
    if torch_internals.is_zero_placeholder(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device), "strided"
    return torch.Tensor.detach(tensor).resolve_conj().resolve_neg(), "strided"


def _unwrap_subclass(tensor: torch.Tensor) -> torch.Tensor | str:
    if torch_internals.awaits_collective(tensor):
        return "a collective is still writing it"
    inner = torch_internals.inner_tensors(tensor)
    if len(inner) == 1 and (tensor.is_nested or (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype)):
        return _dense_form(inner[0])[0]
    return f"it is a {type(tensor).__name__}, whose elements only its own class can read"


class MemoryLayout(NamedTuple):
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

    def fits(self, storage_bytes: int, offset: int) -> bool:
        """A storage can be shrunk beneath its tensors."""
        return not self.geometry.span or offset * self.item_size + self.geometry.span <= storage_bytes


def memory_layout_of(tensor: torch.Tensor) -> MemoryLayout:
    return _memory_layout(tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.requires_grad)


def lies_in_memory(tensor: torch.Tensor, memory: MemoryLayout) -> bool:
    """False once its storage has been freed or shrunk. In a private format, only an empty storage shows that."""
    size = torch_internals.storage_bytes(tensor)
    if memory.fits(size, int(tensor.storage_offset())):
        return True
    with torch_internals.unobserved():
        return size > 0 and devices.named(memory.layout.device).has_private_format(tensor)


def find_on_host(tensor: torch.Tensor) -> tuple[MemoryLayout, int, int] | None:
    """The layout, address and offset of an ordinary tensor that lies whole in the host's memory."""
    if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu:
        return None
    try:
        memory = _memory_layout(tensor.dtype, tensor.shape, tensor.stride(), _HOST, tensor.requires_grad)
        address, offset = tensor.data_ptr(), int(tensor.storage_offset())
    except Exception:  # sparse, nested and transformed tensors refuse some of the questions
        return None
    has_memory = address > offset * memory.item_size  # FSDP frees it, and leaves only the offset in the address
    if not has_memory or memory.needs_care or tensor.is_neg():
        return None
    return (memory, address, offset) if memory.fits(torch_internals.storage_bytes(tensor), offset) else None


@functools.lru_cache(maxsize=4096)
def _memory_layout(
    dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...], device: torch.device, grad: bool
) -> MemoryLayout:
    name = dtype_name(dtype)
    layout = Layout(name, tuple(shape), str(device), stride, grad)
    needs_care = (
        device.type == "meta" or dtype.is_complex or name.startswith("q") or layout.size > MAX_BROADCAST_ELEMENTS
    )
    geometry = Geometry.of(name, dtype.itemsize, tuple(shape), stride)
    return MemoryLayout(layout, encode_layout(layout), geometry, dtype.itemsize, device.type == "cpu", needs_care)
