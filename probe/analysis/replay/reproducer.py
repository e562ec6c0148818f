"""Writes one record as a script that needs only torch, with its tensors beside it.

Text from the dump reaches the script only through `repr`, or as a key into the shipped lists of ops.
"""

import json
import keyword
import math
import os
import shlex
import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from probe import devices, op_facts
from probe.analysis.replay import Replay, facts, forward_to_replay, isolated, replay
from probe.analysis.replay.call import Invocation, dtype_named, load, path_of
from probe.analysis.replay.outcome import NotReplayable
from probe.analysis.settings import States, coarsest_state
from probe.errors import ProbeError
from probe.records import Record, tensors_of
from probe.store.trace import Trace

_SCRIPT = string.Template('''\
"""Runs one op on recorded inputs and shows its error against float64.

Usage: python repro.py [DEVICE]
The exit status is 1 if this machine shows about as large an error as a run that failed the check, and 2 if it
cannot run the op.
"""

import sys
from pathlib import Path

import torch

RECORD = $record
FINDING = $finding
SETTINGS = $settings
RECORDED_DEVICE = $device
AUTOCAST = $autocast
FAILED_SLOT = $failed_slot


def set_precision():
    """The recorded run's switches for shorter formats, such as TF32, inside float32 ops."""
    $precision


def op(x, device):
    return $call


def laid_out(tensor, stride):
    """A copy with the recorded strides, as they decide which kernel runs."""
    if stride is None or 0 in stride:
        return tensor.clone()
    return torch.empty_strided(tensor.shape, stride, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def run(data, device):
    is_backward = data["gradients"] is not None
    leaves = {slot: tensor.to(device) for slot, tensor in data["inputs"].items()}
    if is_backward:
        for slot in data["float64"]:
            leaves[slot].requires_grad_()
    x = {slot: laid_out(tensor, data["strides"][slot]) for slot, tensor in leaves.items()}
    x.update({slot: x[other] for slot, other in data["aliases"].items()})
    if AUTOCAST is None:
        result = op(x, device)
    else:
        with torch.autocast(torch.device(device).type, AUTOCAST):
            result = op(x, device)

    def output(slot):
        if slot.startswith("mutated."):
            return x[slot.removeprefix("mutated.")]
        found = result
        if not torch.is_tensor(result):
            for index in slot.split("."):
                found = found[int(index)]
        return found

    if not is_backward:
        return {slot: output(slot) for slot in data["float64"]}
    slots = [slot for slot in data["gradients"] if output(slot).requires_grad]
    sources = [leaves[data["aliases"].get(slot, slot)] for slot in data["float64"]]
    gradients = [data["gradients"][slot].to(device) for slot in slots]
    found = torch.autograd.grad([output(slot) for slot in slots], sources, gradients, materialize_grads=True)
    return dict(zip(data["float64"], found))


def relative_error(found, exact):
    if found.shape != exact.shape:
        return float("inf")
    wide = torch.complex128 if exact.is_complex() else torch.float64
    found, exact = found.detach().cpu().to_dense().to(wide), exact.to(wide)
    counts = exact.abs() < 1e30  # not masks, nor what float64 cannot compute either
    error = (found - exact)[counts].norm().nan_to_num(float("inf"), float("inf"))
    return float(error / exact[counts].norm()) if error else 0.0


def usable(device):
    kind = device.partition(":")[0]
    if kind == "npu" and not hasattr(torch, "npu"):
        try:
            import torch_npu  # noqa: F401
        except ImportError:
            return False
    return hasattr(torch, kind) and getattr(torch, kind).is_available()


def main():
    device = sys.argv[1] if len(sys.argv) > 1 else RECORDED_DEVICE if usable(RECORDED_DEVICE) else "cpu"
    data = torch.load(Path(__file__).with_name("tensors.pt"), weights_only=True)
    print(f"{RECORD}, recorded on {RECORDED_DEVICE}: {FINDING}")
    print(f"recorded with {SETTINGS}")
    errors = {slot: relative_error(data["recorded"][slot], exact) for slot, exact in data["float64"].items()}
    for slot, error in errors.items():
        print(f"$label {slot}: relative error against float64 {error:.3e} in the recorded run")
    if RECORD.startswith("NPU.") and not device.startswith("npu"):
        device = "npu"  # a fused op runs nowhere else
    if not usable(device):
        print(f"This machine has no {device} device.", file=sys.stderr)
        return 2
    if device.partition(":")[0] == RECORDED_DEVICE.partition(":")[0]:
        set_precision()
    reproduced = False
    for slot, found in run(data, device).items():
        error = relative_error(found, data["float64"][slot])
        print(f"$label {slot}: relative error against float64 {error:.3e} here, on {device}")
        reproduced |= slot == FAILED_SLOT and error >= 0.8 * errors[slot]
    if FAILED_SLOT is not None:
        print("Reproduced." if reproduced else f"Not reproduced on {device} with torch {torch.__version__}.")
    return int(reproduced)


if __name__ == "__main__":
    sys.exit(main())
''')


class _Code(str):
    """Source text that this file made."""


