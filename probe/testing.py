"""Guards a port in CI: records two callables, and fails the test with the verdict if they part."""

import contextlib
import dataclasses
import os
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from probe import debugger
from probe.analysis.compare import compare_dumps
from probe.analysis.result import Result
from probe.devices import ACCELERATORS
from probe.errors import ProbeError

__all__ = ["assert_runs_match"]


def assert_runs_match(
    target_fn: Callable[[], object],
    golden_fn: Callable[[], object],
    *,
    seed: int = 1234,
    dump_path: "str | os.PathLike[str] | None" = None,
    config: Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """Raise AssertionError unless the two are identical or agree within rounding. Inconclusive does not pass.

    Each is called once, without arguments, from the same `seed`; the random state is then put back. With `dump_path`,
    both dumps are kept there, and a failure writes a report beside them. `config` holds keys of a config, such as
    `task`, and `options` are those of `compare_dumps`.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    runs = {"golden": golden_fn, "target": target_fn}
    _check_arguments(runs, seed)
    with contextlib.ExitStack() as cleanup:
        folder = Path(
            cleanup.enter_context(tempfile.TemporaryDirectory()) if dump_path is None else dump_path
        ).expanduser()
        for role, function in runs.items():
            if not _record(function, folder / role, seed, config or {}):
                raise AssertionError(f"Inconclusive. Nothing was recorded while {role}_fn ran: it must call torch.")
        result = compare_dumps(folder / "target", folder / "golden", **options)
    if result.verdict in ("identical", "agrees"):
        return result
    # A command that records a script again is of no use for a callable, nor one that reads a deleted dump.
    suspects = [
        dataclasses.replace(s, command="") if dump_path is None or s.command.startswith("msprobe dump") else s
        for s in result.suspects
    ]
    result = dataclasses.replace(result, suspects=suspects)
    if dump_path is None:
        raise AssertionError(f"{result}\nPass dump_path= to keep both dumps and get a report.")
    from probe.report.files import write_report

    raise AssertionError(f"{result}\nReport: {write_report(result, folder)}")


def _check_arguments(runs: Mapping[str, object], seed: int) -> None:
    for role, function in runs.items():
        if not callable(function):
            raise ProbeError(
                f"{role}_fn must be callable, such as `lambda: model(x)`, not a {type(function).__name__}."
            )
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ProbeError(f"The seed must be a whole number from 0 to {2**32 - 1}, not {seed!r:.60}.")
    if debugger.any_is_in_step():
        raise ProbeError("A PrecisionDebugger is in the middle of a step. Call its step() before assert_runs_match().")


def _record(function: Callable[[], object], folder: Path, seed: int, config: Mapping[str, Any]) -> bool:
    """Returns whether anything was recorded."""
    with debugger.keeping_current():
        recording = debugger.PrecisionDebugger({"overwrite": True, **config}, dump_path=folder)
        try:
            with _seeded(seed), recording.record():
                # So that a last op that only one of them has cannot change the result unseen.
                if _holds_a_tensor(returned := function()):
                    recording.save(returned, "returned", save_backward=False)
        finally:
            recording._skip_at_exit()
    return bool(recording._run.files)


def _holds_a_tensor(value: object) -> bool:
    items = list(value.values()) if isinstance(value, Mapping) else value
    return any(map(_holds_a_tensor, items)) if isinstance(items, list | tuple) else isinstance(value, torch.Tensor)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    backends = [device.backend for device in ACCELERATORS if device.is_available()]
    devices = [(backend, backend.get_rng_state_all()) for backend in backends]
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        for backend, states in devices:
            backend.set_rng_state_all(states)
