"""The config of a recording, and following its file while the program runs.

It comes from a file, a dict or keywords. mindstudio-probe's files load as they are.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probe.config import schema
from probe.config.files import read_config, read_mapping
from probe.config.schema import Numbers, Parser, as_flag, as_limit, as_path, as_texts, one_of, setting, wrong_value
from probe.config.slices import Slice, as_slices
from probe.errors import ProbeError, warn

TASKS = ("statistics", "tensor", "tokens", "structure", "overflow_check", "acc_check")


@dataclass(frozen=True)
class ConfigFile:
    """The file that a config came from, and the keywords that beat it."""

    path: Path
    keywords: Mapping[str, Any]
    stamp: tuple[int, ...] | None  # from just before it was read


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """A value that changes whenever the file does."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _scope(value: Any) -> tuple[str, ...]:
    names = as_texts(value)
    if len(names) > 2:
        raise ValueError(f"takes the first and the last record's name, not {len(names)} names. Use 'list' for more.")
    return names * 2 if len(names) == 1 else names


def _data_mode(value: Any) -> tuple[str, ...]:
    parse = one_of("all", "forward", "backward", "input", "output")
    return tuple(sorted({parse(item) for item in schema.as_items(value)})) or ("all",)


def _request_id(value: Any) -> str | None:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise wrong_value("the id of one request, in quotes", value)
    return str(value).strip() or None


def _namespaces(value: Any) -> tuple[str, ...]:
    names = as_texts(value)
    for name in names:
        if not name.isidentifier():
            raise wrong_value("a list of namespaces of torch.ops, such as _C_ascend", name)
    return names


def _not_offered(instead: str) -> Parser:
    def parse(value: Any) -> None:
        if value:
            raise ValueError(f"is a key of mindstudio-probe that is not offered. {instead}")

    return parse


