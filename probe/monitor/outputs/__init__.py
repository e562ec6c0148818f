"""The formats of the monitor's files, one module each. Each step is on disk before the next begins."""

import abc
import contextlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path

from probe.errors import ProbeError
from probe.monitor.config import MonitorConfig
from probe.monitor.table import Table

_WRITERS = {"csv": "csv_files:CsvWriter", "hdf5": "hdf5_file:Hdf5Writer", "tensorboard": "event_files:EventWriter"}


class Writer(abc.ABC):
    """Writes one rank's tables in one format. `ops` holds the statistics that each monitor asks for."""

    def __init__(self, config: MonitorConfig, rank: int, ops: Mapping[str, tuple[str, ...]]) -> None:
        self.folder = rank_folder(config.output_dir, rank)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.config, self.rank, self.ops = config, rank, ops

    @abc.abstractmethod
    def write(self, table: Table) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def last_step(folder: Path) -> int | None:
        """The last step of the earlier runs in a rank's folder."""

    def last_own_step(self) -> int | None:
        return self.last_step(self.folder)

    def close(self) -> None: ...  # noqa: B027

    def disown(self) -> None:  # noqa: B027
        """In a forked child, which must never write."""


def rank_folder(output_dir: Path, rank: int) -> Path:
    return output_dir / f"rank_{rank}"


def writer_class(name: str) -> type[Writer]:
    try:
        return pkgutil.resolve_name(f"{__name__}.{_WRITERS[name]}")  # type: ignore[no-any-return]
    except ModuleNotFoundError as error:
        raise ProbeError(
            f"The format {name} needs {error.name}. Install it: pip install 'precision-probe[{name}]'."
        ) from None


def next_step(writer: Writer) -> int:
    """Where an earlier run ended. A kill can fall between two ranks' writes, so they follow the first of them."""
    config, own = writer.config, writer.last_own_step()
    if own is None:
        return 0
    leader = None
    if writer.rank != (first := config.rank.first_from(0) or 0):
        with contextlib.suppress(OSError, ProbeError):
            leader = writer.last_step(rank_folder(config.output_dir, first))
    return 1 + (leader if leader is not None and abs(leader - own) <= config.step_interval else own)
