"""`module_dump`: modules that the program has asked to record as a whole, under names of its own."""

from torch import nn

from probe.errors import ProbeError

names: dict[int, str] = {}  # by the module's id
_stack: list[nn.Module] = []


def module_dump(module: nn.Module, name: str) -> None:
    """Until `module_dump_end()`, record this module under `name` at any level, and nothing inside it."""
    if not isinstance(module, nn.Module) or not isinstance(name, str) or not name:
        raise ProbeError("module_dump() takes a torch.nn.Module and then a name as text.")
    _stack.append(module)
    names[id(module)] = name


def module_dump_end() -> None:
    """End the latest `module_dump()`."""
    if _stack:
        names.pop(id(_stack.pop()), None)
