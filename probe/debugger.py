"""`PrecisionDebugger` and `module_dump`: when recording starts and stops, and where one step ends."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from probe import shutdown
from probe.capture import slicing, tensor_gradients
from probe.capture.selection import Selection
from probe.capture.step import StepCapture
from probe.config.recording import Reloader, load_config
from probe.errors import ProbeError, warn
from probe.fallbacks import switch as fallbacks
from probe.hooks import functions, ops
from probe.hooks.collectives import ranks
from probe.hooks.patches import Patches
from probe.run import Destination, Run
from probe.store.schema import Status

_P = ParamSpec("_P")
_R = TypeVar("_R")
Model = nn.Module | Sequence[nn.Module] | None

_current: "PrecisionDebugger | None" = None
_unfinished: list["PrecisionDebugger"] = []  # so that a debugger lives on without a reference to it
_custom_apis: dict[tuple[int, str], Patches] = {}
_dumped_modules: list[nn.Module] = []  # given to `module_dump`, the latest last
_dump_names: dict[int, str] = {}  # their names, by id


class _AlsoOnClass(Generic[_P, _R]):
    """A method that, called on the class, means the current debugger."""

    def __init__(self, method: Callable[Concatenate["PrecisionDebugger", _P], _R]) -> None:
        self._method = method

    def __get__(self, debugger: "PrecisionDebugger | None", owner: type) -> Callable[_P, _R]:
        @functools.wraps(self._method)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            chosen = debugger or _current
            if chosen is None:
                raise ProbeError(
                    f"There is no debugger yet. Make a PrecisionDebugger before {self._method.__name__}()."
                )
            return self._method(chosen, *args, **kwargs)

        return call


class PrecisionDebugger:
    """Records the ops and modules that run between `start()` and `stop()`, one file for each `step()`.

    `config_path` is a JSON or YAML file, or a dict. Any key of the config may also be given as a keyword, and
    then beats the file.
    """

    _on_creation: Callable[["PrecisionDebugger"], None] | None = None  # lets `msprobe dump` step aside

    def __init__(
        self,
        config_path: "str | os.PathLike[str] | Mapping[str, Any] | None" = None,
        task: str | None = None,
        dump_path: "str | os.PathLike[str] | None" = None,
        level: str | None = None,
        step: Any = None,
        **settings: Any,
    ) -> None:
        global _current
        source = settings.pop("config", config_path)
        self._run = Run(load_config(source, task=task, dump_path=dump_path, level=level, step=step, **settings))
        followed = self._run.config.followed
        self._reloader = None if followed is None else Reloader(self._run.config, followed)
        self._step = 0
        self._rank: int | None = None
        self._started = self._optimizer_has_stepped = self._stop_ended_step = False
        self._was_disabled = False
        self._finishes_at_exit = True  # or else `msprobe dump` finishes it, which knows how its process ends
        self._guesses_steps = self._run.config.auto_step is None
        self._optimizer_hook = Patches()
        if PrecisionDebugger._on_creation is not None:
            PrecisionDebugger._on_creation(self)
        _current = self
        _finish_at_exit(self)

    @_AlsoOnClass
    def start(
        self,
        model: Model = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: Mapping[str, int] | None = None,
    ) -> "PrecisionDebugger":
        """Begin to record.

        `model` gives modules their names; a list is a pipeline's stages. `token_range=[a, b]` keeps the a-th to
        the b-th call of the model, from 0. `rank_id` overrides the rank. `scheduled_tokens` holds the number of
        tokens of each request in the batch, in their order there, for the key `request_id`.
        """
        global _current
        models = _named_models(model)
        _check_token_range(token_range)
        if rank_id is not None:
            self._rank = _whole_number(rank_id, "rank_id")
        for other in [debugger for debugger in _unfinished if debugger is not self and debugger._is_in_step]:
            other._end_step()
        _current = self
        if self._optimizer_has_stepped and self._guesses_steps:
            self._end_step()
        self._detach()
        capture = self._open_step()
        if self._guesses_steps and not self._started:
            self._optimizer_hook.add(lambda: register_optimizer_step_post_hook(self._note_optimizer_step).remove)
        self._started, self._stop_ended_step = True, False
        if capture is not None and self._choose_request(capture, scheduled_tokens):
            capture.renamed = _dump_names
            capture.recorder.writer.mark_stopped(False)
            if self._run.config.level != "debug":
                capture.start(models, token_range)
        return self

    @_AlsoOnClass
    def stop(self) -> None:
        """Intercept no more calls. A backward pass before `step()` is still recorded, for the calls that were."""
        self._detach()
        if self._run.config.auto_step and self._is_in_step:
            self._end_step()
            self._stop_ended_step = True
        else:
            self._run.pause()

    @_AlsoOnClass
    def step(self) -> None:
        """Finish this step's file, and go on to the next step."""
        self._guesses_steps = False
        if not self._stop_ended_step:
            self._end_step()
        self._stop_ended_step = False

    @contextlib.contextmanager
    def record(
        self,
        model: Model = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: Mapping[str, int] | None = None,
    ) -> Iterator["PrecisionDebugger"]:
        """`start()`, `stop()` and `step()` around a block."""
        self._guesses_steps = False
        self.start(model, token_range, rank_id, scheduled_tokens)
        try:
            yield self
        except BaseException:
            self._end_step(Status.INTERRUPTED)
            raise
        self._end_step()

    @_AlsoOnClass
    def save(self, variable: Any, name: str, save_backward: bool = True) -> None:
        """Record a tensor, a plain value or a container of them, and the gradients that later reach it."""
        if not isinstance(name, str) or not name:
            raise ProbeError(f"save() takes the variable first and then its name as text, not {type(name).__name__}.")
        if (capture := self._open_step()) is not None:
            tensor_gradients.save(capture.recorder, variable, name, save_backward)

    @_AlsoOnClass
    def set_init_step(self, step: int) -> None:
        """Number the current step, as a resumed run needs to."""
        if _whole_number(step, "The step") != self._step and self._run.capture is not None:
            raise ProbeError(
                f"Step {self._step} is being recorded. Call set_init_step() before start(), or after step()."
            )
        self._step = step

    @staticmethod
    def register_custom_api(module: Any, api: str, api_prefix: str | None = None) -> None:
        """Record calls of `module.<api>` as the op `<api_prefix>.<api>`. The prefix defaults to the module's name."""
        if not isinstance(api, str) or not callable(getattr(module, api, None)):
            raise ProbeError(
                f"{getattr(module, '__name__', 'The object')} has no function {api!r}. Give its name as text."
            )
        patches = _custom_apis.setdefault((id(module), api), Patches())
        patches.clear()
        functions.watch_function(patches, module, api, f"{api_prefix or getattr(module, '__name__', 'Custom')}.{api}")

    @staticmethod
    def restore_custom_api(module: Any, api: str) -> None:
        """Undo `register_custom_api`."""
        if (id(module), api) not in _custom_apis:
            raise ProbeError(f"{api!r} is not registered. Give the same module and name as to register_custom_api().")
        _custom_apis.pop((id(module), api)).clear()

    @property
    def _is_in_step(self) -> bool:
        """`save()` begins one too."""
        return self._started or self._run.capture is not None

    def _open_step(self) -> StepCapture | None:
        run = self._run
        if self._reloader is not None:
            run.config = self._reloader.current(run.config, between_steps=run.capture is None, check=Selection)
        if run.config.dump_enable is False:
            fallbacks.apply(run.config)  # the program must compute the same, recorded or not
            if run.capture is not None:
                run.capture.recorder.note("dump_enable", "dump_enable switched recording off before the step's end")
            self._was_disabled = True
            return None
        _finish_at_exit(self)
        try:
            return run.open_step(self._step, ranks.current_rank() if self._rank is None else self._rank)
        except ProbeError as error:
            if not self._was_disabled:
                raise
            run._halt(str(error).rstrip("."))  # it is too late to refuse: the job is under way
            return None

    def _choose_request(self, capture: StepCapture, scheduled_tokens: Mapping[str, int] | None) -> bool:
        """Returns False if the batch holds nothing of the request that is to be recorded."""
        slicer, request_id = capture.recorder.slicer, capture.config.request_id
        if slicer is None or request_id is None:
            return True
        if scheduled_tokens is None:
            slicer.request = None
            capture.recorder.note("request", "start() was given no scheduled_tokens, so request_id chose nothing")
            return True
        slicer.request = slicing.rows_of_request(request_id, scheduled_tokens)
        return slicer.request is not None

    def _detach(self) -> None:
        if self._run.capture is not None:
            self._run.capture.stop()

    def _end_step(self, status: Status = Status.COMPLETE) -> None:
        self._detach()
        self._optimizer_hook.clear()
        self._step += 1
        self._started = self._optimizer_has_stepped = False
        self._run.end_step(status)
        if self._run.files:
            self._skip_at_exit()

    def _restart(self, destination: Destination, rank: int) -> None:
        """Count from step 0 again, and write elsewhere."""
        self._end_step()
        self._step, self._rank = 0, rank
        self._run.begin(destination)

    def _skip_at_exit(self) -> None:
        if self in _unfinished:
            _unfinished.remove(self)

    def _note_optimizer_step(self, *_: Any) -> None:
        self._optimizer_has_stepped = True

    def _finish(self, status: Status) -> None:
        last_step = self._step if self._is_in_step else max(self._step - 1, 0)
        step, file_count = self._step, len(self._run.files)
        self._end_step(status)
        if status is Status.INTERRUPTED and len(self._run.files) == file_count:
            self._run.note_death(step)
        self._skip_at_exit()
        is_off = self._run.config.dump_enable is False and not self._run.files
        if reason := "dump_enable is false" if is_off else self._run.why_empty(last_step):
            warn(f"nothing was recorded in {self._run.config.dump_path}: {reason}.")

    def __repr__(self) -> str:
        config = self._run.config
        return f"<PrecisionDebugger {config.task} at level {config.level}, step {self._step}, in {config.dump_path}>"


