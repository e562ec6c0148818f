"""Follows a config file that has `dump_enable` while the program runs."""

import dataclasses
from collections.abc import Callable

from probe.config import Config, Origin, load_config
from probe.errors import ProbeError, warn

# These are read anew for each step. The others have been built into the run.
_FOLLOWED = ("step", "rank", "level", "scope", "list", "tensor_list", "data_mode", "extra_info")
_PLAIN_TASKS = ("statistics", "tensor", "structure")


class Reloader:
    def __init__(self, config: Config, origin: Origin) -> None:
        self._wanted, self._origin = config, origin
        self._stamp = origin.stamp

    def current(self, running: Config, *, between_steps: bool, check: Callable[[Config], object]) -> Config:
        """Costs one `stat` while the file is unchanged, and never raises. `check` may refuse new settings."""
        if (stamp := self._origin.restamped()) != self._stamp:
            self._stamp = stamp
            try:
                self._read(check)
            except ProbeError as error:  # an editor may be half way through writing it
                warn(f"the config has changed, but its last good settings stay in force. {error}")
        if running is self._wanted or between_steps:
            return self._wanted
        return dataclasses.replace(running, dump_enable=self._wanted.dump_enable)

    def _read(self, check: Callable[[Config], object]) -> None:
        old, new = self._wanted, load_config(self._origin.path, **self._origin.keywords)
        if new.dump_enable is None:
            raise ProbeError(f"{self._origin.path} has lost dump_enable. Put it back, as true or false.")
        followed = [*_FOLLOWED, "dump_enable"]
        followed += ["task"] * (old.task in _PLAIN_TASKS and new.task in _PLAIN_TASKS and not old.bench_path)
        wanted = dataclasses.replace(old, **{key: getattr(new, key) for key in followed})
        check(wanted)
        self._wanted, settings = wanted, new.as_json()
        if fixed := [key for key, value in wanted.as_json().items() if value != settings[key]]:
            warn(f"{', '.join(fixed)} cannot change while the program runs, and will apply only to its next run.")
        if new.dump_enable != old.dump_enable:
            warn(f"dump_enable in {self._origin.path} has switched recording {'on' if new.dump_enable else 'off'}.")
