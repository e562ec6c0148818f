"""How the records of one step are linked by their tensors, and by which of them an error reaches an outcome."""

import collections
from typing import Literal, NamedTuple

import numpy as np

from probe.analysis.dataflow import PARAMETER_GRAD, Dataflow
from probe.records import Array
from probe.store.schema import NONE

Goal = Literal["loss", "output", "gradients", "update"]


class Edges(NamedTuple):
    """Pairs of rows: each of `rows` holds what an op made as the one of `sources`, or a sum that has it as a term."""

    rows: Array
    sources: Array


class Path(NamedTuple):
    """Records, each of which reads what the one before it made."""

    goal: Goal  # what the last of them gives
    records: list[int]
    gradients: int  # how many records of parameters' gradients the error reaches, by any path


def loss_rows(flow: Dataflow) -> Array:
    """The scalars that a gradient came back through. The last of them is the step's loss."""
    has_backward = np.zeros(len(flow.forward), bool)
    has_backward[flow.forward[flow.is_backward]] = True
    has_backward[NONE] = False
    is_forward_output = flow.is_output & ~flow.in_backward[flow.owner]
    return np.asarray(is_forward_output & (flow.size == 1) & flow.requires_grad & has_backward[flow.owner])


def loss_record(flow: Dataflow) -> int:
    """The op that computes the loss, or NONE in a step without a backward pass."""
    rows = np.flatnonzero(loss_rows(flow))
    if not rows.size:
        return NONE
    row = int(rows[-1])
    is_passed_on = flow.has_contents[flow.owner[row]] and flow.producer[row] != NONE
    return int(flow.owner[flow.producer[row] if is_passed_on else row])


def edges_of(flow: Dataflow) -> Edges:
    """For every input, and for the outputs that a record only passes on, as a module does with its last op's."""
    passes_on = np.append(flow.has_contents | (flow.records["kind"] >= PARAMETER_GRAD), False) | flow.hands_back
    is_wanted = (~flow.is_output | passes_on[flow.owner]) & (flow.owner != NONE)
    rows = np.flatnonzero(is_wanted & (flow.producer != NONE))
    sums = np.flatnonzero(is_wanted & (flow.producer == NONE) & flow.is_backward[flow.owner]).tolist()
    terms = np.array([(row, term) for row in sums for term in flow.gradient_terms(row)], int).reshape(-1, 2)
    rows, sources = np.append(rows, terms[:, 0]), np.append(flow.producer[rows], terms[:, 1])
    is_link = flow.owner[rows] != flow.owner[sources]
    return Edges(rows[is_link], sources[is_link])


class PathFinder:
    """Follows errors downstream. `carries` marks the rows that may have one."""

    def __init__(self, flow: Dataflow, edges: Edges, carries: Array) -> None:
        self._flow, self._carries, self._edges = flow, carries, edges
        self._returns = np.append(flow.any_row(carries & flow.is_output), False)
        readers, makers = (flow.owner[side[carries[edges.rows] & carries[edges.sources]]] for side in edges)
        header = flow.trace.header
        if not header.records_ops or header.leaves_out_ops:  # unseen ops take an error to their module's output
            inner = np.flatnonzero(self._returns & self._returns[flow.parent] & ~flow.in_backward)
            readers, makers = np.append(readers, flow.parent[inner]), np.append(makers, inner)
        order = np.argsort(makers, kind="stable")
        self._readers = readers[order].tolist()
        self._starts = makers[order].searchsorted(np.arange(len(flow.records) + 1)).tolist()

    def path_from(self, start: int) -> Path | None:
        """The shortest path to the loss. Failing that, to the update, a gradient or the model's output."""
        flow, before = self._flow, self._search(start)
        gradients = [record for record in before if flow.kind(record) == PARAMETER_GRAD]
        goals: dict[Goal, list[int]] = {
            "loss": [record for record in [loss_record(flow)] if record in before],
            "update": [record for record in before if flow.optimizer_steps[record]],
            "gradients": gradients,
            "output": self._outputs(before),
        }
        goal = next((goal for goal, records in goals.items() if records), None)
        if goal is None:
            return None
        records = [goals[goal][0]]
        if goal == "update":  # the optimizer reads the op's gradient, and the parameter's record says whose that is
            records += [record for record in gradients if before[record] == before[records[0]]][:1]
        while before[records[-1]] != NONE:
            records.append(before[records[-1]])
        return Path(goal, records[::-1], len(gradients))

    def _search(self, start: int) -> dict[int, int]:
        """Every record that the error reaches, nearest first, with the record that it comes from."""
        flow, (rows, sources) = self._flow, self._edges
        # A module hands on what an op inside it made, and later records name that op as their source.
        passed_on = sources[(flow.owner[rows] == start) & flow.is_output[rows] & self._carries[rows]]
        before, todo = {start: NONE}, collections.deque([start])
        inside = flow.owner[passed_on].tolist()
        while todo:
            record = todo.popleft()
            for maker in [record, *inside] if record == start else [record]:
                for reader in self._readers[self._starts[maker] : self._starts[maker + 1]]:
                    if reader not in before:
                        before[reader] = record
                        todo.append(reader)
        return before

    def _outputs(self, reached: dict[int, int]) -> list[int]:
        """Among these, the calls of the model that return the error."""
        returns = self._returns & self._flow.is_model_call & ~self._flow.in_backward
        return [record for record in reached if returns[record]]
