"""`TrainerMonitorV2`: which steps are recorded, and where one ends."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from probe.errors import ProbeError, warn
from probe.monitor import outputs
from probe.monitor.alerts import Alerts
from probe.monitor.config import Settings, load_settings, not_negative, whole
from probe.monitor.factory import MonitorFactory
from probe.monitor.frameworks import adapter_class
from probe.monitor.session import Session
from probe.monitor.step import Recording


class TrainerMonitorV2:
    """Takes statistics of a whole training run, between `start()` and `stop()`.

    `config_path` is a JSON or YAML file, or a dict. `fr` is the framework. Any top-level key of the config may also
    be given as a keyword, and then beats the file.
    """

    def __init__(
        self, config_path: "str | os.PathLike[str] | Mapping[str, Any]", fr: str | None = None, **settings: Any
    ) -> None:
        self._settings = load_settings(config_path, **{"framework": fr} | settings)
        self._options = _enabled_monitors(self._settings)
        self._adapter_class = adapter_class(self._settings.framework)
        self._output_class = outputs.writer_class(self._settings.format)
        self._alerts = Alerts(self._settings)
        self._session: Session | None = None
        self._step: int | None = None  # None: 0, unless the folder holds an earlier run
        self._has_stopped = False

    def start(
        self,
        model: Any = None,
        optimizer: Any = None,
        grad_acc_steps: int | None = None,
        *,
        micro_batch_number: int | None = None,
        pp_stage: int | None = None,
    ) -> "TrainerMonitorV2":
        """Begin to watch. A list of models is a rank's virtual pipeline stages; `optimizer` may be a list too."""
        if self._session is not None:
            if self._session.watches(model, optimizer):  # as from inside the loop
                return self
            raise ProbeError("The monitor is running already, on another model or optimizer. Call stop() first.")
        recording = Recording()
        for name, count in {"grad_acc_steps": grad_acc_steps, "micro_batch_number": micro_batch_number}.items():
            if count is not None:
                recording.micro_batches = _checked(name, whole(1), count)
        pp_stage = None if pp_stage is None else _checked("pp_stage", whole(0), pp_stage)
        recording.adapter = self._adapter_class(model, optimizer, recording.note_error)
        recording.rank = recording.adapter.rank()
        framework = self._settings.framework
        monitors = [MonitorFactory.get(framework, name)(name, own, recording) for name, own in self._options.items()]
        output = None
        if recording.rank in self._settings.rank:
            ops = {name: own["ops"] for name, own in self._options.items()}
            try:
                output = self._output_class(self._settings, recording.rank, ops)
                self._alerts.open(recording, pp_stage)
            except OSError as error:
                if output is not None:
                    output.close()
                raise ProbeError(
                    f"Cannot write to {self._settings.output_dir}: {error.strerror or error}. Change output_dir."
                ) from None
        self._session = Session(self._settings, recording, monitors, output, self._alerts, self._step)
        return self

    def step(self, *, skipped: bool = False) -> None:
        """End a step, unless the optimizer does. `skipped` marks an update that a loss scaler of your own left out."""
        if self._session is not None:
            self._session.step(skipped)
        elif not self._has_stopped:  # a loop may well outlast its monitor
            raise ProbeError("The monitor is not running. Call start() before step().")

    def stop(self) -> None:
        """Write the step in flight, close the files, and remove every hook. Safe to repeat."""
        session, self._session = self._session, None
        if session is not None:
            self._step, self._has_stopped = session.close(), True

    def set_init_step(self, step: int) -> None:
        """Number the current step, as a resumed run needs to. It also ends a `pause()`."""
        self._step = _checked("The step", whole(0), step)
        if self._session is not None:
            self._session.renumber(self._step)

    def pause(self) -> None:
        """Take no readings until `set_init_step()` or the end of this step."""
        if self._session is not None:
            self._session.pause()

    def before_clipping(self, optimizer: Any = None) -> None:
        """Call it just before clipping, to record the gradients of one optimizer, or of all, as `unclipped`."""
        if self._session is not None:
            self._session.before_clipping(optimizer)

    def set_loss_scale(self, scale: float) -> None:
        """Declare a scale that no `GradScaler` applies, and that is divided out again before the optimizer steps."""
        if self._session is None and not self._has_stopped:
            raise ProbeError("The monitor is not running. Call start() before set_loss_scale().")
        if not 0 < (scale := _checked("The loss scale", not_negative, scale)) < math.inf:
            raise ProbeError("The loss scale must be greater than 0.")
        if self._session is not None:
            self._session.set_loss_scale(scale)

    def __enter__(self) -> "TrainerMonitorV2":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _enabled_monitors(settings: Settings) -> dict[str, dict[str, Any]]:
    enabled = {}
    for name, given in settings.monitors.items():
        monitor, where = MonitorFactory.get(settings.framework, name), f"the {name!r} monitor of {settings.origin}"
        if given is not None and not isinstance(given, Mapping):
            raise ProbeError(f'Write {where} as a block of keys and values, such as {{"enabled": true}}.')
        if (options := monitor._parse(given or {}, where))["enabled"]:
            enabled[name] = options
    if not enabled:
        example = '"monitors": {"weight_grad": {"enabled": true}}'
        warn(f"{settings.origin} enables no monitor, so nothing will be recorded. Add, for example, {example}.")
    return enabled


def _checked(what: str, parse: Callable[[Any], Any], value: Any) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise ProbeError(f"{what} {error}") from None
