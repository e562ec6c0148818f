"""`msprobe dump`: runs an unedited job under the probe.

`command.py` starts it. `startup/` reaches each of its Python processes, and loads `steps.py` into those that import
torch. `ledger.py` gives them their names and folders.
"""

import base64
import os
import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from probe.config.recording import Config


@dataclass(frozen=True)
class Plan:
    """The program to run, and the options of `msprobe dump`."""

    program: str
    kind: Literal["script", "module", "command"]
    arguments: Sequence[str]
    config: Config
    names_folder: bool = False  # on the command line
    rank: int | None = None  # of the command itself, where a launcher has started one for each rank
    seed: int | None = None
    rm_dropout: bool = False
    from_start: bool = False
    step_on: str = "optimizer"
    exit_after: bool = False

    @property
    def effective_seed(self) -> int | None:
        """`--rm-dropout` seeds too."""
        return 1234 if self.seed is None and self.rm_dropout else self.seed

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
        if self.kind != "script":
            options.append("-m" if self.kind == "module" else "--")
        return [*options, self.program, *self.arguments]

    def encoded(self) -> str:
        """For the environment of the job's processes, which thus need not read the config again."""
        return base64.urlsafe_b64encode(zlib.compress(pickle.dumps(self))).decode()

    @staticmethod
    def decoded(text: str) -> "Plan":
        plan: Plan = pickle.loads(zlib.decompress(base64.urlsafe_b64decode(text)))
        return plan


def launched_rank() -> tuple[int, int] | None:
    """The rank and the number of ranks that a launcher's variables give. None for a process on its own."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    place = int(rank) if rank.isdecimal() else 0, int(size) if size.isdecimal() else 1
    return place if rank.isdecimal() and place != (0, 1) else None


def node_name() -> str:
    """Empty on the first machine of a job, and where the launcher does not say."""
    node = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK", "")
    return f"node{node}" if node.isdecimal() and int(node) else ""
