"""Names the modules of a model, without storing anything on them."""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from probe import torch_internals
from probe.capture import relay
from probe.capture.calls import Arguments, Subject
from probe.hooks.arguments import Slots, flatten, numbered
from probe.records import Flag


class ModuleSubject(Subject):
    kind = "module"

    def __init__(self, module: nn.Module, path: str, *, name: str | None = None) -> None:
        """`name` is one given to `module_dump`."""
        is_script = isinstance(module, torch.jit.ScriptModule)
        shown = torch_internals.uncompiled(module)
        class_name = getattr(module, "original_name", "ScriptModule") if is_script else type(shown).__name__
        super().__init__(class_name, Flag.CONTAINER | Flag.OPAQUE if is_script else Flag.CONTAINER)
        self.module = path
        self.stem = ".".join(filter(None, ("Module", name or path, class_name)))
        self.hides_contents = name is not None
        self.instance = weakref.ref(module)
        self._is_sealed = is_script or shown is not module  # no module inside it will record its own parameters
        self._parameter_count = 0
        self.gradients: Any = None  # its ParameterWatch

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        slots = flatten([*numbered(args), *kwargs.items()] if kwargs else numbered(args))
        if parameters := self.parameters():
            slots += [(f"parameters.{name}" if name in kwargs else name, value) for name, value in parameters]
        self._parameter_count = len(parameters)
        return Arguments(slots)

    def differentiable(self, slots: Slots) -> Slots:
        """Its parameters' gradients have a record of their own."""
        return slots[: len(slots) - self._parameter_count]

    def runs_only_torch(self) -> bool:
        return (module := self.instance()) is not None and relay.runs_only_torch(module)

    def parameters(self) -> list[tuple[str, torch.Tensor]]:
        module = self.instance()
        if module is not None and self._is_sealed:
            return list(torch_internals.uncompiled(module).named_parameters())
        own = {} if module is None else torch_internals.own_parameters(module)
        return [entry for entry in own.items() if entry[1] is not None] if own else []


class ModuleNames:
    """Paths come from the models given to `start`, or else from the outermost module that is called."""

    def __init__(self) -> None:
        self._subjects: dict[int, ModuleSubject] = {}
        self._given: set[int] = set()

    def get(self, module: nn.Module) -> ModuleSubject | None:
        return self._subjects.get(id(module))

    def behind_wrapper(self, module: nn.Module) -> ModuleSubject | None:
        """The subject of the module that `torch.compile` wrapped in this one."""
        inner = torch_internals.compiled_module_inside(module)
        return None if inner is None else self.get(inner)

    def adopt(self, root: nn.Module, prefix: str = "", *, given: bool = False) -> list[tuple[nn.Module, ModuleSubject]]:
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
        for subject in list(self._subjects.values()):
            for name, parameter in subject.parameters():
                full_name = f"{subject.module}.{name}" if subject.module else name
                if id(parameter) not in names and full_name not in taken:
                    names[id(parameter)] = full_name
                    taken.add(full_name)
        return names

    def subjects(self) -> list[ModuleSubject]:
        return list(self._subjects.values())

    def _name(self, module: nn.Module, path: str, given: bool) -> ModuleSubject:
        subject, earlier = ModuleSubject(module, path), self.get(module)
        subject.instance = weakref.ref(module, functools.partial(self._forget, id(module)))
        subject.gradients = earlier and earlier.gradients
        self._subjects[id(module)] = subject
        if given:
            self._given.add(id(module))
        return subject

    def _forget(self, key: int, _: object) -> None:
        self._subjects.pop(key, None)
        self._given.discard(key)
