"""What happens when a rule fires in a live run: a line in the log, an entry on disk, and maybe a dump."""

from typing import TYPE_CHECKING

from probe.errors import ProbeError, printable, warn
from probe.monitor.anomalies import AnomalyFile
from probe.monitor.config import Settings
from probe.monitor.detection import Detector
from probe.monitor.rule_registry import make_rule
from probe.monitor.step import Recording
from probe.monitor.table import Table

if TYPE_CHECKING:
    from probe.monitor.frameworks.pytorch.tripwire import Tripwire

_MAX_LOGGED_STEPS = 20


class Alerts:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._rules = [make_rule(entry, settings.origin) for entry in settings.rules]
        self._file: AnomalyFile | None = None
        self._detector: Detector | None = None
        self._logged_steps = 0
        self.tripwire = None if settings.debugger is None else _tripwire(settings)

    def open(self, recording: Recording, pp_stage: int | None) -> None:
        stage, mates = recording.adapter.pipeline()
        if not self._rules:
            return
        self._detector = Detector(self._rules, recording.note_error, stage if pp_stage is None else pp_stage, mates)
        if self._settings.dump:
            self._file = AnomalyFile(self._settings.output_dir, recording.rank)

    def close(self) -> None:
        self._detector = None  # which would keep the model alive
        if self.tripwire is not None:
            self.tripwire.close()

    def review(self, table: Table) -> None:
        if self._detector is None or not (anomalies := self._detector.detect(table)):
            return
        self._logged_steps += 1
        if self._logged_steps <= _MAX_LOGGED_STEPS or self._file is None:
            more = f" (and {len(anomalies) - 1:,} more)" if len(anomalies) > 1 else ""
            last = " Later ones go to the file only." * (self._logged_steps == _MAX_LOGGED_STEPS and bool(self._file))
            first = printable(f"{anomalies[0].tag_name}: {anomalies[0].message}")
            warn(f"anomaly at step {table.step} in {first}{more}.{last}")
        if self.tripwire is not None:
            self.tripwire.trip()
        if self._file is not None:
            self._file.append(anomalies)


def _tripwire(settings: Settings) -> "Tripwire":
    if settings.framework != "pytorch":
        raise ProbeError(f"In {settings.origin}, 'debugger' needs PyTorch, since only its ops are dumped. Remove it.")
    from probe.monitor.frameworks.pytorch.tripwire import Tripwire

    return Tripwire(settings)
