"""The five built-in monitors, their base `Monitor`, and `MonitorFactory`, which finds one by name.

A monitor decides which tensors are read, when, and under what name. An adapter finds and reads them.
"""

import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from probe import redaction
from probe.config import schema
from probe.config.schema import Numbers, Parser, as_flag, as_numbers, as_texts, whole_from, wrong_value
from probe.errors import ProbeError, warn
from probe.hooks.patches import Undo
from probe.monitor import table
from probe.monitor.frameworks import FRAMEWORKS, Collective, Delivered, Named, Tensor, framework_named
from probe.monitor.step import WHOLE_STEP, StepState
from probe.monitor.table import NORM, STATISTICS, UNUSED, Figures, Metric

Label = tuple[Any, ...]  # a virtual pipeline stage, a name and a scope; then any further parts of the name
Line = tuple[str, int]  # of source code
Keys = Mapping[str, tuple[Parser, Any]]  # how each option of a monitor is parsed, and its default

_NO_GRADIENT = table.pack(0, 0, 0, 0, 0, 1, 1)
_PHASES = {"input": "forward", "output": "forward", "grad_output": "backward", "grad_input": "backward"}
_DEFAULT_OPS = STATISTICS[:5]
_PROBE = str(Path(__file__).parents[1])


def _ops(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(schema.one_of(*STATISTICS), schema.as_items(value)))) or _DEFAULT_OPS


_COMMON_KEYS: Keys = {"enabled": (as_flag, False), "ops": (_ops, _DEFAULT_OPS), "eps": (schema.as_non_negative, 1e-8)}


class Monitor:
    """The base of all monitors. Override the events that matter, and call `record` there.

    `defaults` names the options beyond `enabled`, `ops` and `eps`. All of them arrive in `self.options`.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    _keys: ClassVar[Keys] = {}
    _needs: ClassVar[str | None] = None  # an argument of `start`

    def __init__(self, name: str, options: Mapping[str, Any], step_state: StepState) -> None:
        self.name, self.options = name, options
        self._step_state, self._adapter = step_state, step_state.adapter
        self.model, self.optimizer = self._adapter.model, self._adapter.optimizer
        self._eps, self._counts_zeros = options["eps"], "zeros" in options["ops"]
        self._metrics: dict[Label, Metric] = {}
        self._undos: list[Undo] = []
        if self._needs and getattr(self, self._needs) is None:
            raise ProbeError(f"The {name} monitor needs start({self._needs}=...). Pass it, or disable the monitor.")

    @classmethod
    def _parse(cls, given: Mapping[Any, Any], where: str) -> dict[str, Any]:
        own = {key: (schema.as_any, default) for key, default in cls.defaults.items()}
        keys = {**_COMMON_KEYS, **cls._keys, **own}
        defaults = {key: default for key, (_, default) in keys.items()}
        return defaults | schema.parse_keys({key: parse for key, (parse, _) in keys.items()}, given, where)

    def start(self) -> None:
        """Install hooks. Called before each run of recorded steps."""

    def stop(self) -> None:
        """Remove them, so that the steps in between cost nothing."""
        while self._undos:
            self._undos.pop()()

    def before_clipping(self, optimizer: int | None) -> None:
        """Called only where the program announces that it will clip, or DeepSpeed is about to."""

    def before_update(self, optimizer: int | None) -> None:
        """The gradients are final. `optimizer` is an index, or None if `start` was given no optimizer."""

    def _gradients_delivered(self, gradients: Delivered) -> None:
        """Between `before_update` and `after_update`, from an optimizer that clips inside its own step."""

    def after_update(self, optimizer: int | None) -> None:
        """Not called for an update that a loss scaler skipped."""

    def end_step(self) -> None:
        """The last chance to record in this step."""

    def record(self, name: str, scope: str, tensor: Tensor) -> None:
        """Add a row with the tensor's statistics as they are now."""
        if self._step_state.has_room():
            with self._adapter.guard():
                self._read((-1, str(name), str(scope)), tensor)

    def _read(self, label: Label, tensor: Tensor, micro_step: int = WHOLE_STEP, scale: float = 1.0) -> Figures:
        metric = self._metrics.get(label) or self._new_metric(label, tensor)
        values = self._adapter.measure(tensor, self._eps * scale, self._counts_zeros)
        self._step_state.rows.append((metric, micro_step, values, scale))
        return values

    def _new_metric(self, label: Label, tensor: Tensor) -> Metric:
        vpp_stage, name, scope, *suffixes = label
        name = ".".join([name, *map(redaction.label, suffixes)])  # a slot may be the key of a dict
        metric = Metric(self.name, name, scope, vpp_stage, self._adapter.is_discrete(tensor))
        return self._metrics.setdefault(label, metric)


