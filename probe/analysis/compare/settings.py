"""What else differs between two runs: their settings, their programs' arguments, and the releases of their packages."""

import collections
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probe.analysis import wording
from probe.analysis.compare.loss_scale import Scaling
from probe.analysis.dataflow import OP, Dataflow
from probe.analysis.result import Cause, Suspect
from probe.dtypes import roundoff
from probe.store.reader import StepReader

_RUNS = ("target", "golden")
_OF_THE_PROGRAM = ("arguments", "packages", "seed_used")
_OPTION = re.compile(r"--?[A-Za-z]")
_ASSIGNMENT = re.compile(r"[+~]*[A-Za-z][\w.]*=")  # as in Hydra's `optim.lr=0.1`
_DRAWN_EARLIER = (Cause.WEIGHTS, Cause.INPUT_DATA)  # what a draw before the recording can come to light as

Pair = dict[str, Any]  # the target's value and the golden's, under those names
_Option = tuple[int, tuple[str, ...]]  # its place, or -1 if that means nothing, and its words


@dataclass(frozen=True)
class Differences:
    """Of one pair of files, or of all so far."""

    settings: dict[str, Pair] = field(default_factory=dict)
    arguments: Pair = field(default_factory=dict)  # the words that only one run has; empty if there are none
    packages: dict[str, Pair] = field(default_factory=dict)  # a release is None where the package was not loaded
    draws: bool = False  # a recorded step may have drawn from the seed
    drew_earlier: bool = False

    def then(self, later: "Differences") -> "Differences":
        """The first value of a setting counts. A package may be loaded late, so the last list of them does."""
        draws, drew_earlier = self.draws or later.draws, self.drew_earlier or later.drew_earlier
        settings, arguments = later.settings | self.settings, self.arguments or later.arguments
        return Differences(settings, arguments, later.packages, draws, drew_earlier)

    def details(self, suspects: Sequence[Suspect]) -> dict[str, Any]:
        """For the JSON."""
        return {"settings": self._settings_that_count(suspects), "arguments": self.arguments, "packages": self.packages}

    def notes(self, suspects: Sequence[Suspect]) -> Iterator[str]:
        if settings := self._settings_that_count(suspects):
            yield f"settings differ: {_described(settings)}"
        if self.arguments:
            ours, theirs = (shlex.join(self.arguments[run]) or "none" for run in _RUNS)
            yield f"arguments differ: {ours} against {theirs}"
        if releases := {name: pair for name, pair in self.packages.items() if all(pair.values())}:
            yield f"packages differ: {_described(releases)}"

    def notes_on_lone_packages(self, suspects: Sequence[Suspect]) -> Iterator[str]:
        """Most have no bearing on the numbers, so they are worth a line only if there is something to explain."""
        for run, other in (_RUNS, _RUNS[::-1]):
            lone = [f"{name} {pair[run]}" for name, pair in self.packages.items() if pair[other] is None]
            if lone and suspects:
                yield f"only the {run} has loaded {wording.listed(lone, most=4)}"

    def _settings_that_count(self, suspects: Sequence[Suspect]) -> dict[str, Pair]:
        """A program that is not seeded has another seed each time, which matters only if something came of it."""
        has_effect = self.draws or (self.drew_earlier and any(s.cause in _DRAWN_EARLIER for s in suspects))
        return {name: pair for name, pair in self.settings.items() if name != "seed" or has_effect}


def differences(target: Dataflow, golden: Dataflow) -> Differences:
    flows, files = (target, golden), (target.trace.reader, golden.trace.reader)
    ours, theirs = _settings(target), _settings(golden)
    if target.trace.header.tool.records_settings != golden.trace.header.tool.records_settings:
        ours, theirs = ({"dtypes": settings["dtypes"]} for settings in (ours, theirs))
    settings = _differing(ours, theirs)
    used = [flow for flow in flows if "seed" in settings and flow.trace.reader.settings[-1].get("seed_used", True)]
    return Differences(settings, _arguments(*files), _packages(*files), any(map(_may_draw, used)), bool(used))


