"""The optimizers of DeepSpeed and Megatron, which have a torch optimizer train flat copies, each rank its own share.

They are known by their classes' names, so neither package is imported. Nothing here communicates or copies: all that
it returns is a view of memory that this rank holds anyway.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from probe import torch_internals
from probe.hooks.optimizers import torch_optimizers

with torch_internals.unobserved():
    _NOTHING = torch.empty(0, device="cpu")  # the share of a rank that has none; it makes no row


class Share(NamedTuple):
    """The elements of one parameter that this rank updates."""

    parameter: Any
    copy: torch.Tensor  # what the torch optimizer trains
    start: int  # in `copy`
    size: int

    def of(self, flat: torch.Tensor | None) -> torch.Tensor | None:
        """From a tensor that is laid out as `copy` is: its gradient, or a moment."""
        return _cut(flat, self.start, self.size)


class ShardedOptimizer:
    """What the monitor needs to know of one such optimizer. This base stands for one whose layout is not understood."""

    clips_in_step = False  # then the gradients are final only when the torch optimizer gets them
    sums_micro_batches = True  # whether this rank's own gradient adds up until the step's end

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.inner = torch_optimizers(optimizer)
        self.parameters: set[int] = set()  # their ids, also of those that only other ranks update
        self.shares: dict[int, Share] = {}  # by the parameter's id

    def gradient(self, parameter: Any) -> torch.Tensor | None:
        """This rank's share of it, reduced, with any loss scale, and not yet clipped."""
        return _NOTHING

    def weight(self, parameter: Any) -> torch.Tensor | None:
        """As much of it as is up to date on this rank, both before and after an update."""
        return partitioned_weight(parameter)

    def loss_scale(self) -> float | None:
        return None

    def _add(self, parameter: Any, copy: torch.Tensor, start: int, size: int) -> None:
        if size > 0:
            self.shares[id(parameter)] = Share(parameter, copy, start, size)


