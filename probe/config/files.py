"""Reads a JSON or YAML file that a person wrote, however their editor saved it."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from probe.errors import ProbeError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_YAML_VALUES = 25_000  # PyYAML is slow


def read_config(source: Any, name_of_dict: str) -> tuple[str, Mapping[Any, Any]]:
    """What errors are to call a config, and its content. `source` is a file or a dict."""
    if isinstance(source, Mapping):
        return name_of_dict, source
    if isinstance(source, str | os.PathLike):
        return str(source), read_mapping(Path(os.path.expanduser(source)))  # noqa: PTH111 - never raises
    raise ProbeError(f"The config must be the path of a JSON or YAML file, or a dict, not {type(source).__name__}.")


def read_mapping(path: Path) -> dict[Any, Any]:
    text = _read_text(path)
    if not text.strip():
        raise ProbeError(f"{path} is empty. Fill it in, or leave it out.")
    try:
        content = _parse_json(text) if path.suffix.lower() == ".json" else _parse_yaml(text)
    except RecursionError:
        raise ProbeError(f"{path} is nested more than {MAX_DEPTH} deep. Flatten it.") from None
    except json.JSONDecodeError as error:
        raise ProbeError(f"{path} is not valid JSON: {error.msg} at line {error.lineno}. {_remedy(error)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ProbeError(f"Cannot read {path}: {' '.join(str(error).split())}. Mend the file.") from None
    if content is not None and not isinstance(content, dict):
        raise ProbeError(f"{path} must hold keys and values, not a {type(content).__name__}.")
    return content or {}


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise ProbeError(f"{path} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise ProbeError(f"Cannot read {path}: {error}. Give the path of a JSON or YAML file.") from None
    if len(data) > MAX_BYTES:
        raise ProbeError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Check that it is the right file.")
    try:
        return data.decode(json.detect_encoding(data)).removeprefix(codecs.BOM_UTF8.decode())
    except UnicodeDecodeError:
        raise ProbeError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None


def _parse_json(text: str) -> Any:
    content = json.loads(text, object_pairs_hook=_without_repeats)
    level = [content]
    for _ in range(MAX_DEPTH):
        children = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [child for group in children for child in group]
    if level:
        raise RecursionError
    return content


def _remedy(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if "escape" in error.msg:
        return "Write each backslash twice, or use /."
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments: remove it, or use YAML."
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
        return "Remove the comma before the closing bracket."
    return "Mend that line."


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    """A YAML loader that limits size and depth, and refuses repeated keys and merge keys, which expand unboundedly.

    Every scalar but null stays text, for its key to parse. YAML would read `010` as 8, and `1.10` as 1.1.
    """

    depth = size = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth, self.size = self.depth + 1, self.size + 1
        if self.size > MAX_YAML_VALUES:
            raise ValueError(f"it has more than {MAX_YAML_VALUES:,} values")
        if self.depth > MAX_DEPTH:
            raise RecursionError
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return self.DEFAULT_SCALAR_TAG if kind is yaml.ScalarNode and not tag.endswith((":null", ":merge")) else tag

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if not node.tag.endswith((":str", ":null", ":seq", ":map")):
            raise ValueError(f"the tag at line {node.start_mark.line + 1} is not supported")
        return super().construct_object(node, deep)

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level >= MAX_DEPTH:  # the scanner looks far ahead of `compose_node`, in quadratic time
            raise RecursionError
        super().fetch_flow_collection_start(token_class)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise ValueError(f"line {node.start_mark.line + 1} must hold keys and values")
        if not all(isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge") for key, _ in node.value):
            raise ValueError("keys must be plain names, and `<<` is not supported")
        return _without_repeats((key.value, self.construct_object(value, deep=True)) for key, value in node.value)


def _parse_yaml(text: str) -> Any:
    """YAML forbids tabs as indentation. Text pasted from a web page has no-break spaces there, and after colons."""
    text = re.sub(r"(?m)(^|[:,-])[ \xa0]+", lambda match: match[0].replace("\xa0", " "), text.expandtabs(4))
    return yaml.load(text, _Loader)