def _npu_ops(value: Any) -> bool | tuple[str, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        with contextlib.suppress(ValueError):
            return as_flag(value)
        if not isinstance(value, str):
            raise wrong_value("true, false or a list of op names", value)
    return tuple(name.removeprefix("NPU.") for name in as_texts(value)) or False


def _fallback_map(value: Any) -> tuple[tuple[str, str], ...]:
    given = read_mapping(as_path(value)) if isinstance(value, str | os.PathLike) else value
    if not isinstance(given, Mapping):
        raise wrong_value("a block of op names and import paths, or a file that holds one", value)
    for name, path in given.items():
        if not (isinstance(name, str) and name.removeprefix("NPU.").isidentifier() and isinstance(path, str)):
            raise ValueError(f"must give import paths by op name, as in npu_swiglu: my_ops.swiglu. See {name!r:.60}.")
    return tuple((name.removeprefix("NPU."), path) for name, path in given.items())


# mindstudio-probe's files may have a block for each of these, whatever their task.
_OTHER_TASKS = {
    task: f"cannot be {task}, which only mindstudio-probe has. {remedy}"
    for task, remedy in {
        "run_ut": "Use acc_check.",
        "free_benchmark": "Use acc_check, which finds imprecise ops by a float64 replay.",
        "grad_probe": "Use TrainerMonitorV2 to follow gradients.",
        "nan_check": "Use overflow_check.",
        "exception_dump": "Use statistics, which records the call that raises.",
    }.items()
}
_LEVEL = one_of(
    "L0",
    "L1",
    "mix",
    "debug",
    refused={"l2": "cannot be L2: Ascend kernel-level dumps are not supported. Use L1 or mix to record each op."},
)


@dataclass(frozen=True)
class Config:
    """The keys of a recording, which docs/config.md explains."""

    task: str = setting("statistics", one_of(*TASKS, refused=_OTHER_TASKS))
    level: str = setting("mix", _LEVEL)
    dump_path: Path = setting(Path("dump"), as_path)
    step: Numbers = setting(Numbers, schema.as_numbers)
    rank: Numbers = setting(Numbers, schema.as_numbers)
    scope: tuple[str, ...] = setting((), _scope)
    list: tuple[str, ...] = setting((), as_texts)
    tensor_list: tuple[str, ...] = setting((), as_texts)
    data_mode: tuple[str, ...] = setting(("all",), _data_mode)
    slice: tuple[Slice, ...] = setting((), as_slices)
    request_id: str | None = setting(None, _request_id)
    custom_op_namespaces: tuple[str, ...] = setting(("_C_ascend",), _namespaces)
    risk_level: str = setting("ALL", one_of("ALL", "FOCUS", "CORE"))
    add_ops: tuple[str, ...] = setting((), as_texts)
    drop_ops: tuple[str, ...] = setting((), as_texts)
    auto_step: bool | None = setting(None, as_flag)
    overwrite: bool = setting(False, as_flag)
    max_bytes: int | None = setting(None, schema.as_byte_count)
    compress: bool = setting(False, as_flag)
    force_eager: bool = setting(False, as_flag)
    inside_compiled: bool = setting(False, as_flag)
    extra_info: bool = setting(True, as_flag)
    dump_enable: bool | None = setting(None, as_flag)
    overflow_nums: int = setting(1, as_limit)
    bench_path: Path | None = setting(None, as_path)
    diff_nums: int = setting(1, as_limit)
    white_list: tuple[str, ...] = setting((), as_texts)
    black_list: tuple[str, ...] = setting((), as_texts)
    npu_fallback: bool | tuple[str, ...] = setting(False, _npu_ops)
    npu_fallback_map: tuple[tuple[str, str], ...] = setting((), _fallback_map)
    followed: ConfigFile | None = dataclasses.field(default=None, compare=False)  # no key: a file with dump_enable

    def includes(self, word: str, opposite: str) -> bool:
        """Whether `data_mode` keeps a phase or a side. Naming neither of a pair keeps both."""
        return "all" in self.data_mode or word in self.data_mode or opposite not in self.data_mode

    def as_json(self) -> dict[str, Any]:
        values = {key: getattr(self, key) for key in KEYS} | {"slice": [rule._asdict() for rule in self.slice]}
        return {key: str(value) if isinstance(value, Path | Numbers) else value for key, value in values.items()}


KEYS = schema.parsers_of(Config)

_NEEDED_TASKS = {
    "tensor_list": "statistics",
    "bench_path": "tensor",
    "diff_nums": "tensor",
    "overflow_nums": "overflow_check",
    "white_list": "acc_check",
    "black_list": "acc_check",
}

# Keys of mindstudio-probe that change nothing here: how each is checked, the values that ask for what is done
# anyway, and what to say of the others.
_INERT: dict[str, tuple[Parser, tuple[Any, ...], str]] = {
    "async_dump": (as_flag, (True, False), ""),
    "precision": (one_of("high", "low"), ("high",), "statistics are always taken in float32 or better"),
    "summary_mode": (one_of("statistics", "md5", "xor"), ("statistics", "md5", "xor"), ""),
    "error_data_path": (as_path, (), "the tensors of failing ops are kept in the dump itself"),
    "enable_dataloader": (as_flag, (False,), "call start() and step(), or let `msprobe dump` find the steps"),
    "file_format": (str, (), "tensors are kept in the dump, and `msprobe export --format` writes them out"),
    "check_mode": (str, ("all",), "overflow is found in the values, and not in Ascend's registers"),
    "seed": (str, (), "call seed_all(seed), or give `msprobe dump --seed`"),
    "load": (_not_offered("To run an op again on its recorded inputs, use `msprobe export --repro`."), (None,), ""),
    "is_deterministic": (as_flag, (False,), "call seed_all(mode=True)"),
}


def load_config(source: Any = None, **keywords: Any) -> Config:
    """Keywords beat the source. None stands for "not given"."""
    if isinstance(source, Config) and not any(value is not None for value in keywords.values()):
        return source
    file = None
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 - never raises
        file = ConfigFile(path, keywords, stamp_of(path))
    origin, given = read_config({} if source is None else source, "the config")
    top, blocks = _parse_with_blocks(given, origin)
    overrides, more_blocks = _parse_with_blocks(keywords, "the arguments")
    task = overrides.get("task") or top.get("task") or Config.task
    settings = {"dump_path": as_path(Config.dump_path), **top}
    settings |= _parse_block(blocks.get(task), task, origin)
    settings |= _parse_block(more_blocks.get(task), task, "the arguments") | overrides
    for key, needed in _NEEDED_TASKS.items():
        if task != needed and key in settings and settings[key] != getattr(Config, key):
            warn(f"{key!r} has no effect under the task {task}: it belongs to {needed}.")
    if task not in ("statistics", "tensor"):
        for key in [key for key in ("slice", "request_id") if settings.pop(key, None)]:
            warn(f"{key!r} has no effect under the task {task}: it belongs to statistics and tensor.")
    if settings.get("force_eager") and settings.get("inside_compiled"):
        raise ProbeError("force_eager runs no compiled code for inside_compiled to look into. Leave one of them out.")
    return Config(**settings, followed=file if "dump_enable" in settings and "dump_enable" not in overrides else None)


def _parse_with_blocks(given: Mapping[Any, Any], origin: str) -> tuple[dict[str, Any], dict[str, Any]]:
    plain = _normalise_keys(given, origin)
    blocks = {task: plain.pop(task) for task in (*TASKS, *_OTHER_TASKS) if task in plain}
    return _parse(plain, origin), blocks


def _parse_block(block: Any, task: str, origin: str) -> dict[str, Any]:
    if block is None:
        return {}
    block = schema.parse_value(f"In {origin}, {task!r}", schema.as_block, block)
    where = f"the {task!r} block of {origin}"
    settings = _parse(_normalise_keys(block, where), where)
    if "task" in settings:
        raise ProbeError(f"In {where}, 'task' is out of place. Move it to the top level.")
    return settings


def _normalise_keys(given: Mapping[Any, Any], origin: str) -> dict[str, Any]:
    normal: dict[str, Any] = {}
    for key, value in given.items():
        name = str(key).strip().lower()
        if name in normal:
            raise ProbeError(f"In {origin}, the key {name!r} is given twice. Remove one.")
        normal[name] = value
    return normal


def _parse(given: Mapping[str, Any], origin: str) -> dict[str, Any]:
    blank = [key for key in ("bench_path", "error_data_path") if schema.is_blank(given.get(key))]
    parsers = KEYS | {key: parse for key, (parse, _, _) in _INERT.items()}
    settings = schema.parse_keys(parsers, {**given, **dict.fromkeys(blank)}, origin, also_suggest=TASKS)
    for key in [key for key in settings if key in _INERT]:
        _, harmless, reason = _INERT[key]
        if settings.pop(key) not in harmless:
            warn(f"{key!r} in {origin} has no effect: {reason}.")
    return settings


# These are read anew for each step. The others have been built into the run.
_FOLLOWED = ("step", "rank", "level", "scope", "list", "tensor_list", "data_mode", "extra_info", "slice", "request_id")
_PLAIN_TASKS = ("statistics", "tensor", "tokens", "structure")


class Reloader:
    """Follows a config file that has `dump_enable` while the program runs."""

    def __init__(self, config: Config, file: ConfigFile) -> None:
        self._wanted, self._file = config, file
        self._stamp = file.stamp

    def current(self, running: Config, *, between_steps: bool, check: Callable[[Config], object]) -> Config:
        """Costs one `stat` while the file is unchanged, and never raises. `check` may refuse new settings."""
        if (stamp := stamp_of(self._file.path)) != self._stamp:
            self._stamp = stamp
            try:
                self._read(check)
            except ProbeError as error:  # an editor may be half way through writing it
                warn(f"the config has changed, but its last good settings stay in force. {error}")
        if running is self._wanted or between_steps:
            return self._wanted
        return dataclasses.replace(running, dump_enable=self._wanted.dump_enable)

    def _read(self, check: Callable[[Config], object]) -> None:
        old, new = self._wanted, load_config(self._file.path, **self._file.keywords)
        if new.dump_enable is None:
            raise ProbeError(f"{self._file.path} has lost dump_enable. Put it back, as true or false.")
        followed = [*_FOLLOWED, "dump_enable"]
        if old.task in _PLAIN_TASKS and new.task in _PLAIN_TASKS and not old.bench_path:
            followed.append("task")
        wanted = dataclasses.replace(old, **{key: getattr(new, key) for key in followed})
        check(wanted)
        self._wanted, settings = wanted, new.as_json()
        if fixed := [key for key, value in wanted.as_json().items() if value != settings[key]]:
            warn(f"{', '.join(fixed)} cannot change while the program runs, and will apply only to its next run.")
        if new.dump_enable != old.dump_enable:
            warn(f"dump_enable in {self._file.path} has switched recording {'on' if new.dump_enable else 'off'}.")