class ModuleMonitor(Monitor):
    """The monitor `module`: the inputs and outputs of each call of a module, and their gradients."""

    _keys: ClassVar[Keys] = {"enabled": (as_flag, True), "targets": (as_texts, ())}
    _needs = "model"

    def __init__(self, name: str, options: Mapping[str, Any], step_state: StepState) -> None:
        super().__init__(name, options, step_state)
        modules, targets = self._adapter.modules, options["targets"]
        self._targets = {m.name for m in modules if not targets or any(target in m.name for target in targets)}
        self._roots = {module.name for module in modules if module.name in ("", f"{module.vpp_stage}:")}
        if not self._targets:
            step_state.say(f"no module's name contains {' or '.join(map(repr, targets))}, so {name} records nothing.")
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
        if not self._step_state.has_room():
            return None
        if self._step_state.micro_batches == 1:
            if self._saw_gradient:
                self._micro_step += 1
            self._saw_gradient = False
        elif module.name in self._roots:
            self._micro_step = min(self._root_calls[module.name], self._step_state.micro_batches - 1)
            self._root_calls[module.name] += 1
        return self._micro_step if module.name in self._targets else None

    def module_recomputed(self, module: Named) -> int | None:
        return self._micro_step if self._step_state.is_open and module.name in self._targets else None

    def module_tensor(self, module: Named, side: str, slot: str, tensor: Tensor, micro_step: int) -> None:
        """Spells out `_read`, since it runs for each tensor of each call."""
        step_state, phase, scale = self._step_state, _PHASES[side], 1.0
        if step_state.is_open:
            if phase == "backward":
                self._saw_gradient, scale = True, step_state.scale
            label = (module.vpp_stage, module.name, phase, side, slot)
            metric = self._metrics.get(label) or self._new_metric(label, tensor)
            values = self._adapter.measure(tensor, self._eps * scale, self._counts_zeros)
            step_state.rows.append((metric, micro_step, values, scale))


@dataclass(slots=True)
class _Unreduced:
    """A parameter's gradient on this rank, in the step so far."""

    metric: Metric
    passes: int = 0
    row: int = 0  # of the latest pass


