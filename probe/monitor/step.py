"""The step in flight, which all monitors write to."""

import itertools
import operator

import numpy as np

from probe.errors import describe_failure, warn
from probe.monitor import table
from probe.monitor.frameworks import Adapter
from probe.monitor.table import NANS, SKIPPED, Figures, Metric, Table

WHOLE_STEP = -1
_MAX_ROWS = 1_000_000

Row = tuple[Metric, int, Figures, float]  # with the micro-batch, and the loss scale that the figures carry


class StepState:
    """The rows of the current step so far, its loss scale, and the warnings that were given already."""

    adapter: Adapter
    rank: int

    def __init__(self) -> None:
        self.step = 0
        self.is_open = False  # whether readings are wanted now
        self.rows: list[Row] = []
        self.micro_batches = 1  # as declared
        self.scale = 1.0
        self.unscaled: set[int] = set()  # the optimizers whose gradients no longer carry the scale
        self.skipped = False
        self._said: set[str] = set()

    def has_room(self) -> bool:
        """Whether another reading is wanted. Asked for those whose number has no natural bound."""
        if self.is_open and len(self.rows) >= _MAX_ROWS:
            self.is_open = False
            self.say(f"a step has over {_MAX_ROWS:,} readings, and the rest are left out. Is step() ever called?")
        return self.is_open

    def withdraw(self, row: int) -> None:
        self.rows[row] = (self.rows[row][0], WHOLE_STEP, table.UNREAD, 1.0)

    def scale_of_gradients(self, optimizer: int | None) -> float:
        """With no optimizer to watch, gradients are read after its update, and so are unscaled."""
        return 1.0 if optimizer is None or optimizer in self.unscaled else self.scale

    def take_table(self) -> Table | None:
        rows, self.rows = self.rows, []
        values = table.stacked(map(operator.itemgetter(2), rows))
        if not (was_read := values[:, -1] > 0).all():
            rows, values = list(itertools.compress(rows, was_read)), values[was_read]
        if self.skipped:  # last, where readers look for it, and in each monitor's file
            scale = table.pack(*[self.scale] * 4, 0, 0, 1)
            monitors = dict.fromkeys(row[0].monitor for row in rows)
            rows += [(Metric(monitor, "loss_scale", SKIPPED), WHOLE_STEP, scale, 1.0) for monitor in monitors]
            values = np.concatenate([values, table.stacked([scale] * len(monitors))])
        if not rows:
            return None
        metrics, micro_steps, scales = (list(map(operator.itemgetter(column), rows)) for column in (0, 1, 3))
        if scales.count(1.0) < len(scales):
            with np.errstate(all="ignore"):
                values[:, :NANS] /= np.array(scales)[:, None]
        last = max(self.micro_batches - 1, *micro_steps)
        micro_steps = [last if n < 0 else n for n in micro_steps]
        return Table(self.rank, self.step, metrics, micro_steps, values[:, :-1])

    def say(self, message: str, key: str | None = None) -> None:
        """Warn once for each key, which is the message itself by default."""
        if (key or message) not in self._said:
            self._said.add(key or message)
            warn(message)

    def note_error(self, error: Exception) -> None:
        place, text = describe_failure(error)
        message = f"the monitor failed at {place} in step {self.step}, so readings may be missing: {text}"
        self.say(f"{message}. Your program is not affected.", key=place)
