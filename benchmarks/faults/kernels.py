"""Other kernels, right and wrong, swapped in below the Python API as another device would."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
MATMULS = (aten.mm, aten.addmm, aten.bmm)
SOFT_OPS = (aten._softmax, aten._log_softmax, aten.native_layer_norm, aten.gelu, aten.silu, aten.rsqrt, aten.mean)


@dataclass(frozen=True)
class Kernel:
    """Replaces `ops` by `run(op, *args, **kwargs)`: everywhere, or within one module in one phase."""

    ops: tuple
    run: Callable
    module: str | None = None
    phase: str = "forward"


class Swapped(TorchDispatchMode):
    def __init__(self, kernel, model):
        super().__init__()
        self.kernel, self.hits = kernel, 0
        self._inside, self._nodes = False, []
        if kernel.module is not None:
            module = model.get_submodule(kernel.module)
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave)

    def _enter(self, *_):
        self._inside, self._first_node = True, torch._C._autograd._get_sequence_nr()

    def _leave(self, *_):
        self._inside = False
        self._nodes.append(range(self._first_node, torch._C._autograd._get_sequence_nr()))

    def _applies(self):
        if self.kernel.module is None or self.kernel.phase == "forward":
            return self.kernel.module is None or self._inside
        node = torch._C._current_autograd_node()
        return node is not None and any(node._sequence_nr() in made for made in self._nodes)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in self.kernel.ops and self._applies():
            self.hits += 1
            return self.kernel.run(op, *args, **(kwargs or {}))
        return op(*args, **(kwargs or {}))


def _recast(tensors, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tensors)


def computed_in(dtype):
    def run(op, *args, **kwargs):
        like = op(*args, **kwargs)
        results = op(*_recast(args, dtype), **kwargs)
        if isinstance(like, torch.Tensor):
            return torch.empty_like(like).copy_(results)
        return tuple(None if t is None else torch.empty_like(t).copy_(r) for t, r in zip(like, results, strict=True))

    return run


def accumulated_in(dtype, chunk):
    """A matmul that sums its inner axis a chunk at a time."""

    def run(op, *args, **kwargs):
        *bias, a, b = args
        total = torch.zeros((), dtype=dtype)
        for start in reversed(range(0, a.shape[-1], chunk)):
            total = total + (a[..., start : start + chunk].float() @ b[..., start : start + chunk, :].float()).to(dtype)
        return sum(bias, total).to(a.dtype)

    return run


def altered(change, output=0):
    """The right result, with one of its outputs changed."""

    def run(op, *args, **kwargs):
        result = op(*args, **kwargs)
        tensor = result if isinstance(result, torch.Tensor) else result[output]
        tensor.copy_(change(tensor.clone()))
        return result

    return run


def scaled(factor, output=0):
    return altered(lambda t: t * factor, output)


def shifted(output=0):
    """Every statistic stays as it was."""
    return altered(lambda t: t.roll(1, 0), output)


def corrupted(count):
    def change(tensor):
        flat = tensor.contiguous().view(-1)
        flat[torch.linspace(7, len(flat) - 7, count).long()] = 3 * flat.float().std().to(flat.dtype)
        return flat.view(tensor.shape)

    return altered(change)


def with_arguments(**changed):
    return lambda op, *args, **kwargs: op(*args, **kwargs | changed)


def with_last_argument(value):
    return lambda op, *args: op(*args[:-1], value)


def lost_if_strided(op, tensor, *args, **kwargs):
    """Updates a contiguous copy, and forgets to write it back."""
    op(tensor.contiguous(), *args, **kwargs)
    return tensor