class WeightGradMonitor(Monitor):
    """The monitor `weight_grad`: each parameter's gradient, as backward makes it and as the optimizer gets it."""

    _keys: ClassVar[Keys] = {
        "monitor_mbs_grad": (as_flag, False),
        "micro_batch_number": (whole_from(1), None),
        "grad_acc_steps": (whole_from(1), None),
    }
    _needs = "model"

    def __init__(self, name: str, options: Mapping[str, Any], step_state: StepState) -> None:
        super().__init__(name, options, step_state)
        step_state.micro_batches = (
            options["micro_batch_number"] or options["grad_acc_steps"] or step_state.micro_batches
        )
        self._keeps_each = options["monitor_mbs_grad"] or not self._adapter.sums_micro_batches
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
        step_state = self._step_state
        if not step_state.has_room():
            return
        if unreduced.passes and not self._keeps_each:  # which pass is the last shows only afterwards
            step_state.withdraw(unreduced.row)
        micro_step = unreduced.passes if self._keeps_each else max(unreduced.passes, step_state.micro_batches - 1)
        values = self._adapter.measure(gradient, self._eps * step_state.scale, self._counts_zeros)
        unreduced.passes, unreduced.row = unreduced.passes + 1, len(step_state.rows)
        step_state.rows.append((unreduced.metric, micro_step, values, step_state.scale))

    def before_clipping(self, optimizer: int | None) -> None:
        self._read_gradients(self._held_for(optimizer), "unclipped", self._step_state.scale_of_gradients(optimizer))

    def before_update(self, optimizer: int | None) -> None:
        if optimizer is None or not self._adapter.clips_in_step(optimizer):
            self._read_gradients(self._held_for(optimizer), "reduced", self._step_state.scale_of_gradients(optimizer))

    def _gradients_delivered(self, gradients: Delivered) -> None:
        self._read_gradients(gradients(), "reduced", 1.0)

    def _held_for(self, optimizer: int | None) -> list[tuple[Named, Tensor | None]]:
        return [(parameter, self._adapter.gradient(parameter)) for parameter in self._adapter.trained_by(optimizer)]

    def _read_gradients(self, gradients: Iterable[tuple[Named, Tensor | None]], scope: str, scale: float) -> None:
        reached = {name for name, unreduced in self._watched.items() if unreduced.passes}
        for parameter, gradient in gradients:
            if gradient is not None:
                values = self._read((parameter.vpp_stage, parameter.name, scope), gradient, WHOLE_STEP, scale)
                if scope == "reduced" and reached and parameter.name not in reached:
                    self._unreached.append(values)
            elif scope == "reduced" and parameter.name not in reached:
                unused = Metric(self.name, parameter.name, UNUSED, parameter.vpp_stage)
                self._step_state.rows.append((unused, WHOLE_STEP, _NO_GRADIENT, 1.0))
            elif scope == "reduced":
                self._step_state.say(
                    "the reduced gradients were cleared before the monitor could read them, or only the optimizer "
                    "knows where they are. Pass it to start(), or call the monitor's step() before zero_grad()."
                )

    def _mark_zeroed_as_unused(self) -> None:
        """A `main_grad`, or a gradient that is zeroed in place, exists whether or not backward reaches it."""
        self._adapter.settle()
        unreached, self._unreached, rows = self._unreached, [], self._step_state.rows
        zeroed = {id(values) for values in unreached if table.unpack(values)[NORM] == 0}
        if not zeroed:
            return
        for index, (metric, _, values, _) in enumerate(rows):
            if id(values) in zeroed:
                rows[index] = metric._replace(scope=UNUSED), WHOLE_STEP, _NO_GRADIENT, 1.0


class OptimizerMonitor(Monitor):
    """The monitor `optimizer`: Adam's moments, after each update."""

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
            self._step_state.say(f"{name} keeps no exp_avg or exp_avg_sq, so {self.name} records nothing of it.")


class ParamMonitor(Monitor):
    """The monitor `param`: each parameter, before and after its update."""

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
                if (weight := self._adapter.weight(parameter)) is not None:
                    self._read((parameter.vpp_stage, parameter.name, scope), weight)


def _lines(value: Any) -> tuple[Line, ...]:
    lines = []
    for text in as_texts(value):
        if not (match := re.fullmatch(r"(.+)\[([0-9]{1,9})\]", text)):
            raise wrong_value('lines such as "train.py[23]"', text)
        lines.append((match[1].removeprefix("./"), int(match[2])))
    return tuple(lines)


