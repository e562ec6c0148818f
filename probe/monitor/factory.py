"""Which monitor a name stands for, in each framework."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from probe.errors import ProbeError
from probe.monitor.communication import CommunicationMonitor
from probe.monitor.frameworks import FRAMEWORKS, framework_named
from probe.monitor.monitors import ModuleMonitor, Monitor, OptimizerMonitor, ParamMonitor, WeightGradMonitor

_M = TypeVar("_M", bound=type[Monitor])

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

    @overload
    @staticmethod
    def register(framework: str, name: str) -> Callable[[_M], _M]: ...

    @overload
    @staticmethod
    def register(framework: str, name: str, monitor: _M) -> _M: ...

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
