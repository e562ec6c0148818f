"""Names the modules of a model, without storing anything on them."""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from probe import redaction, torch_internals
from probe.capture import read_cache
from probe.capture.calls import PLAIN, Arguments, Callee
from probe.capture.sides import slots_of
from probe.hooks.arguments import POSITIONS, Slots, flatten, numbered
from probe.records import Flag


class ModuleCallee(Callee):
    """A module, under its path in the model."""

    kind = "module"

    def __init__(self, module: nn.Module, path: str, *, name: str | None = None) -> None:
        """`name` is one given to `module_dump`."""
        is_script = isinstance(module, torch.jit.ScriptModule)
        shown = torch_internals.uncompiled(module)
        class_name = getattr(module, "original_name", "ScriptModule") if is_script else type(shown).__name__
        super().__init__(class_name, Flag.CONTAINER | Flag.OPAQUE if is_script else Flag.CONTAINER)
        self.module = path
        self.name_as(".".join(filter(None, ("Module", name or path, class_name))))
        self.hides_contents = name is not None
        self.instance = weakref.ref(module)
        self._is_sealed = is_script  # no module inside it will record its own parameters
        self._parameter_count = 0
        self._secret_slots = {} if isinstance(shown, torch.jit.ScriptModule) else _secret_slots(type(shown).forward)
        self.gradients: Any = None  # its ParameterWatch

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if self._secret_slots or len(args) > len(POSITIONS):
            slots = flatten([*redaction.in_slots(numbered(args), self._secret_slots), *kwargs.items()])
        elif kwargs:
            slots = slots_of((*POSITIONS[: len(args)], *kwargs), (*args, *kwargs.values()))
        else:
            slots = slots_of(POSITIONS, args)
        parameters = self.parameters()
        if kwargs:
            parameters = [(f"parameters.{name}" if name in kwargs else name, value) for name, value in parameters]
        self._parameter_count = len(parameters)
        return slots + parameters, PLAIN

    def differentiable(self, slots: Slots) -> Slots:
        """Its parameters' gradients have a record of their own."""
        return slots[: len(slots) - self._parameter_count]

    def runs_only_torch(self) -> bool:
        return (module := self.instance()) is not None and read_cache.runs_only_torch(module)

    def parameters(self) -> list[tuple[str, torch.Tensor]]:
        module = self.instance()
        if module is not None and self._is_sealed:
            return list(module.named_parameters())
        own = {} if module is None else torch_internals.own_parameters(module)
        return [entry for entry in own.items() if entry[1] is not None] if own else []


@functools.lru_cache(maxsize=256)
def _secret_slots(forward: Any) -> dict[str, str]:
    return redaction.secret_slots(forward, is_method=True)


class ModuleNames:
    """The modules of a step. Paths come from the models given to `start`, or else from the outermost one called."""

    def __init__(self) -> None:
        self._callees: dict[int, ModuleCallee] = {}
        self._given: set[int] = set()

    def get(self, module: nn.Module) -> ModuleCallee | None:
        return self._callees.get(id(module))

    def behind_wrapper(self, module: nn.Module) -> ModuleCallee | None:
        """The callee of the module that `torch.compile` wrapped in this one."""
        inner = torch_internals.compiled_module_inside(module)
        return None if inner is None else self.get(inner)

    def adopt(self, root: nn.Module, prefix: str = "", *, given: bool = False) -> list[tuple[nn.Module, ModuleCallee]]:
        """Returns the modules that got a new name."""
        if not given and (known := self.behind_wrapper(root)):
            return [(root, self._name(root, known.module or "", given))]
        return [
            (module, self._name(module, torch_internals.without_compile_wrappers(path), given))
            for path, module in root.named_modules(prefix=prefix)
            if id(module) not in self._given
        ]

    def parameter_names(self) -> dict[int, str]:
        """Unique, even where two models have modules of the same path."""
        names: dict[int, str] = {}
        taken: set[str] = set()
        for callee in list(self._callees.values()):
            for name, parameter in callee.parameters():
                full_name = f"{callee.module}.{name}" if callee.module else name
                if id(parameter) not in names and full_name not in taken:
                    names[id(parameter)] = full_name
                    taken.add(full_name)
        return names

    def callees(self) -> list[ModuleCallee]:
        return list(self._callees.values())

    def _name(self, module: nn.Module, path: str, given: bool) -> ModuleCallee:
        callee, earlier = ModuleCallee(module, path), self.get(module)
        callee.instance = weakref.ref(module, functools.partial(self._forget, id(module)))
        callee.gradients = earlier and earlier.gradients
        self._callees[id(module)] = callee
        if given:
            self._given.add(id(module))
        return callee

    def _forget(self, key: int, _: object) -> None:
        self._callees.pop(key, None)
        self._given.discard(key)
