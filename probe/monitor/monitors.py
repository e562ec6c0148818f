"""Monitors decide which tensors are read, when, and under what name. An adapter finds and reads them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from probe.config.schema import as_flag, as_texts
from probe.errors import ProbeError
from probe.monitor import config, table
from probe.monitor.config import Keys, whole
from probe.monitor.frameworks import Named, Tensor, Undo
from probe.monitor.step import WHOLE_STEP, Recording
from probe.monitor.table import NORM, UNUSED, Figures, Metric

Label = tuple[Any, ...]  # a virtual pipeline stage, a name and a scope; then any further parts of the name

_NO_GRADIENT = table.pack(0, 0, 0, 0, 0, 1, 1)
_PHASES = {"input": "forward", "output": "forward", "grad_output": "backward", "grad_input": "backward"}


class Monitor:
    """The base of all monitors. Override the moments that matter, and call `record` there.

    `defaults` names the options beyond `enabled`, `ops` and `eps`. All of them arrive in `self.options`.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    _keys: ClassVar[Keys] = {}
    _needs: ClassVar[str | None] = None  # an argument of `start`

    def __init__(self, name: str, options: Mapping[str, Any], recording: Recording) -> None:
        self.name, self.options = name, options
        self._recording, self._adapter = recording, recording.adapter
        self.model, self.optimizer = self._adapter.model, self._adapter.optimizer
        self._eps, self._counts_zeros = options["eps"], "zeros" in options["ops"]
        self._metrics: dict[Label, Metric] = {}
        self._undos: list[Undo] = []
        if self._needs and getattr(self, self._needs) is None:
            raise ProbeError(f"The {name} monitor needs start({self._needs}=...). Pass it, or disable the monitor.")

    @classmethod
    def _parse(cls, given: Mapping[Any, Any], where: str) -> dict[str, Any]:
        own = {key: (config.free, default) for key, default in cls.defaults.items()}
        return config.parse(given, {**config.MONITOR_KEYS, **cls._keys, **own}, where)

    def start(self) -> None:
        """Install hooks. Called before each run of recorded steps."""

    def stop(self) -> None:
        """Remove them, so that the steps in between cost nothing."""
        while self._undos:
            self._undos.pop()()

    def before_clipping(self, optimizer: int | None) -> None:
        """Called only where the program announces that it will clip."""

    def before_update(self, optimizer: int | None) -> None:
        """The gradients are final. `optimizer` is an index, or None if `start` was given no optimizer."""

    def after_update(self, optimizer: int | None) -> None:
        """Not called for an update that a loss scaler skipped."""

    def end_step(self) -> None:
        """The last chance to record in this step."""

    def record(self, name: str, scope: str, tensor: Tensor) -> None:
        """Add a row with the tensor's statistics as they are now."""
        if self._recording.has_room():
            with self._adapter.guard():
                self._read((-1, str(name), str(scope)), tensor)

    def _read(self, label: Label, tensor: Tensor, micro_step: int = WHOLE_STEP, scale: float = 1.0) -> Figures:
        metric = self._metrics.get(label) or self._new_metric(label, tensor)
        values = self._adapter.measure(tensor, self._eps * scale, self._counts_zeros)
        self._recording.rows.append((metric, micro_step, values, scale))
        return values

    def _new_metric(self, label: Label, tensor: Tensor) -> Metric:
        vpp_stage, name, scope, *suffixes = label
        metric = Metric(self.name, ".".join([name, *suffixes]), scope, vpp_stage, self._adapter.is_discrete(tensor))
        return self._metrics.setdefault(label, metric)


class ModuleMonitor(Monitor):
    _keys: ClassVar[Keys] = {"enabled": (as_flag, True), "targets": (as_texts, ())}
    _needs = "model"

    def __init__(self, name: str, options: Mapping[str, Any], recording: Recording) -> None:
        super().__init__(name, options, recording)
        modules, targets = self._adapter.modules, options["targets"]
        self._targets = {m.name for m in modules if not targets or any(target in m.name for target in targets)}
        self._roots = {module.name for module in modules if module.name in ("", f"{module.vpp_stage}:")}
        if not self._targets:
            recording.say(f"no module's name contains {' or '.join(map(repr, targets))}, so {name} records nothing.")
        self.end_step()

    def start(self) -> None:
        watched = self._targets | self._roots
        modules = [module for module in self._adapter.modules if module.name in watched]
        self._undos.append(self._adapter.watch_modules(modules, self))

    def end_step(self) -> None:
        self._micro_step, self._saw_gradient = 0, False
        self._root_calls = dict.fromkeys(self._roots, 0)

    def module_began(self, module: Named) -> int | None:
        """A pipeline runs ahead of its backward passes, so declared micro-batches are counted by calls of the model.

        Otherwise the model may well be called twice for one loss, and only a backward pass ends a micro-batch.
        """
        if not self._recording.has_room():
            return None
        if self._recording.micro_batches == 1:
            self._micro_step += self._saw_gradient
            self._saw_gradient = False
        elif module.name in self._roots:
            self._micro_step = min(self._root_calls[module.name], self._recording.micro_batches - 1)
            self._root_calls[module.name] += 1
        return self._micro_step if module.name in self._targets else None

    def module_recomputed(self, module: Named) -> int | None:
        return self._micro_step if self._recording.is_open and module.name in self._targets else None

    def module_tensor(self, module: Named, side: str, slot: str, tensor: Tensor, micro_step: int) -> None:
        """Spells out `_read`, since it runs for each tensor of each call."""
        recording, phase, scale = self._recording, _PHASES[side], 1.0
        if recording.is_open:
            if phase == "backward":
                self._saw_gradient, scale = True, recording.scale
            label = (module.vpp_stage, module.name, phase, side, slot)
            metric = self._metrics.get(label) or self._new_metric(label, tensor)
            values = self._adapter.measure(tensor, self._eps * scale, self._counts_zeros)
            recording.rows.append((metric, micro_step, values, scale))


