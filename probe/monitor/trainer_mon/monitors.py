"""The monitors as `TrainerMon` configures them: the built-in ones limited to its targets, and four of its own."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from probe import torch_internals
from probe.hooks.optimizers import torch_optimizers
from probe.monitor import monitors, table
from probe.monitor.frameworks import Named
from probe.monitor.monitors import Label, Monitor
from probe.monitor.step import WHOLE_STEP, StepState
from probe.monitor.table import UNUSED, Figures
from probe.monitor.trainer_mon.config import TrainerMonConfig

_POWER_ITERATIONS = 30
_QUERIES_AT_ONCE = 512


def make_monitors(config: TrainerMonConfig, step_state: StepState) -> list[Monitor]:
    made = []
    for name, given in config.monitors().items():
        options = _CLASSES[name]._parse(given, f"the {name!r} settings of {config.origin}") | {"config": config}
        made.append(_CLASSES[name](name, options, step_state))
    return made


def _spellings(name: str, vpp_stage: int | None) -> tuple[str, str]:
    """A target may name its virtual stage or not, and a single model is stage 0."""
    bare = name.removeprefix(f"{vpp_stage}:")
    return bare, f"{max(vpp_stage or 0, 0)}:{bare}"


def _named(modules: Iterable[Named], names: Iterable[str], step_state: StepState) -> list[Named]:
    wanted = set(names)
    found = [module for module in modules if not wanted.isdisjoint(_spellings(module.name, module.vpp_stage))]
    if not found:
        step_state.say(f"no module is named {' or '.join(map(repr, sorted(wanted)))}. Use a name from named_modules().")
    return found


class _OfTargets(Monitor):
    """Reads only the parameters that `targets` names, or that lie in a module that it names."""

    def __init__(self, name: str, options: Mapping[str, Any], step_state: StepState) -> None:
        super().__init__(name, options, step_state)
        prefixes = tuple(f"{target}." for target in options["config"].targets) or ("",)
        parameters = self._adapter.parameters
        self._left_out = {
            p.name for p in parameters if not any(f"{n}.".startswith(prefixes) for n in _spellings(p.name, p.vpp_stage))
        }
        if len(self._left_out) == len(parameters):
            step_state.say("no parameter lies in the targets. Use names from named_modules() or named_parameters().")

    def _read(self, label: Label, tensor: Any, micro_step: int = WHOLE_STEP, scale: float = 1.0) -> Figures:
        return table.UNREAD if label[1] in self._left_out else super()._read(label, tensor, micro_step, scale)

    def _moments(self, optimizer: int | None) -> Iterator[tuple[Named, dict[str, torch.Tensor]]]:
        found: dict[str, tuple[Named, dict[str, torch.Tensor]]] = {}
        for parameter, scope, moment in self._adapter.moments(optimizer or 0):
            if parameter.name not in self._left_out:
                found.setdefault(parameter.name, (parameter, {}))[1][scope] = _local(moment)
        return iter(found.values())


def _local(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor."""
    with torch_internals.unobserved():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()  # type: ignore[no-any-return]


class _Gradients(_OfTargets, monitors.WeightGradMonitor):
    def _watch(self, parameter: Named) -> None:
        if parameter.name not in self._left_out:
            super()._watch(parameter)

    def end_step(self) -> None:
        for row, (metric, *_) in enumerate(self._step_state.rows):
            if metric.scope == UNUSED and metric.name in self._left_out:
                self._step_state.withdraw(row)
        super().end_step()


class _Moments(_OfTargets, monitors.OptimizerMonitor): ...


class _Parameters(_OfTargets, monitors.ParamMonitor): ...


class _Activations(monitors.ModuleMonitor):
    def __init__(self, name: str, options: Mapping[str, Any], step_state: StepState) -> None:
        super().__init__(name, options, step_state)
        self._config: TrainerMonConfig = options["config"]
        if self._config.targets and not self._config.all_xy:
            self._targets = {module.name for module in _named(self._adapter.modules, self._config.targets, step_state)}

    def module_tensor(self, module: Named, side: str, slot: str, tensor: Any, micro_step: int) -> None:
        is_gradient = side.startswith("grad_")
        self._saw_gradient |= is_gradient  # which ends a micro-batch, whether or not it is read
        if not (self._config.forward_only if is_gradient else self._config.backward_only):
            super().module_tensor(module, side, slot, tensor, micro_step)


class _UpdateAndRatio(_OfTargets):
    """Adam's step before the learning rate, with its epsilon (`update`) and without (`ratio`)."""

    _needs = "optimizer"

    def after_update(self, optimizer: int | None) -> None:
        inner = torch_optimizers(self._adapter.optimizers[optimizer or 0])
        groups = [group for own in inner for group in own.param_groups if "betas" in group]
        if not groups:
            self._step_state.say("ur_distribution is for Adam and its like, and records nothing of this optimizer.")
            return
        own_groups = {id(parameter): group for group in groups for parameter in group["params"]}
        count = self._adapter.updates_made() or int(groups[0].get("step", 1))
        for parameter, moments in self._moments(optimizer):
            group = own_groups.get(id(parameter.value), groups[0])
            with torch_internals.unobserved():
                mean = moments["exp_avg"].float() / (1 - group["betas"][0] ** count)
                root = (moments["exp_avg_sq"].float() / (1 - group["betas"][1] ** count)).sqrt()
                figures = {"update": mean / (root + group["eps"]), "ratio": torch.where(root == 0, 0.0, mean / root)}
            for scope, tensor in figures.items():
                self._read((parameter.vpp_stage, parameter.name, scope), tensor)


