"""What is done beside each graph of a compiled region: a copy with taps is run, or the graph is checked in float64.

The program always goes on with the results of its own graph.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx, nn

from probe import redaction, torch_internals
from probe.capture import taps
from probe.capture.calls import Call
from probe.capture.catalog import Catalog
from probe.capture.live_checks import Convert, HeldTensors
from probe.capture.recorder import Recorder
from probe.config.recording import Config
from probe.devices.errors import belongs_to_program
from probe.hooks import graphs, side_runs
from probe.hooks.gradients import InputEdges
from probe.hooks.graphs import Compile, TracedGraph
from probe.hooks.listeners import Args, GraphWatcher, Kwargs, TakeResult
from probe.hooks.patches import Function
from probe.hooks.side_runs import SideRun, Tensors
from probe.hooks.taps import Reports, TappedCall, with_taps
from probe.hooks.whole_gradients import BySlot, WholeGradients
from probe.records import TAPS_NOTE


@dataclass
class _Graph:
    """What is kept of a graph for as long as its compiled code lives, which may be many steps."""

    code: CodeType
    input_names: list[str]
    obstacle: str | None  # to running it once more
    eager: fx.GraphModule | None = None
    wants_taps: bool = False
    tapped: Function | None = None
    calls: list[TappedCall] = field(default_factory=list)
    refusal: str | None = None  # of the backend, to compile it with taps


class RegionGraphs(GraphWatcher):
    """The graphs of one step's compiled calls."""

    def __init__(
        self, config: Config, catalog: Catalog, recorder: Recorder, modules: taps.Modules, checks: HeldTensors | None
    ) -> None:
        """`checks` is None unless graphs are to be checked."""
        self.config, self.catalog, self.recorder, self.modules, self.checks = config, catalog, recorder, modules, checks
        self.sees_modules = config.inside_compiled
        selection = (config.level, config.list, config.risk_level, config.drop_ops) if self.sees_modules else None
        self.purpose = selection, checks is not None
        self.note_error = recorder.note_error
        self.hooks: weakref.WeakSet[WholeGradients] = weakref.WeakSet()
        recorder.on_close.append(self._remove_hooks)

    def prepare(self, traced: TracedGraph) -> Callable[[Compile], _Graph]:
        names = [torch_internals.input_name(node) for node in traced.module.graph.find_nodes(op="placeholder")]
        graph, tapped = _Graph(traced.code, names, side_runs.obstacle_in(traced.module)), None
        if graph.obstacle is None and self.checks is not None:
            graph.eager = graphs.copy_of(traced.module)
        if self.sees_modules and (callers := self.recorder.thread.open_calls):
            modules, ops = taps.choose_taps(traced, self.config, self.catalog, self.modules, callers[-1])
            graph.wants_taps = bool(modules or ops)
            if graph.wants_taps and graph.obstacle is None:
                tapped, graph.calls = with_taps(traced, modules, ops)

        def finish(compile_graph: Compile) -> _Graph:
            try:
                graph.tapped = None if tapped is None else compile_graph(tapped)
            except Exception as error:
                graph.refusal = f"the backend could not compile it with taps ({_describe(error)})"
            return graph

        return finish

    def module_began(self, module: nn.Module, args: Args, kwargs: Kwargs, frame: FrameType) -> TakeResult | None:
        call = None
        if self.recorder.thread.region is not None:
            with self.recorder.guard():
                call = taps.enter_module(self.recorder, self.modules, module, args, kwargs, frame)
        return None if call is None else functools.partial(self.modules.leave_module, module, call)

    def call_graph(self, graph: _Graph, compiled: Function, inputs: Args) -> Any:
        region, call = self.recorder.thread.region, None
        if region is None or self.recorder.muted or not self.recorder.writer.is_open:
            return compiled(*inputs)
        with self.recorder.guard():
            call = _GraphCall(self, region, graph, inputs)
        outputs = compiled(*inputs)
        if call is not None:
            with self.recorder.guard():
                call.returned(inputs, outputs)
        return outputs

    def _remove_hooks(self) -> None:
        for hooks in list(self.hooks):
            hooks.remove()