@dataclass(slots=True)
class _Unreduced:
    """A parameter's gradient on this rank, in the step so far."""

    metric: Metric
    passes: int = 0
    row: int = 0  # of the latest pass


class WeightGradMonitor(Monitor):
    _keys: ClassVar[Keys] = {
        "monitor_mbs_grad": (as_flag, False),
        "micro_batch_number": (whole(1), None),
        "grad_acc_steps": (whole(1), None),
    }
    _needs = "model"

    def __init__(self, name: str, options: Mapping[str, Any], recording: Recording) -> None:
        super().__init__(name, options, recording)
        recording.micro_batches = options["micro_batch_number"] or options["grad_acc_steps"] or recording.micro_batches
        self._keeps_each = options["monitor_mbs_grad"]
        self._watched: dict[str, _Unreduced] = {}
        self._unreached: list[Figures] = []  # of the gradients that no backward pass of this step added to

    def start(self) -> None:
        self._watched.clear()
        self.end_step()

    def end_step(self) -> None:
        if self._unreached:
            self._mark_zeroed_as_unused()
        for unreduced in self._watched.values():
            unreduced.passes = 0
        if len(self._watched) < len(self._adapter.parameters):  # some may have been unfrozen
            for parameter in self._adapter.trained_by(None):
                if parameter.name not in self._watched:
                    self._watch(parameter)

    def _watch(self, parameter: Named) -> None:
        unreduced = _Unreduced(Metric(self.name, parameter.name, "unreduced", parameter.vpp_stage))
        self._undos.append(self._adapter.watch_gradient(parameter, functools.partial(self._take, unreduced)))
        self._watched[parameter.name] = unreduced

    def _take(self, unreduced: _Unreduced, gradient: Tensor) -> None:
        recording = self._recording
        if not recording.has_room():
            return
        if unreduced.passes and not self._keeps_each:  # which pass is the last shows only afterwards
            recording.withdraw(unreduced.row)
        micro_step = unreduced.passes if self._keeps_each else max(unreduced.passes, recording.micro_batches - 1)
        values = self._adapter.measure(gradient, self._eps * recording.scale, self._counts_zeros)
        unreduced.passes, unreduced.row = unreduced.passes + 1, len(recording.rows)
        recording.rows.append((unreduced.metric, micro_step, values, recording.scale))

    def before_clipping(self, optimizer: int | None) -> None:
        self._read_gradients(optimizer, "unclipped")

    def before_update(self, optimizer: int | None) -> None:
        self._read_gradients(optimizer, "reduced")

    def _read_gradients(self, optimizer: int | None, scope: str) -> None:
        adapter, scale = self._adapter, self._recording.scale_of_gradients(optimizer)
        reached = {name for name, unreduced in self._watched.items() if unreduced.passes}
        for parameter in adapter.trained_by(optimizer):
            if (gradient := adapter.gradient(parameter)) is not None:
                values = self._read((parameter.vpp_stage, parameter.name, scope), gradient, WHOLE_STEP, scale)
                if scope == "reduced" and reached and parameter.name not in reached:
                    self._unreached.append(values)
            elif scope == "reduced" and parameter.name not in reached:
                unused = Metric(self.name, parameter.name, UNUSED, parameter.vpp_stage)
                self._recording.rows.append((unused, WHOLE_STEP, _NO_GRADIENT, 1.0))
            elif scope == "reduced":
                self._recording.say(
                    "gradients were cleared before the monitor could read them as reduced. Pass the optimizer to "
                    "start(), or call the monitor's step() before zero_grad()."
                )

    def _mark_zeroed_as_unused(self) -> None:
        """A `main_grad`, or a gradient that is zeroed in place, exists whether or not backward reaches it."""
        self._adapter.settle()
        unreached, self._unreached, rows = self._unreached, [], self._recording.rows
        zeroed = {id(values) for values in unreached if table.unpack(values)[NORM] == 0}
        for index, (metric, _, values, _) in enumerate(rows if zeroed else ()):
            if id(values) in zeroed:
                rows[index] = metric._replace(scope=UNUSED), WHOLE_STEP, _NO_GRADIENT, 1.0


class OptimizerMonitor(Monitor):
    _keys: ClassVar[Keys] = {"mv_distribution": (as_flag, True)}
    _needs = "optimizer"

    def after_update(self, optimizer: int | None) -> None:
        if optimizer is None or not self.options["mv_distribution"]:
            return
        parameter = None
        for parameter, scope, moment in self._adapter.moments(optimizer):
            self._read((parameter.vpp_stage, parameter.name, scope, scope), moment)
        if parameter is None:
            name = type(self._adapter.optimizers[optimizer]).__name__
            self._recording.say(f"{name} keeps no exp_avg or exp_avg_sq, so {self.name} records nothing of it.")


class ParamMonitor(Monitor):
    _keys: ClassVar[Keys] = {"param_distribution": (as_flag, True)}
    _needs = "model"

    def before_update(self, optimizer: int | None) -> None:
        if optimizer is not None:  # without one, the monitor hears of a step only after its update
            self._read_all(optimizer, "param_origin")

    def after_update(self, optimizer: int | None) -> None:
        self._read_all(optimizer, "param_updated")

    def _read_all(self, optimizer: int | None, scope: str) -> None:
        if self.options["param_distribution"]:
            for parameter in self._adapter.trained_by(optimizer):
                self._read((parameter.vpp_stage, parameter.name, scope), parameter.value)
