"""The format `tensorboard`, written without TensorBoard's background thread so that a kill loses no finished step."""

import itertools
import os
import time
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from probe.monitor.outputs import Writer
from probe.monitor.table import STATISTICS, Table, occurrences

_PREFIX = "events.out.tfevents."


class EventWriter(Writer):
    """Writes an event for each step. Each run adds a file, and TensorBoard joins them in the order of their names."""

    _records: RecordWriter | None = None  # opened for the first step

    def write(self, table: Table) -> None:
        if self._records is None:
            names = (f"{_PREFIX}{int(time.time())}.probe.{os.getpid()}.{number}" for number in itertools.count())
            path = next(path for name in names if not (path := self.folder / name).exists())
            self._records = RecordWriter(path.open("xb", buffering=0))
            self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        event = Event(wall_time=time.time(), step=table.step)
        for (metric, repeat), values in zip(occurrences(table.metrics), table.values.tolist(), strict=True):
            tag = f"{metric.monitor}/{metric.name}/{metric.scope}{f'.{repeat}' if repeat else ''}"
            for op in self.ops[metric.monitor]:
                event.summary.value.add(tag=f"{tag}/{op}", simple_value=values[STATISTICS.index(op)])
        self._records.write(event.SerializeToString())

    def close(self) -> None:
        if self._records is not None:
            self._records.close()

    @staticmethod
    def last_step(folder: Path) -> int | None:
        for path in sorted(folder.glob(f"{_PREFIX}*.probe.*"), key=os.path.getmtime, reverse=True):
            steps = (event.step for event in LegacyEventFileLoader(str(path)).Load() if event.HasField("summary"))
            if (last := max(steps, default=None)) is not None:
                return int(last)
        return None