def write_repro(matches: Iterable[tuple[Trace, int]], folder: Path, *, overwrite: bool = False) -> str:
    """Of several matching records it takes the first that fails, or else the first. Returns what to tell the user."""
    trace, row = _most_telling(matches)
    record, paths = trace.record(row), [folder / "repro.py", folder / "tensors.pt"]
    if not overwrite and (clash := next((path for path in paths if os.path.lexists(path)), None)):
        raise ProbeError(f"{clash} exists already. Give another folder, or add --overwrite.")
    try:
        script, data = _reproducer(record, trace.forward_record(row), trace.reader.settings)
    except NotReplayable as error:
        raise ProbeError(
            f"{record.name} cannot be reproduced: {error}. Name an op that `msprobe check` replays, "
            "in a dump recorded with `--task tensor` or `--task acc_check`."
        ) from None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            path.unlink(missing_ok=True)
        torch.save(data, paths[1])
        paths[0].write_text(script, encoding="utf-8")
    except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
        raise ProbeError(f"Cannot write to {folder} ({error}). Free space, or give another folder.") from error
    place = f"{record.name} (step {record.step}, rank {record.rank})"
    return f"Wrote {place} to {folder}. Run it: {shlex.join(['python', str(paths[0])])}"


def _most_telling(matches: Iterable[tuple[Trace, int]]) -> tuple[Trace, int]:
    best: dict[str, tuple[Trace, int]] = {}
    for trace, row in matches:
        status = replay(trace.record(row), trace.forward_record(row), settings=trace.reader.settings).status
        if status == "failed":
            return trace, row
        best.setdefault(status, (trace, row))
    return best.get("passed") or best["not_checked"]


def _reproducer(record: Record, forward: Record | None, settings: States) -> tuple[str, dict[str, Any]]:
    forward = forward_to_replay(record, forward)
    outcome = replay(record, forward, settings=settings)
    if outcome.status == "not_checked":
        raise NotReplayable(outcome.reason)
    call, data = isolated(lambda: _contents(record, forward, settings))
    autocast, device = forward._detail.get("autocast"), str(record.outputs[call.wanted[0]].device)
    constants = {
        "record": f"{record.name}, step {record.step}, rank {record.rank}",
        "finding": outcome.reason,
        "settings": json.dumps(settings[-1]),
        "device": device,
        "autocast": dtype_named(autocast) if autocast else None,
        "failed_slot": outcome.slot if outcome.status == "failed" else None,
    }
    label = "output" if record is forward else "gradient of input"
    code = {name: _literal(value) for name, value in constants.items()}
    precision = "\n    ".join(devices.named(device).precision_statements(coarsest_state(device, settings)))
    return _SCRIPT.substitute(code, call=_call_source(forward, call), label=label, precision=precision), data


def _contents(record: Record, forward: Record, settings: States) -> tuple[Invocation, dict[str, Any]]:
    """The float64 results are those of the interpretation that lies nearest to the recorded ones."""
    work = Replay(record, forward, settings=settings)
    if work.follows_mask:
        raise NotReplayable(facts.RANDOM)
    recorded = {slot: load(record.outputs[slot]) for slot in work.call.wanted}

    def distance(exact: dict[str, torch.Tensor]) -> float:
        alike = [slot for slot in exact if recorded[slot].shape == exact[slot].shape]
        pairs = [(recorded[slot].detach(), exact[slot].detach()) for slot in alike]
        return sum(float((found.to(torch.complex128) - value).abs().nan_to_num(0, 0).sum()) for found, value in pairs)

    candidates = ((work.exact(one)[0], one.call.aliases) for one in work.interpretations())
    exact, aliases = min(candidates, key=lambda candidate: distance(candidate[0]))
    return work.call, {
        "inputs": {slot: work.call.values[slot] for slot, _ in tensors_of(forward.inputs)},
        "strides": dict(work.call.strides),
        "aliases": dict(aliases),
        "gradients": work.call.gradients,
        "recorded": recorded,
        "float64": {slot: tensor.detach().clone() for slot, tensor in exact.items()},
    }


def _call_source(forward: Record, call: Invocation) -> str:
    path = path_of(forward.op)
    if "cast" in op_facts.traits(forward.op):
        call, path = call.as_cast_to(dtype_named(forward.outputs["0"].dtype)), "Tensor.to"
    args, kwargs = call.arrange(call.values | {slot: _Code(f"x[{slot!r}]") for slot in call.strides})
    parts = [_literal(value) for value in args]
    for name, value in kwargs.items():
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        parts.append(f"{name}={_literal(value)}" if is_plain else f"**{{{name!r}: {_literal(value)}}}")
    return f"torch.{path}({', '.join(parts)})"


def _literal(value: Any) -> str:
    match value:
        case _Code() | torch.dtype() | torch.layout() | torch.memory_format():
            return str(value)
        case torch.device():
            return "device"
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case complex():
            return f"complex({_literal(value.real)}, {_literal(value.imag)})"
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case tuple() if len(value) == 1:
            return f"({_literal(value[0])},)"
        case tuple():
            return f"({', '.join(map(_literal, value))})"
        case slice():
            return f"slice{_literal((value.start, value.stop, value.step))}"
        case _ if value is None or value is ... or type(value) in (bool, int, float, str):
            return repr(value)
        case _:
            raise NotReplayable("one of its arguments is an object that a dump cannot hold")