def _differing(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Pair]:
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    return {name: {"target": ours.get(name), "golden": theirs.get(name)} for name in names}


def _described(pairs: Mapping[str, Pair]) -> str:
    def shown(value: Any) -> str:
        return "unset" if value is None else str(value)

    return "; ".join(f"{name} {shown(pair['target'])} against {shown(pair['golden'])}" for name, pair in pairs.items())


def _settings(flow: Dataflow) -> dict[str, Any]:
    """Those with which the step ended, with the devices, dtypes and autocast that the records show."""
    trace, scaler = flow.trace, Scaling(flow)
    records = flow.records[~scaler.own_records[:-1]] if scaler.marks else flow.records
    layouts = [layout for form in np.unique(records["outputs"]).tolist() for _, layout in flow.layouts(form)]
    autocast = {trace.detail(index).get("autocast") for index in np.unique(records["detail"]).tolist()}
    observed: dict[str, set[Any]] = {
        "device": {layout.device.partition(":")[0] for layout in layouts},
        "dtypes": {layout.dtype for layout in layouts if roundoff(layout.dtype)},
        "autocast": autocast - {None},
        "loss_scale": {f"{scale:.9g}" for scale in scaler.scales},
    }
    recorded = {name: value for name, value in trace.reader.settings[-1].items() if name not in _OF_THE_PROGRAM}
    return {name: "+".join(sorted(values)) or None for name, values in observed.items()} | recorded


def _may_draw(flow: Dataflow) -> bool:
    """Whether an op of the step draws random numbers, or one without a record may have."""
    is_op = flow.records["kind"] == OP
    if flow.trace.header.is_partial or not is_op.any() or any(note["kind"] == "opaque" for note in flow.trace.notes):
        return True
    ops = np.flatnonzero(is_op & (flow.records["phase"] == 0))
    calls = flow.records["op"][ops].astype(np.int64) << 32 | flow.records["inputs"][ops]
    return any(map(flow.is_random, ops[np.unique(calls, return_index=True)[1]].tolist()))


def _packages(target: StepReader, golden: StepReader) -> dict[str, Pair]:
    lists = [file.settings[-1].get("packages") for file in (target, golden)]
    if None in lists:
        return {}
    ours, theirs = (dict(entry.partition(" ")[::2] for entry in entries or ()) for entries in lists)
    return dict(sorted(_differing(ours, theirs).items()))


def _arguments(target: StepReader, golden: StepReader) -> Pair:
    """A file of format 1 has them only if `msprobe dump` recorded it. Reading a header redacts its secrets."""
    ours, theirs = _command_line(target), _command_line(golden)
    if ours is None or theirs is None:
        return {}
    words = [[word for _, option in lone.elements() for word in option] for lone in (ours - theirs, theirs - ours)]
    return dict(zip(_RUNS, words, strict=True)) if any(words) else {}


def _command_line(file: StepReader) -> collections.Counter[_Option] | None:
    script, command = (file.header.script or "").split(" ", 1), file.header.command
    arguments = file.settings[0].get("arguments", None if command is None else command[len(script) :])
    return None if arguments is None else collections.Counter([(-1, (*filter(None, script),)), *_as_options(arguments)])


def _as_options(words: Sequence[str]) -> list[_Option]:
    """Each option with its values, in any order. A word before the first option counts only in its place."""
    options: list[_Option] = []
    takes_values = False
    for position, word in enumerate(words):
        if _OPTION.match(word):
            options.append((-1, tuple(word.split("=", 1))))
            takes_values = "=" not in word
        elif takes_values and not (_ASSIGNMENT.match(word) and len(options[-1][1]) > 1):
            options[-1] = (-1, (*options[-1][1], word))
        else:
            options.append((-1 if _ASSIGNMENT.match(word) else position, (word,)))
    return options
