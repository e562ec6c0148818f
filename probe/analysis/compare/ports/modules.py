"""Which module of the golden goes with which of the target, going by their weights and by what they compute."""

import collections
from collections.abc import Iterator

import numpy as np

from probe.analysis.compare.ports.matches import Matches
from probe.analysis.compare.ports.values import Values
from probe.analysis.dataflow import MODULE
from probe.store.schema import NONE


class _Calls:
    """The first call of each module of one run, with the values that it reads and gives."""

    def __init__(self, values: Values) -> None:
        flow = values.flow
        self.weights: dict[str, set[int]] = {}
        self.inputs: dict[str, set[int]] = {}
        self.output: dict[str, int] = {}
        for record in np.flatnonzero(flow.of_kind(MODULE) & ~flow.in_backward).tolist():
            if (path := flow.module(record)) in self.output:
                continue
            given = {value for slot in flow.inputs(record) if values.is_telling[value := int(values.of_row[slot.row])]}
            made = [value for slot in flow.outputs(record) if values.is_telling[value := int(values.of_row[slot.row])]]
            self.weights[path] = {value for value in given if values.is_weight[value]}
            self.inputs[path] = {value for value in given if values.is_activation[value]}
            self.output[path] = next((value for value in made if value not in given), NONE)


def pair_modules(matches: Matches) -> dict[str, str]:
    """From the target's paths to the golden's, one to one. A fused module has no partner."""
    ours, theirs = _Calls(matches.values), _Calls(matches.other)
    pairs: dict[str, str] = {}
    taken: set[str] = set()
    for find in (_by_weights, _by_activations, lambda *_: _by_children(ours, theirs, dict(pairs))):
        for path, partner in find(ours, theirs, matches):
            if path not in pairs and partner not in taken:
                pairs[path] = partner
                taken.add(partner)
    return {path: pairs[path] for path in ours.output if path in pairs}


def _by_weights(ours: _Calls, theirs: _Calls, matches: Matches) -> Iterator[tuple[str, str]]:
    """Of modules that share a weight, the first goes with the first."""
    owners = collections.defaultdict(list)
    for path, weights in theirs.weights.items():
        for weight in weights:
            owners[weight].append(path)
    for path, weights in ours.weights.items():
        for weight in sorted(weights, key=lambda value: -matches.values.size[value]):
            if matches.is_match[weight]:
                yield from ((path, partner) for partner in owners[int(matches.partner[weight])])


def _by_activations(ours: _Calls, theirs: _Calls, matches: Matches) -> Iterator[tuple[str, str]]:
    """Of modules around each other with the same input and output, the innermost goes with the innermost."""
    makers = collections.defaultdict(list)
    for path, output in theirs.output.items():
        makers[output].append(path)
    for path, output in ours.output.items():
        if output == NONE or matches.partner[output] == NONE:
            continue
        inputs = {int(matches.partner[value]) for value in ours.inputs[path]}
        for partner in makers[int(matches.partner[output])]:
            has_same_input = inputs & theirs.inputs[partner] or not (inputs or theirs.inputs[partner])
            if has_same_input and bool(path) == bool(partner):
                yield path, partner


def _by_children(ours: _Calls, theirs: _Calls, pairs: dict[str, str]) -> Iterator[tuple[str, str]]:
    """A module goes with the nearest one around the partners of those inside it. That holds after a fault too."""
    inside = collections.defaultdict(list)
    for path, partner in pairs.items():
        parts = path.split(".")
        for depth in range(len(parts)):
            inside[".".join(parts[:depth])].append(partner.split(".")[:-1])
    for path in ours.output:
        if len(partners := inside.get(path, [])) > 1:
            common = min(partners)
            while common and (max(partners)[: len(common)] != common or ".".join(common) not in theirs.output):
                common = common[:-1]
            if ".".join(common) in theirs.output and bool(path) == bool(common):
                yield path, ".".join(common)