class _GraphCall:
    """One call of a graph. It begins before the graph has changed any input, and lasts as long as its history."""

    def __init__(self, owner: RegionGraphs, region: Call, graph: _Graph, inputs: Args) -> None:
        self._owner, self._recorder, self._region, self._graph = owner, owner.recorder, region, graph
        self._obstacle = graph.obstacle or side_runs.obstacle_among(inputs)
        tensors = _tensors(inputs)
        self._differentiable = [at in tensors and tensors[at].requires_grad for at in range(len(inputs))]
        self._versions = {at: torch_internals.version(tensor) for at, tensor in tensors.items()}
        self._tapped: tuple[SideRun, Reports] | None = None
        self._tapped_gradients: Tensors | None = None
        self._failure = self._obstacle or graph.refusal
        self._copies: list[Any] | None = None
        self._views: list[tuple[torch.Tensor, int]] = []  # among its results, each with its version
        self._hooks: weakref.ref[WholeGradients] | None = None
        if self._obstacle is None and graph.tapped is not None:
            self._run_tapped(graph.tapped, inputs)
        self._checks = owner.checks if owner.checks and owner.checks.wants_region(region) else None
        if self._obstacle is None and self._checks is not None:
            self._copies, self._as_it_ran = side_runs.copies_of(inputs), _present_modes(tensors)
        self._edges = InputEdges(_slots(tensors)) if torch.is_grad_enabled() else None

    def returned(self, inputs: Args, outputs: Sequence[Any]) -> None:
        results = _tensors(outputs)
        for at, version in self._versions.items():
            if torch_internals.version(inputs[at]) != version:
                results[len(outputs) + at] = inputs[at]
        self._output_count = len(outputs)
        if self._tapped is not None:
            self._note_gaps("forward", results, _tensors(self._tapped[0].results))
        elif self._failure is not None and self._graph.wants_taps:
            self._note_no_taps(self._failure)
        self._check("forward", results, None)
        edges, self._edges = self._edges, None
        if edges is not None and (self._tapped is not None or self._copies is not None):
            self._watch_gradients(edges, {at: result for at, result in results.items() if result.grad_fn is not None})

    # ---- backward ----

    def _watch_gradients(self, edges: InputEdges, results: Tensors) -> None:
        ports = edges.find_ports(_slots(results), by_position=False)
        ports.arriving = {}  # at each result's own node: that of a view's base has the base's other gradients too
        for at, result in results.items():
            ports.arriving.setdefault(result.grad_fn, []).append((result.output_nr, str(at), None, False))
            if torch_internals.view_base(result) is not None:
                self._views.append((result.detach(), torch_internals.version(result)))
        hooks = WholeGradients(ports, self._gradients_left, self._gradients_arrived)
        self._owner.hooks.add(hooks)
        self._hooks = weakref.ref(hooks)

    def _gradients_arrived(self, arrived: BySlot) -> None:
        if self._tapped is None or not arrived or not self._sees_all_gradients():
            return
        run, reports = self._tapped
        with self._hidden(), self._unless_it_fails(), reports.of_one_pass():
            self._tapped_gradients = run.backward(_by_position(arrived), keep_graph=torch_internals.keeps_graph())

    def _gradients_left(self, arrived: BySlot, left: BySlot) -> None:
        tapped, self._tapped_gradients = self._tapped_gradients, None
        with self._hidden():
            if tapped is not None:
                self._note_gaps("backward", _by_position(left), tapped)
            elif self._tapped is not None and arrived:
                self._note_no_taps(self._failure or _BYPASSED, " in its backward pass")
            if arrived and left:
                self._check("backward", _by_position(left), _by_position(arrived))
        if not torch_internals.keeps_graph():
            self._tapped, self._copies, self._views = None, None, []
            if self._hooks is not None and (hooks := self._hooks()) is not None:
                hooks.remove()

    def _sees_all_gradients(self) -> bool:
        """A later change of a view in place takes its gradient past its node."""
        return all(torch_internals.version(view) == version for view, version in self._views)

    # ---- the copy with taps ----

    def _run_tapped(self, tapped: Function, inputs: Args) -> None:
        owner, graph = self._owner, self._graph
        scopes = graphs.scopes_of(graph.code)
        records = taps.TapRecords(self._recorder, owner.catalog, owner.modules, graph.calls, scopes)
        reports = Reports(records)
        with self._unless_it_fails():
            with reports.of_one_pass():
                run = SideRun(tapped, side_runs.copies_of(inputs), self._differentiable)
            if records.has_heard:
                self._tapped = run, reports
            else:
                self._failure = "the backend has dropped the taps"
        records.abandon()

    def _note_gaps(self, phase: str, own: Tensors, tapped: Tensors) -> None:
        """For each shape, the relative distance of the result that taps have moved furthest."""
        furthest: dict[tuple[int, ...], tuple[float, float]] = {}
        for at in own.keys() & tapped.keys():
            shape = tuple(own[at].shape)
            furthest[shape] = max(furthest.get(shape, (0.0, 0.0)), _gap(own[at], tapped[at]))
        gaps = [[shape, relative] for shape, (_, relative) in sorted(furthest.items())]
        self._recorder.writer.note(TAPS_NOTE, "", {"call": self._region.number, "phase": phase, "gaps": gaps})

    def _note_no_taps(self, reason: str, where: str = "") -> None:
        self._recorder.note("opaque", f"a graph of {self._region.callee.stem} has no taps{where}: {reason}")

    @contextlib.contextmanager
    def _unless_it_fails(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if belongs_to_program(error):
                raise
            self._failure = f"with taps it raised {_describe(error)}"

    # ---- the check in float64 ----

    def _check(self, phase: str, found: Tensors, totals: Tensors | None) -> None:
        if self._checks is None:
            return
        obstacle = self._obstacle or (None if self._sees_all_gradients() else _BYPASSED)
        names = {at: self._name(at, tensor, is_gradient=totals is not None) for at, tensor in found.items()}

        def evaluate(convert: Convert) -> Mapping[str, torch.Tensor]:
            assert self._copies is not None and self._graph.eager is not None
            copies = [convert(x) if isinstance(x, torch.Tensor) else x for x in side_runs.copies_of(self._copies)]
            with self._as_it_ran():
                run = SideRun(self._graph.eager, copies, self._differentiable)
            results = _tensors(run.results)
            if totals is not None:
                results = run.backward({at: convert(total) for at, total in totals.items()})
            return {name: results[at].detach() for at, name in names.items() if at in results}

        named = {names[at]: tensor.detach() for at, tensor in found.items()}
        self._checks.review_region(self._region, phase, named, obstacle or evaluate)

    def _name(self, at: int, tensor: torch.Tensor, *, is_gradient: bool) -> str:
        if is_gradient:
            return f"the gradient of {self._graph.input_names[at]}"
        if at < self._output_count:
            return f"the graph's result {at} of shape {list(tensor.shape)}"
        return self._graph.input_names[at - self._output_count]

    @contextlib.contextmanager
    def _hidden(self) -> Iterator[None]:
        self._recorder.thread.hidden_depth += 1
        try:
            with self._recorder.guard():
                yield
        finally:
            self._recorder.thread.hidden_depth -= 1


_BYPASSED = "a view that it returned was then changed in place"


def _present_modes(tensors: Tensors) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """The way back to this grad mode and autocast, for a backward pass that runs the graph again."""
    kinds = {kind for tensor in tensors.values() if torch.amp.is_autocast_available(kind := tensor.device.type)}
    autocasts = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
    with_gradients = torch.is_grad_enabled()

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(with_gradients))
            for state in autocasts:
                stack.enter_context(torch.autocast(*state))
            yield

    return modes


