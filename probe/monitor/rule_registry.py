"""Which rule a name in a config stands for."""

import importlib
import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from probe.errors import ProbeError
from probe.monitor import config
from probe.monitor.rules import AnomalyNan, Rule
from probe.monitor.turbulence import AnomalyTurbulence

_R = TypeVar("_R", bound=type[Rule])

_classes: dict[str, type[Rule]] = {"AnomalyNan": AnomalyNan, "AnomalyTurbulence": AnomalyTurbulence}


def register_rule(rule: _R) -> _R:
    """Let configs name a subclass of `Rule` by its class name. Works as a decorator."""
    if _classes.setdefault(_checked(rule).__name__, rule) is not rule:
        raise ProbeError(f"There is a rule named {rule.__name__} already. Rename the class.")
    return rule


def make_rule(entry: Any, where: str) -> Rule:
    if not isinstance(entry, Mapping) or not isinstance(entry.get("rule_name"), str):
        raise ProbeError(f'In {where}, each rule must be like {{"rule_name": "AnomalyNan", "args": {{}}}}.')
    parts = config.parse(entry, {"rule_name": (str, None), "args": (config.block, {})}, f"a rule of {where}")
    rule = _class_named(name := parts["rule_name"])
    try:
        return rule(**{key: config.free(value) for key, value in parts["args"].items()})
    except TypeError as error:
        takes = ", ".join(inspect.signature(rule).parameters) or "none"
        raise ProbeError(f"In {where}, {name} has the wrong args: {error}. It takes: {takes}.") from None
    except ValueError as error:
        raise ProbeError(f"In {where}, the argument of {name} is wrong: {error}") from None


def _class_named(name: str) -> type[Rule]:
    module, _, attribute = name.rpartition(".")
    if name in _classes:
        return _classes[name]
    if not module:
        raise ProbeError(
            f"Unknown rule {name!r:.60}. Use one of: {', '.join(_classes)}; or the import path of a rule of your own."
        )
    try:
        return _checked(getattr(importlib.import_module(module), attribute))
    except (ImportError, AttributeError, TypeError) as error:
        raise ProbeError(f"Cannot import the rule {name!r:.60}: {error}. Check it, and PYTHONPATH.") from None


def _checked(rule: Any) -> type[Rule]:
    if not (isinstance(rule, type) and issubclass(rule, Rule)) or rule.check is Rule.check:
        raise ProbeError(f"A rule must be a subclass of probe.monitor.Rule with a check method, not {rule!r:.60}.")
    return rule
