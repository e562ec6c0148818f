"""Translates the target's names into the golden's."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from probe import op_facts
from probe.config.files import read_mapping
from probe.errors import ProbeError
from probe.store.tensor_names import TensorName

MappingSource = str | os.PathLike[str] | Mapping[str, str] | None

# Attributes under which DDP, torch.compile, FSDP and checkpoint wrappers keep the real module.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def whole_name(path: str, class_name: str) -> str:
    """A module as a mapping names it. The class is known by its capital."""
    is_plain = class_name[:1].isupper() and "." not in class_name
    return f"{path}.{class_name if is_plain else 'Module'}"


class NameMapping:
    """The user's two mappings: of modules, and of records or tensors."""

    def __init__(self, modules: MappingSource = None, tensors: MappingSource = None) -> None:
        self._paths: dict[str, str] = {}
        self._parts: dict[str, str] = {}
        for target, golden in _entries(modules).items():
            (old, had_class), (new, _) = _split_class(target), _split_class(golden)
            (self._paths if had_class else self._parts)[old] = new
        self.tensors = [(_tensor_name(target), _tensor_name(golden)) for target, golden in _entries(tensors).items()]

    def golden_path(self, path: str) -> str:
        """A module's path as the golden spells it. A whole name wins over a part, and renames all under it."""
        for candidate in (path, without_wrappers(path)):
            for old in sorted(filter(None, self._paths), key=len, reverse=True):
                if f"{candidate}.".startswith(f"{old}."):
                    return without_wrappers(self._paths[old] + candidate[len(old) :]).strip(".")
        # A name with a class may be the end of a longer one, as "fc1.Linear" is of "block.fc1.Linear".
        ends = {old: rf"(?<=\.){re.escape(old)}(?![^.])" for old in filter(None, self._paths)}
        if patterns := ends | {old: re.escape(old) for old in self._parts}:
            pattern = "|".join(patterns[old] for old in sorted(patterns, key=len, reverse=True))
            path = re.sub(pattern, lambda match: self._parts.get(match[0]) or self._paths.get(match[0], ""), path)
        return without_wrappers(path).strip(".")


def _entries(source: MappingSource) -> dict[str, str]:
    entries = source or {} if source is None or isinstance(source, Mapping) else read_mapping(Path(source))
    for target, golden in entries.items():
        if not isinstance(golden, str | int) or not str(target):
            raise ProbeError(f"The mapping of {target!r} must be one name. Write each line as `target: golden`.")
    return {str(target): str(golden) for target, golden in entries.items()}


def _split_class(name: str) -> tuple[str, bool]:
    """Modules are paired by path, so the class in "fc1.Linear" only marks a name as whole."""
    name = name.removeprefix("Module.")
    path, _, last = name.rpartition(".")
    return (path, True) if path and last[:1].isupper() else (name, False)


def _tensor_name(name: str) -> TensorName:
    return TensorName.parse(op_facts.respell_operators(name))
