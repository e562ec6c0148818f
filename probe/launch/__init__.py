"""`msprobe dump`: runs an unedited program under the probe."""

from collections.abc import Sequence
from dataclasses import dataclass

from probe.config.recording import Config


@dataclass(frozen=True)
class Plan:
    """The program to run, and the options of `msprobe dump`."""

    program: str
    is_module: bool
    arguments: Sequence[str]
    config: Config
    names_folder: bool = False  # on the command line
    seed: int | None = None
    rm_dropout: bool = False
    from_start: bool = False
    step_on: str = "optimizer"
    exit_after: bool = False

    @property
    def command(self) -> list[str]:
        """What to add to `msprobe dump` to run this again."""
        options = []
        if self.seed is not None:
            options += ["--seed", str(self.seed)]
        if self.rm_dropout:
            options.append("--rm-dropout")
        if self.from_start:
            options.append("--from-start")
        if self.step_on != "optimizer":
            options += ["--step-on", self.step_on]
        if self.is_module:
            options.append("-m")
        return [*options, self.program, *self.arguments]