class CommunicationMonitor(Monitor):
    """The monitor `cc`: one row in a step for each argument of each kind of collective."""

    _keys: ClassVar[Keys] = {
        "cc_codeline": (_lines, ()),
        "cc_log_only": (as_flag, False),
        "cc_pre_hook": (as_flag, False),
        "module_ranks": (as_numbers, Numbers()),
    }

    @classmethod
    def _parse(cls, given: Mapping[Any, Any], where: str) -> dict[str, Any]:
        block = given.get("cc_distribution") or {}
        nested = schema.parse_value(f"In {where}, 'cc_distribution'", schema.as_block, block)
        nested = {"enabled" if key == "enable" else key: value for key, value in nested.items()}
        return super()._parse(nested | {key: value for key, value in given.items() if key != "cc_distribution"}, where)

    def __init__(self, name: str, options: Mapping[str, Any], step_state: StepState) -> None:
        super().__init__(name, options, step_state)
        self._calls: dict[Metric, list[tuple[Figures, float]]] = {}
        self._places: dict[Metric, int] = {}
        self._logged: set[tuple[str, tuple[Line, ...]]] = set()

    def start(self) -> None:
        if self._step_state.rank in self.options["module_ranks"]:
            self._undos.append(self._adapter.watch_collectives(self._begin))

    def _begin(self, call: Collective) -> Callable[[Collective], None] | None:
        if not self._step_state.is_open or (self.options["cc_codeline"] and not self._comes_from_chosen_line()):
            return None
        if self.options["cc_log_only"]:
            self._log(call.op)
            return None
        scale = self._step_state.scale if call.sums_gradients else 1.0
        if self.options["cc_pre_hook"]:
            self._take("pre", scale, call)
        return functools.partial(self._take, "post", scale)

    def _take(self, side: str, scale: float, call: Collective) -> None:
        step_state = self._step_state
        if not step_state.is_open:
            return
        for slot, tensor in call.arguments:
            name = f"{call.op}/rank{step_state.rank}/{side}_{slot}"
            metric = Metric(self.name, name, "comm", None, self._adapter.is_discrete(tensor))
            values = self._adapter.measure(tensor, self._eps * scale, self._counts_zeros)
            # One row, however many dtypes the calls had. It is judged if any of them was floating-point.
            key = metric._replace(discrete=False)
            self._calls.setdefault(key, []).append((values, scale))
            if not metric.discrete:
                self._places[key] = len(step_state.rows)

    def end_step(self) -> None:
        """A row stands where its last call ended, so that no effect of a call comes before its cause."""
        self._adapter.settle()
        calls, places, rows = self._calls, self._places, self._step_state.rows
        self._calls, self._places = {}, {}
        in_order = sorted(calls, key=lambda metric: places.get(metric, len(rows)))
        end = len(rows)
        for metric in reversed(in_order):
            whole = table.combined([table.unscaled(values, scale) for values, scale in calls[metric]])
            rows.insert(places.get(metric, end), (metric._replace(discrete=metric not in places), WHOLE_STEP, whole, 1))

    def _comes_from_chosen_line(self) -> bool:
        return any(
            line == number and (file == name or file.endswith(f"/{name}"))
            for file, line in _stack()
            for name, number in self.options["cc_codeline"]
        )

    def _log(self, op: str) -> None:
        stack = tuple(line for line in _stack() if not line[0].startswith((_PROBE, self._adapter.library_folder)))
        if (op, stack) not in self._logged:
            self._logged.add((op, stack))
            lines = "".join(f"\n  {file}[{line}]" for file, line in stack)
            warn(f"{op} on rank {self._step_state.rank} is called from:{lines or ' the framework itself'}")


def _stack() -> list[Line]:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1))]


_BUILT_IN: dict[str, type[Monitor]] = {
    "module": ModuleMonitor,
    "weight_grad": WeightGradMonitor,
    "optimizer": OptimizerMonitor,
    "param": ParamMonitor,
    "cc": CommunicationMonitor,
}
_classes = {framework: dict(_BUILT_IN) for framework in FRAMEWORKS}


class MonitorFactory:
    """The monitors that a config can name, keyed by framework and name."""

    @staticmethod
    def register(framework: str, name: str, monitor: Any = None) -> Any:
        """Add a subclass of `Monitor`. Without one, this is a decorator."""
        classes = _classes[framework_named(framework)]
        if not isinstance(name, str) or not name.isidentifier():
            raise ProbeError(f"A monitor's name is part of its files' names. Use letters, digits and _: {name!r:.60}.")
        if monitor is None:
            return lambda decorated: MonitorFactory.register(framework, name, decorated)
        if not (isinstance(monitor, type) and issubclass(monitor, Monitor)):
            raise ProbeError(f"A monitor must be a subclass of probe.monitor.Monitor, not {monitor!r:.60}.")
        if classes.setdefault(name, monitor) is not monitor:
            raise ProbeError(f"{framework} has a monitor named {name!r} already. Choose another name.")
        return monitor

    @staticmethod
    def get(framework: str, name: str) -> type[Monitor]:
        classes = _classes[framework := framework_named(framework)]
        if name not in classes:
            raise ProbeError(
                f"Unknown monitor {name!r:.60} for {framework}. Use one of: {', '.join(classes)}; "
                "or add your own with MonitorFactory.register."
            )
        return classes[name]