class _MomentumDirection(_OfTargets):
    """The share of a gradient's elements that have the sign of the momentum so far. The first step has none."""

    _needs = "optimizer"

    def before_update(self, optimizer: int | None) -> None:
        for parameter, moments in self._moments(optimizer):
            gradient, momentum = self._adapter.gradient(parameter), moments.get("exp_avg")
            if gradient is None or momentum is None or not momentum.numel():
                continue
            if (gradient := _local(gradient)).numel() != momentum.numel():
                self._step_state.say("mg_direction leaves out a gradient that is not sharded like its moment.")
                continue
            with torch_internals.unobserved():
                share = (gradient.sign().flatten() == momentum.sign().flatten().to(gradient.device)).float().mean()
            self._read((parameter.vpp_stage, parameter.name, "mg_direction"), share)


class _LinearFeatures(Monitor):
    """A weight's spectral norm (`kernel_norm`), and its Frobenius norm over that (`sr`)."""

    _needs = "model"

    def __init__(self, name: str, options: Mapping[str, Any], step_state: StepState) -> None:
        super().__init__(name, options, step_state)
        modules = self._adapter.modules
        if names := options["config"].l2_targets["linear_hook"]:
            modules = _named(modules, names, step_state)
        self._modules = [module for module in modules if not isinstance(module.value, torch.nn.Embedding)]

    def before_update(self, optimizer: int | None) -> None:
        if optimizer:  # once in a step is enough
            return
        for module in self._modules:
            # Asking for the attribute could run a parametrization, and spectral_norm's changes its own state.
            weight = torch_internals.own_parameters(module.value).get("weight")
            if weight is None or weight.ndim != 2 or not weight.numel():
                continue
            with torch_internals.unobserved():
                matrix = _local(weight).float()
                largest = _spectral_norm(matrix)
                figures = {"kernel_norm": largest, "sr": matrix.norm() / largest.clamp(min=1e-30)}
            for scope, figure in figures.items():
                self._read((module.vpp_stage, module.name, scope), figure)


def _spectral_norm(matrix: torch.Tensor) -> torch.Tensor:
    """By power iteration, from a start that takes nothing from the program's generator."""
    vector = torch.randn(matrix.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(matrix)
    for _ in range(_POWER_ITERATIONS):
        vector = torch.nn.functional.normalize(matrix.t() @ (matrix @ vector), dim=0, eps=1e-30)
    return (matrix @ vector).norm()  # type: ignore[no-any-return]


class _AttentionFeatures(monitors.ModuleMonitor):
    """Of causal attention from a module's first two inputs: the `entropy` and the `softmax_max` of a typical query."""

    def __init__(self, name: str, options: Mapping[str, Any], step_state: StepState) -> None:
        super().__init__(name, options, step_state)
        config: TrainerMonConfig = options["config"]
        self._targets = {m.name for m in _named(self._adapter.modules, config.l2_targets["attention_hook"], step_state)}
        self._batch_axis = config.sa_order.split(",").index("b")
        self._inputs: list[torch.Tensor] | None = None  # of the call that has just begun

    def module_began(self, module: Named) -> int | None:
        self._inputs = []
        return super().module_began(module)

    def module_tensor(self, module: Named, side: str, slot: str, tensor: Any, micro_step: int) -> None:
        self._saw_gradient |= side.startswith("grad_")
        if side != "input" or self._inputs is None:
            self._inputs = None
            return
        self._inputs.append(tensor)
        if len(self._inputs) < 2:
            return
        (query, key), self._inputs = self._inputs, None
        if query.ndim != 4 or key.ndim != 4 or query.shape[3] != key.shape[3] or query.shape[2] % key.shape[2]:
            self._step_state.say(f"{module.name} is not given a query and a key of four axes first, so it is left out.")
            return
        with torch_internals.unobserved():
            figures = _attention_figures(*(_local(x).select(self._batch_axis, 0) for x in (query, key)))
        for scope, figure in zip(("entropy", "softmax_max"), figures, strict=True):
            self._read((module.vpp_stage, module.name, scope), figure, micro_step)


def _attention_figures(query: torch.Tensor, key: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The means over the queries and heads of one sequence, whose axes are position, head and channel."""
    query, key = (x.float().transpose(0, 1) for x in (query, key))
    key = key.repeat_interleave(query.shape[0] // key.shape[0], 0)
    positions = torch.arange(key.shape[1], device=key.device)
    entropies, peaks = [], []
    own_positions = positions[-query.shape[1] :]
    for part, own in zip(query.split(_QUERIES_AT_ONCE, 1), own_positions.split(_QUERIES_AT_ONCE), strict=True):
        scores = part @ key.mT / math.sqrt(query.shape[2])
        weights = scores.masked_fill(positions > own[:, None], -math.inf).softmax(-1)
        entropies.append(torch.special.entr(weights).sum(-1))
        peaks.append(weights.amax(-1))
    return torch.cat(entropies, 1).mean(), torch.cat(peaks, 1).mean()


_CLASSES: dict[str, type[Monitor]] = {
    "module": _Activations,
    "weight_grad": _Gradients,
    "optimizer": _Moments,
    "param": _Parameters,
    "cc": monitors.CommunicationMonitor,
    "update_ratio": _UpdateAndRatio,
    "mg_direction": _MomentumDirection,
    "linear_hook": _LinearFeatures,
    "attention_hook": _AttentionFeatures,
}
