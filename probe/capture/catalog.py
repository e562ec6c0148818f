"""Which functions are recorded, and under what names."""

import functools
import inspect
import operator
import pkgutil
from collections.abc import Iterator
from typing import Any

import torch

from probe import op_facts, torch_internals
from probe.capture.ops import HOOKModule
from probe.config.recording import Config
from probe.errors import ProbeError, suggest
from probe.hooks.patches import Function

_NAMESPACES: dict[str, Any] = {
    "Functional": torch.nn.functional,
    "VF": torch_internals.VF,
    "Torch": torch,
    "Tensor": torch.Tensor,
}
_HOMES = {
    "torch.nn.functional": "Functional",
    "torch._C._nn": "Functional",
    "torch": "Torch",
    "torch.functional": "Torch",
    "torch._tensor": "Tensor",
    "TensorBase": "Tensor",
}  # where torch defines the functions of each family
_MAX_REMEMBERED = 20_000


class Catalog(dict[Function, "HOOKModule | None"]):
    """Maps what a function mode is handed to its template, or to None. Each function is looked into once."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._risk_level = config.risk_level
        self._added: dict[Function, str] = {}
        self.user_functions: list[tuple[Any, str, str]] = []  # owner, attribute, op: these need wrapping
        for name in config.add_ops:
            self._add(name)
        self._dropped = {op_facts.respell_operators(name).rstrip(".") for name in config.drop_ops}
        for name in self._dropped - op_facts.listed_ops() - set(config.add_ops):
            if not name.startswith(("Aten.", "NPU.", "Function.", "Optimizer.", "Triton.")):
                raise ProbeError(
                    f"drop_ops names {name!r}, which is not listed. {suggest(name, op_facts.listed_ops())}"
                )

    def __missing__(self, function: Function) -> HOOKModule | None:
        if inspect.isfunction(function) and isinstance(inner := inspect.unwrap(function), torch_internals.OP_TYPES):
            return self[inner]  # a mode is handed whatever an op's name in torch.ops is bound to
        op = self._added.get(function) or _name_of(function)
        template = _template(op, function) if op and self.admits(op) else None
        if len(self) < _MAX_REMEMBERED:
            self[function] = template
        return template

    def admits(self, op: str) -> bool:
        traits = op_facts.traits(op)
        if "collective" in traits:
            return op not in self._dropped
        if op in self._dropped or (self._risk_level == "FOCUS" and traits & {"view", "index", "cast"}):
            return False
        is_users_own = op_facts.is_custom(op)  # nothing says that it is light
        return self._risk_level != "CORE" or is_users_own or "core" in traits

    def _add(self, name: str) -> None:
        prefix, _, rest = name.partition(".")
        owner_name, _, attribute = name.rpartition(".")
        if prefix in ("Aten", "NPU", "Distributed"):
            return  # every collective, and every op of torch.ops that touches a tensor, is recorded already
        try:
            if prefix in _NAMESPACES:
                self._added[operator.attrgetter(rest)(_NAMESPACES[prefix])] = name
            elif callable(getattr(owner := pkgutil.resolve_name(owner_name), attribute)):
                self.user_functions.append((owner, attribute, name))
            else:
                raise AttributeError("it is not a function")
        except (AttributeError, ImportError, ValueError) as error:
            raise ProbeError(
                f"add_ops names {name!r}, which was not found ({error}). Give a name such as 'Torch.foo', "
                "or the import path of a function, such as 'my_package.kernels.fused_add'."
            ) from None


@functools.cache
def _template(op: str, function: Function) -> HOOKModule:
    return HOOKModule(op, function)


def _name_of(function: Function) -> str | None:
    if not isinstance(function, torch_internals.OP_TYPES):
        if function is getattr(torch.Tensor, "npu", None):  # appears whenever the backend is imported
            return "Tensor.npu"
        return _LISTED_FUNCTIONS.get(function) or _own_name(function)
    namespace, name = torch_internals.qualified_name(function)
    if namespace == "aten":
        return op if (op := f"Aten.{name}") in op_facts.listed_ops() else None
    schemas = torch_internals.schemas_of(function)
    if namespace in ("prim", *torch_internals.COLLECTIVE_NAMESPACES) or not any(
        "Tensor" in str(item.type) for s in schemas for item in (*s.arguments, *s.returns)
    ):
        return None
    return f"NPU.{name}" if namespace == "npu" else f"Aten.{namespace}.{name}"


def _own_name(function: Function) -> str | None:
    """For a function of torch that the program has hidden behind a wrapper, or reached by a private route."""
    if not torch_internals.is_torchs_own(function):
        return None
    home = getattr(function, "__module__", None) or function.__qualname__.partition(".")[0]
    name = op_facts.table("operators")["renamed"].get(function.__name__, function.__name__)
    candidates = [f"{prefix}.{name}", f"{prefix}.{name.lstrip('_')}"] if (prefix := _HOMES.get(home)) else []
    if isinstance(function, torch_internals.BUILTIN_TYPES):
        candidates.append(f"Aten.{name}")
    return next((op for op in candidates if op in op_facts.listed_ops()), None)


def _listed() -> Iterator[tuple[Function, str]]:
    for family, prefix in op_facts.FAMILIES.items():
        if prefix not in _NAMESPACES:
            continue
        for name in op_facts.table(family):
            try:
                function = operator.attrgetter(name)(_NAMESPACES[prefix])
            except AttributeError:
                continue  # not in this release of torch
            yield inspect.unwrap(function, stop=torch_internals.is_torchs_own), f"{prefix}.{name}"
    operators = op_facts.table("operators")
    for dunder, name in ({name: name for name in operators["kept"]} | operators["renamed"]).items():
        if hasattr(torch.Tensor, dunder):
            yield getattr(torch.Tensor, dunder), f"Tensor.{name}"
    for name in operators["properties"]:
        yield getattr(torch.Tensor, name).__get__, f"Tensor.{name}"


# Reversed, so that the earliest name wins.
_LISTED_FUNCTIONS = {function: op for function, op in reversed([*_listed()]) if torch_internals.is_torchs_own(function)}