def module_dump(module: nn.Module, name: str | None = None, *, dump_name: str | None = None) -> None:
    """Until `module_dump_end()`, record this module under `name` at any level, and nothing inside it.

    `dump_name` is mindstudio-probe's word for `name`.
    """
    name = dump_name if name is None else name
    if not isinstance(module, nn.Module) or not isinstance(name, str) or not name:
        raise ProbeError("module_dump() takes a torch.nn.Module and then a name as text.")
    _dumped_modules.append(module)
    _dump_names[id(module)] = name


def module_dump_end() -> None:
    """End the latest `module_dump()`."""
    if _dumped_modules:
        _dump_names.pop(id(_dumped_modules.pop()), None)


def any_is_in_step() -> bool:
    return any(debugger._is_in_step for debugger in _unfinished)


@contextlib.contextmanager
def keeping_current() -> Iterator[None]:
    """For a debugger of the probe's own: calls on the class must go on meaning the program's."""
    global _current
    programs_own = _current
    try:
        yield
    finally:
        _current = programs_own


def _named_models(model: Model) -> list[tuple[str, nn.Module]]:
    if model is None or isinstance(model, nn.Module):
        return [] if model is None else [("", model)]
    if not isinstance(model, list | tuple) or not all(isinstance(stage, nn.Module) for stage in model):
        raise ProbeError(f"model must be a torch.nn.Module, a list of them, or None, not this {type(model).__name__}.")
    return [(str(index), stage) for index, stage in enumerate(model)]


def _check_token_range(token_range: Sequence[int] | None) -> None:
    match token_range:
        case None:
            pass
        case [int(first), int(last)] if 0 <= first <= last:
            pass
        case _:
            raise ProbeError(f"token_range must be [first, last] with 0 <= first <= last, not {token_range!r:.60}.")


def _whole_number(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise ProbeError(f"{what} must be a whole number from 0, not {value!r:.60}.")
    return value


def _finish_at_exit(debugger: PrecisionDebugger) -> None:
    if debugger not in _unfinished:
        _unfinished.append(debugger)
    shutdown.at_exit(_finish_all)


def status_at_exit() -> Status:
    crashed = getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1")
    return Status.INTERRUPTED if crashed else Status.COMPLETE


def _finish_all() -> None:
    between_steps = [_current] if _current is not None and _current._run.files and _current not in _unfinished else []
    for debugger in [*_unfinished, *between_steps]:
        if debugger._finishes_at_exit:
            debugger._finish(status_at_exit())


def _disown_after_fork() -> None:
    """A DataLoader worker, say, inherits the patches and the open file, but is not the run."""
    ops.forget_other_threads()
    for debugger in _unfinished:
        debugger._detach()
        debugger._run.disown()
    _unfinished.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