def _gap(own: torch.Tensor, tapped: torch.Tensor) -> tuple[float, float]:
    """The norm of the difference, as it is and relative. One in NaN or Inf counts as if the tensors were unrelated."""
    with torch_internals.unobserved():
        if own.is_sparse or own.shape != tapped.shape:
            return 0.0, 0.0
        wide = torch.promote_types(own.dtype, torch.float32) if own.element_size() > 1 else torch.float32
        own, tapped = own.to(wide), tapped.to(wide)
        is_same = (own == tapped) | (own.isnan() & tapped.isnan())
        gap = float((own - tapped).masked_fill(is_same, 0).norm())
        if not math.isfinite(gap):
            return math.inf, 1.0
        return gap, gap / max(float(own.masked_fill(~own.isfinite(), 0).norm()), gap) if gap else 0.0


def _tensors(values: Sequence[Any]) -> Tensors:
    return {at: value for at, value in enumerate(values) if isinstance(value, torch.Tensor)}


def _slots(tensors: Tensors) -> list[tuple[str, torch.Tensor | str]]:
    return [(str(at), tensor) for at, tensor in tensors.items()]


def _by_position(gradients: BySlot) -> Tensors:
    return {int(slot): gradient for slot, gradient in gradients.items()}


def _describe(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {redaction.text(first_line):.200}"