class Megatron(ShardedOptimizer):
    """Its distributed optimizer reduces only this rank's range of a bucket. The rest of `main_grad` stays unreduced."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._ranges: dict[int, tuple[int, int]] = {}  # within each parameter of a distributed optimizer
        self._gathered_late: set[int] = set()
        self._parts = list(_unchained(optimizer))
        for part in self._parts:
            if hasattr(part, "model_param_gbuf_map"):
                self._add_distributed(part)
                continue
            halves = zip(_flat(getattr(part, "float16_groups", ())), _copies_of_halves(part), strict=True)
            originals = {id(copy): parameter for parameter, copy in halves}
            for copy in (
                p for inner in torch_optimizers(part) for group in inner.param_groups for p in group["params"]
            ):
                self.parameters.add(id(parameter := originals.get(id(copy), copy)))
                self._add(parameter, copy, 0, copy.numel())

    def _add_distributed(self, part: Any) -> None:
        held = {id(parameter) for buffer in part.buffers for parameter in buffer.params}
        self.parameters |= held
        self._ranges |= dict.fromkeys(held, (0, 0))
        if part.ddp_config.overlap_param_gather:  # the other ranks' updates arrive during the next forward pass
            self._gathered_late |= held
        halves = zip(_flat(part.shard_fp32_from_float16_groups), _flat(part.shard_float16_groups), strict=True)
        copies = [*_flat(part.shard_fp32_groups), *(half if main is None else main for main, half in halves)]
        for parameter, copy in zip(_flat([*part.model_fp32_groups, *part.model_float16_groups]), copies, strict=True):
            own = part._get_model_param_range_map(parameter)["param"]
            self._ranges[id(parameter)] = own.start, own.size
            self._add(parameter, copy, 0, own.size)

    def gradient(self, parameter: Any) -> torch.Tensor | None:
        gradient = whole_gradient(parameter)
        return _cut(gradient, *self._ranges[id(parameter)]) if id(parameter) in self._ranges else gradient

    def weight(self, parameter: Any) -> torch.Tensor | None:
        return _cut(parameter, *self._ranges[id(parameter)]) if id(parameter) in self._gathered_late else parameter

    def loss_scale(self) -> float | None:
        if not any(getattr(part, "grad_scaler", None) for part in self._parts):
            return None
        with torch_internals.unobserved():
            return float(self.optimizer.get_loss_scale())


class DeepSpeed(ShardedOptimizer):
    """Its `step` unscales and clips the gradients, has the torch optimizer update the copies, and clears them."""

    clips_in_step = True

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        if (backup := getattr(optimizer, "backup_optimizer", None)) is not None:  # for what is not offloaded
            self.inner.append(backup)
        self._find_shares()

    def _find_shares(self) -> None:
        raise NotImplementedError

    def loss_scale(self) -> float | None:
        if getattr(self.optimizer, "torch_autocast_gradscaler", None):  # a GradScaler, which is heard anyway
            return None
        scale = getattr(self.optimizer, "loss_scale", None)
        return None if scale is None else float(scale)


class _Zero(DeepSpeed):
    """ZeRO 1 to 3. For each copy, the reduced gradients are a list with an entry for each of its parameters."""

    def __init__(self, optimizer: Any) -> None:
        self._entries: dict[int, tuple[int, int]] = {}  # the list and the entry, by the parameter's id
        super().__init__(optimizer)

    def gradient(self, parameter: Any) -> torch.Tensor | None:
        if (share := self.shares.get(id(parameter))) is None:
            return _NOTHING
        index, entry = self._entries[id(parameter)]
        if gradients := self.optimizer.averaged_gradients.get(index):
            return _cut(gradients[entry], 0, share.size)
        return share.of(share.copy.grad)  # where the optimizer is offloaded


class ZeroOneOrTwo(_Zero):
    """Each group of parameters is laid end to end, and cut into one piece for each rank."""

    def _find_shares(self) -> None:
        zero = self.optimizer
        self.parameters = set(map(id, _flat(zero.bit16_groups)))
        self.sums_micro_batches = not (zero.partition_gradients or zero.use_grad_accum_attribute)
        for index, copy in enumerate(zero.single_partition_of_fp32_groups):
            position = -int(zero.first_offset[index])
            for entry, parameter in enumerate(zero.params_in_partition[index]):
                start, position = max(position, 0), position + parameter.numel()
                self._add(parameter, copy, start, min(position, int(zero.partition_size[index])) - start)
                self._entries[id(parameter)] = index, entry


class ZeroThree(_Zero):
    """Each parameter is cut into one piece for each rank, and is itself empty between its uses."""

    sums_micro_batches = False

    def _find_shares(self) -> None:
        zero = self.optimizer
        self.parameters = set(map(id, _flat(zero.fp16_groups)))
        for index, (group, copy) in enumerate(zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True)):
            start = 0
            for entry, parameter in enumerate(group):
                self._add(parameter, copy, start, _unpadded_size(parameter))
                self._entries[id(parameter)] = index, entry
                start += parameter.partition_numel()


class ZeroOneInFloat32(DeepSpeed):
    """For a model in bfloat16 whose gradients are summed and reduced in float32."""

    sums_micro_batches = False

    def _find_shares(self) -> None:
        zero = self.optimizer
        self.parameters = set(map(id, _flat(zero.bf16_groups)))
        copies = zero.fp32_groups_flat_partition
        self._gradients = dict(zip(map(id, copies), zero.fp32_groups_gradient_flat_partition, strict=True))
        for group, copy in zip(zero.bf16_groups, copies, strict=True):
            for parameter in group:
                if parameter._hp_mapping is not None:
                    address = parameter._hp_mapping.hp_fragment_address
                    self._add(parameter, copy, address.start, address.numel)

    def gradient(self, parameter: Any) -> torch.Tensor | None:
        share = self.shares.get(id(parameter))
        return _NOTHING if share is None else share.of(self._gradients[id(share.copy)])


class HalfPrecision(DeepSpeed):
    """Without ZeRO. Each rank has float32 copies of all parameters: one of each, or one of each group."""

    def _find_shares(self) -> None:
        groups = self.optimizer.fp16_groups
        self.parameters = set(map(id, _flat(groups)))
        if hasattr(self.optimizer, "fp32_groups_flat"):
            copies = self.optimizer.fp32_groups_flat
        else:
            groups, copies = [[parameter] for parameter in _flat(groups)], _flat(self.optimizer.fp32_groups)
        for group, copy in zip(groups, copies, strict=True):
            start = 0
            for parameter in group:
                self._add(parameter, copy, start, parameter.numel())
                start += parameter.numel()

    def gradient(self, parameter: Any) -> torch.Tensor | None:
        return whole_gradient(parameter)


_KINDS: dict[tuple[str, str], type[ShardedOptimizer]] = {
    ("megatron", "MegatronOptimizer"): Megatron,
    ("deepspeed", "DeepSpeedZeroOptimizer"): ZeroOneOrTwo,
    ("deepspeed", "DeepSpeedZeroOptimizer_Stage3"): ZeroThree,
    ("deepspeed", "BF16_Optimizer"): ZeroOneInFloat32,
    ("deepspeed", "FP16_Optimizer"): HalfPrecision,
    ("deepspeed", "FP16_UnfusedOptimizer"): HalfPrecision,
}


def kind_of(optimizer_class: type) -> type[ShardedOptimizer] | None:
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in optimizer_class.__mro__)
    return next(filter(None, map(_KINDS.get, names)), None)


def understand(optimizer: Any, on_error: Callable[[Exception], None]) -> ShardedOptimizer | None:
    """None for any other optimizer. A release that is laid out differently gives no rows, and not wrong ones."""
    if (kind := kind_of(type(optimizer))) is None:
        return None
    try:
        return kind(optimizer)
    except Exception as error:
        on_error(error)
        return ShardedOptimizer(optimizer)


def inside(wrapper: Any) -> Any:
    """The optimizer of DeepSpeed or Megatron that this is, or wraps as an engine or Accelerate does. Or None."""
    while wrapper is not None and kind_of(type(wrapper)) is None:
        inner = getattr(wrapper, "optimizer", None)
        wrapper = None if inner is wrapper else inner
    return wrapper


def around(inner: Any) -> Any:
    """The one that has taken over this torch optimizer, or None. Nothing leads there from the torch optimizer."""
    if not any(package in sys.modules for package, _ in _KINDS):
        return None
    objects = gc.get_objects()
    classes = set(filter(kind_of, set(map(type, objects))))
    found = [own for own in objects if type(own) in classes and any(o is inner for o in torch_optimizers(own))]
    return max(found, key=lambda own: hasattr(own, "chained_optimizers"), default=None)


def whole_gradient(parameter: Any) -> torch.Tensor | None:
    main = vars(parameter).get("main_grad")
    return parameter.grad if main is None else main  # type: ignore[no-any-return]


def is_scattered(modules: Iterable[Any], parameters: Iterable[Any]) -> bool:
    """Whether Megatron reduces only a range of each `main_grad`, which only its optimizer can tell."""
    configs = (vars(module).get("ddp_config") for module in modules)
    return any(getattr(config, "use_distributed_optimizer", False) for config in configs) or any(
        vars(parameter).get("main_param_sharded") for parameter in parameters
    )


def partitioned_weight(parameter: Any) -> torch.Tensor | None:
    """ZeRO 3's piece of a parameter, which needs no optimizer to be found. Any other parameter is whole."""
    piece = vars(parameter).get("ds_tensor")
    return parameter if piece is None else _cut(piece, 0, _unpadded_size(parameter))


def _unpadded_size(parameter: Any) -> int:
    """The last ranks' pieces are filled up with memory that was never written."""
    size: int = parameter.partition_numel()
    return max(min(size, int(parameter.ds_numel) - size * dist.get_rank(parameter.ds_process_group)), 0)


def _cut(tensor: torch.Tensor | None, start: int, size: int) -> torch.Tensor | None:
    """None also for a tensor that was swapped out to disk, and is empty here."""
    if tensor is None or tensor.numel() < start + size:
        return None
    if size == tensor.numel():
        return tensor
    with torch_internals.unobserved_arithmetic(has_history=tensor.requires_grad):
        return tensor.reshape(-1)[start : start + size]


def _unchained(optimizer: Any) -> Iterator[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        for part in optimizer.chained_optimizers:
            yield from _unchained(part)
    else:
        yield optimizer


def _copies_of_halves(part: Any) -> list[Any]:
    return _flat(getattr(part, "fp32_from_float16_groups", ()))


def _flat(groups: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for group in groups for item in group]
