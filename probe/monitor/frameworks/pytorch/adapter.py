"""The adapter for PyTorch."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from probe import torch_internals
from probe.hooks.collectives import call, ranks
from probe.hooks.guard import Guard, report
from probe.hooks.install import listen
from probe.hooks.iterations import Iterations
from probe.hooks.listeners import Listener
from probe.hooks.optimizers import torch_optimizers
from probe.hooks.patches import Undo
from probe.monitor.frameworks import Adapter, Collective, CollectiveListener, ModuleEvents, Named, Progress
from probe.monitor.frameworks.pytorch import sharded, updates
from probe.monitor.frameworks.pytorch.gradients import LocalGradients
from probe.monitor.frameworks.pytorch.meter import Meter
from probe.monitor.frameworks.pytorch.modules import ModuleWatch
from probe.monitor.table import Figures

_MOMENTS = ("exp_avg", "exp_avg_sq")


class TorchAdapter(Adapter):
    """Finds and measures the tensors of a torch model and its optimizers."""

    library_folder = torch_internals.TORCH_FOLDER

    def __init__(self, model: Any, optimizer: Any, on_error: Callable[[Exception], None]) -> None:
        on_error = functools.partial(report, on_error)
        super().__init__(model, optimizer, on_error)
        self.adopt(nn.Module, _named_modules, _named_parameters)
        self.optimizers = updates.to_follow(optimizer, {id(parameter.value) for parameter in self.parameters})
        self._meter = Meter(on_error)
        self.measure = self._meter.fastest_measure()  # type: ignore[assignment, method-assign]
        self._local = LocalGradients(self.modules, on_error)
        self._by_identity = {id(parameter.value): parameter for parameter in reversed(self.parameters)}
        understood = enumerate(sharded.understand(own, on_error) for own in self.optimizers)
        self._sharded = {index: own for index, own in understood if own is not None}
        self._keepers = {
            key: own for own in self._sharded.values() for key in own.parameters or self._by_identity.keys()
        }
        self.sums_micro_batches = all(own.sums_micro_batches for own in self._sharded.values())
        self._is_scattered = sharded.is_scattered((m.value for m in self.modules), (p.value for p in self.parameters))

    def rank(self) -> int:
        return ranks.current_rank()

    def pipeline(self) -> tuple[int, list[int]]:
        with contextlib.suppress(Exception):  # no Megatron, or its groups are not set up
            state = sys.modules["megatron.core.parallel_state"]
            mates = torch.distributed.get_process_group_ranks(state.get_pipeline_model_parallel_group())
            return int(state.get_pipeline_model_parallel_rank()), mates
        return super().pipeline()

    def indices_of(self, optimizer: Any) -> list[int]:
        inner = [] if optimizer is None else torch_optimizers(optimizer)
        around = [index for index, own in self._sharded.items() if any(one in own.inner for one in inner)]
        return super().indices_of(optimizer) or around or [i for own in inner for i in Adapter.indices_of(self, own)]

    def updates_made(self) -> int:
        counts = [0]
        with self.guard():
            counts += [int(entry.get("step", 0)) for entry in updates.states_of(self.optimizers[-1]).values()]
        return max(counts)

    def guard(self) -> Guard:
        return Guard(self.on_error)

    def settle(self) -> None:
        self._meter.settle()

    def end_step(self) -> None:
        self._local.end_step()

    def close(self) -> None:
        self._meter.close()

    def measure(self, tensor: torch.Tensor, eps: float, count_zeros: bool) -> Figures:
        return self._meter.measure(tensor, eps, count_zeros)

    def is_discrete(self, tensor: torch.Tensor) -> bool:
        return not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)

    def trained_by(self, optimizer: int | None) -> list[Named]:
        trained = [
            p for p in self.parameters if p.value.requires_grad and type(p.value) is not nn.UninitializedParameter
        ]
        if optimizer is None or len(self.optimizers) == 1:
            return trained
        owners = {id(p): index for index, own in enumerate(self.optimizers) for p in updates.parameters_of(own)}
        owners |= {key: index for index, own in self._sharded.items() for key in own.parameters}
        return [
            p
            for p in trained
            if owners.get(id(p.value), owners.get(id(getattr(p.value, "main_param", None)), 0)) == optimizer
        ]

    def gradient(self, parameter: Named) -> torch.Tensor | None:
        if (keeper := self._keepers.get(id(parameter.value))) is not None:
            return keeper.gradient(parameter.value)
        return None if self._is_scattered else sharded.whole_gradient(parameter.value)

    def weight(self, parameter: Named) -> torch.Tensor | None:
        keeper = self._keepers.get(id(parameter.value))
        return sharded.partitioned_weight(parameter.value) if keeper is None else keeper.weight(parameter.value)

    def clips_in_step(self, optimizer: int) -> bool:
        return optimizer in self._sharded and self._sharded[optimizer].clips_in_step

    def loss_scale(self) -> float | None:
        return next(filter(None, (own.loss_scale() for own in self._sharded.values())), None)

    def moments(self, optimizer: int) -> Iterator[tuple[Named, str, torch.Tensor]]:
        if optimizer in self._sharded:
            yield from self._sharded_moments(optimizer)
            return
        names, own = self._by_identity, self.optimizers[optimizer]
        if not isinstance(own, torch.optim.Optimizer):  # it may train a copy in float32, as Megatron does
            names = names | {id(getattr(p.value, "main_param", p.value)): p for p in self.parameters}
        entries = updates.states_of(own)
        for index, tensor in enumerate(updates.parameters_of(own)):
            parameter = names.get(id(tensor)) or Named(-1, f"optimizer{optimizer}.{index}", tensor)
            entry = entries.get(id(tensor), ())
            for scope in _MOMENTS:
                if scope in entry:
                    yield parameter, scope, entry[scope]

    def _sharded_moments(self, optimizer: int) -> Iterator[tuple[Named, str, torch.Tensor]]:
        own = self._sharded[optimizer]
        entries = {key: entry for inner in own.inner for key, entry in updates.states_of(inner).items()}
        for index, (key, share) in enumerate(own.shares.items()):
            parameter = self._by_identity.get(key) or Named(-1, f"optimizer{optimizer}.{index}", share.parameter)
            for scope in _MOMENTS:
                if (moment := share.of(entries.get(id(share.copy), {}).get(scope))) is not None:
                    yield parameter, scope, moment

    def watch_progress(self, progress: Progress) -> Undo:
        return updates.Updates(self.optimizers, self._sharded, self._by_identity, progress, self.on_error).install()

    def watch_iterations(self, on_end: Callable[[], None]) -> tuple[Callable[[int], None], Undo]:
        iterations = Iterations(lambda: self.optimizers, on_end)
        return lambda index: iterations.updated(self.optimizers[index]), listen(iterations)

    def watch_modules(self, modules: list[Named], events: ModuleEvents) -> Undo:
        roots = {module.vpp_stage: module.value for module in reversed(self.modules)} if self.optimizers else {}
        watch = ModuleWatch(modules, roots, events, self.on_error)
        stop_listening = listen(watch)

        def undo() -> None:
            watch.is_on = False
            stop_listening()

        return undo

    def watch_gradient(self, parameter: Named, take: Callable[[torch.Tensor], None]) -> Undo:
        return self._local.watch(parameter, take)

    def watch_collectives(self, listener: CollectiveListener) -> Undo:
        return listen(_CollectiveWatch(listener, self.on_error))


class _CollectiveWatch(Listener):
    """Tells the monitor of collectives, in its own terms."""

    def __init__(self, listener: CollectiveListener, on_error: Callable[[Exception], None]) -> None:
        self._listener, self._on_error = listener, on_error

    def collective_began(self, collective: call.Collective) -> call.Ending | None:
        """Before the call, a buffer that only receives holds garbage."""
        sends, receives = collective.slot("sends"), collective.slot("receives")
        sent = [(sends or "", tensor) for tensor in collective.sent]
        sums_gradients = collective.reduce is not None and torch_internals.backward_pass_id() >= 0
        began = Collective(collective.op, sent, sums_gradients)

        def end(problem: str | None) -> None:
            received = [(receives or "", tensor) for tensor in collective.received]
            untouched = sent if sends != receives else []
            if problem is None and take is not None:
                with Guard(self._on_error):
                    take(began._replace(arguments=sorted(received + untouched, key=lambda pair: pair[0])))

        take = None
        with Guard(self._on_error):
            take = self._listener(began)
        return None if take is None else end


ADAPTER = TorchAdapter


def _named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A compiled module is known by its wrapper, whose calls alone can be seen."""
    seen = set()
    for path, module in model.named_modules():
        if (name := torch_internals.without_compile_wrappers(path)) not in seen:
            seen.add(name)
            yield name, module


def _named_parameters(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return ((torch_internals.without_compile_wrappers(path), tensor) for path, tensor in model.named_parameters())
