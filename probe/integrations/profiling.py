"""The `profiling` option: torch_npu's profiler on an NPU, and torch's elsewhere."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from probe import devices
from probe.config.schema import refuse_unknown
from probe.errors import ProbeError, warn
from probe.hooks.collectives import ranks


@dataclass(frozen=True)
class Schedule:
    """The steps to profile, as the arguments of `torch.profiler.schedule`."""

    wait: int = 1
    warmup: int = 1
    active: int = 1
    repeat: int = 1
    skip_first: int = 20


_SCHEDULE_KEYS = tuple(field.name for field in dataclasses.fields(Schedule))


@dataclass(frozen=True)
class ProfilingPlan:
    """The `profiling` option, checked."""

    path: Path
    level: int
    schedule: Schedule

    @classmethod
    def of(cls, option: Any) -> "ProfilingPlan":
        """From a folder, or a dict of `path`, `level` and `schedule`, whose keys may also stand beside them."""
        if isinstance(option, str | os.PathLike):
            option = {"path": option}
        if not isinstance(option, Mapping):
            raise ProbeError(f"profiling must be a folder, or a dict of path, level and schedule, not {option!r:.60}.")
        rest = dict(option)
        path, level, schedule = rest.pop("path", "profile"), rest.pop("level", 0), rest.pop("schedule", None)
        for key in rest:
            refuse_unknown(key, ("path", "level", "schedule", *_SCHEDULE_KEYS), "profiling")
        if type(level) is not int or level not in (0, 1, 2):
            raise ProbeError(
                f"profiling has no level {level!r:.60}. Use 0 (the device alone), 1 (the host and shapes too) "
                "or 2 (stacks and memory too)."
            )
        return cls(_folder(path), level, _schedule(schedule, rest))


class Profiler:
    """A profiler that runs from the moment that it is made."""

    def __init__(self, plan: ProfilingPlan, model: nn.Module) -> None:
        self._plan, self._steps = plan, 0
        device_type = next((parameter.device.type for parameter in model.parameters()), "cpu")
        package = devices.named("npu").profiler() or torch.profiler
        activities, more = package.ProfilerActivity, {}
        if package is torch.profiler:
            device = getattr(activities, device_type.upper(), activities.CPU)
        else:
            detail = package.ProfilerLevel.Level1 if plan.level else package.ProfilerLevel.Level0
            device, more = activities.NPU, {"experimental_config": package._ExperimentalConfig(profiler_level=detail)}
        self._profile = package.profile(
            activities=[activities.CPU, device] if plan.level and device != activities.CPU else [device],
            schedule=package.schedule(**dataclasses.asdict(plan.schedule)),  # the two order these differently
            on_trace_ready=package.tensorboard_trace_handler(str(plan.path), worker_name=f"rank{ranks.current_rank()}"),
            record_shapes=plan.level >= 1,
            with_stack=plan.level >= 2,
            profile_memory=plan.level >= 2,
            **more,
        )
        self._profile.start()

    def step(self) -> None:
        self._steps += 1
        self._profile.step()

    def stop(self) -> None:
        """Writes a trace that is under way."""
        self._profile.stop()
        schedule = self._plan.schedule
        if self._steps <= (idle := schedule.skip_first + schedule.wait + schedule.warmup):
            warn(
                f"nothing was profiled: the schedule lets {idle} steps pass, and training ended after {self._steps}. "
                "Lower skip_first."
            )


def _folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not str(path).strip() or "\0" in str(path):
        raise ProbeError(f"The path of profiling must name a folder, not {path!r:.60}.")
    folder = Path(os.path.expanduser(path)).resolve()  # noqa: PTH111 - never raises; torch_npu refuses links
    existing = next(candidate for candidate in (folder, *folder.parents) if os.path.lexists(candidate))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise ProbeError(f"Cannot write traces to {folder}: {existing} is not a writable folder. Change the path.")
    return folder


def _schedule(given: Any, beside: Mapping[str, Any]) -> Schedule:
    if isinstance(given, list | tuple) and len(given) == len(_SCHEDULE_KEYS):
        given = dict(zip(_SCHEDULE_KEYS, given, strict=True))
    if given is not None and not isinstance(given, Mapping):
        names = ", ".join(_SCHEDULE_KEYS)
        raise ProbeError(f"The schedule of profiling must be a dict, or the five numbers {names}, not {given!r:.60}.")
    numbers = dict(given or {})
    for key in numbers:
        refuse_unknown(key, _SCHEDULE_KEYS, "the schedule of profiling")
    for key in numbers.keys() & beside.keys():
        raise ProbeError(f"profiling gives {key!r} both in its schedule and beside it. Remove one.")
    for key, value in (numbers := numbers | dict(beside)).items():
        least = 1 if key == "active" else 0
        if type(value) is not int or value < least:
            raise ProbeError(f"In profiling, {key!r} must be a whole number from {least}, not {value!r:.60}.")
    return Schedule(**numbers)
