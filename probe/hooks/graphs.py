"""Notices each graph that Dynamo hands to a backend, and where the calls of modules begin and end in it.

Dynamo traces, and the backend compiles, just what they would without the probe. A watcher is shown the graph first,
and is then asked to make each call of the compiled result.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx, nn

from probe import torch_internals
from probe.hooks.guard import Guard
from probe.hooks.listeners import Args, GraphWatcher, Kwargs, TakeResult, listeners
from probe.hooks.patches import Function, Patches, Undo

_MARKS = "probe_marks"  # an attribute of what Dynamo is tracing into, which it drops when it starts anew

Frame = tuple[str, int, str]  # a file, a line and a function


@dataclass(eq=False)
class ModuleCall:
    """One that Dynamo has traced through. In its arguments and its result, nodes stand for tensors."""

    module: nn.Module
    source: str | None  # see `torch_internals.traced_module`
    frames: list[Frame]
    args: Args = ()
    kwargs: Kwargs | None = None
    result: Any = None


@dataclass(frozen=True)
class Mark:
    """The place in a graph where a module's call begins or ends."""

    call: ModuleCall
    is_end: bool
    graph: fx.Graph
    after: fx.Node | None


@dataclass(frozen=True)
class TracedGraph:
    """A graph on its way to the backend, which may change it. Valid only until the watcher has returned."""

    module: fx.GraphModule
    marks: list[Mark]  # in the order of tracing
    code: CodeType  # of the frame that it is traced from


Compile = Callable[[fx.GraphModule], Function]  # by the program's backend, for the same inputs
Insert = Callable[[fx.Graph, dict[fx.Node, fx.Node], Any], None]


class _State:
    """What is shared by the regions of all threads."""

    def __init__(self) -> None:
        self.patches, self.regions = Patches(), 0
        self.seen: tuple[Hashable, int] | None = None  # the watcher's purpose, and the graphs that exist


_state = _State()


def watch_region(watcher: GraphWatcher) -> Undo:
    """For as long as one compiled call runs. Graphs that no such watcher has seen are compiled again."""
    if not _state.regions:
        if _state.seen != (watcher.purpose, torch_internals.graph_count()):
            torch_internals.forget_compiled_code()
        _state.patches.wrap(*torch_internals.GRAPH_COMPILE, _showing_graphs)
        if watcher.sees_modules:
            _state.patches.wrap(*torch_internals.TRACED_MODULE_CALL, _marking_calls)
            _state.patches.wrap(*torch_internals.FRAME_COMPILE, _without_profile)
    _state.regions += 1
    untraced = _UntracedCalls(watcher) if watcher.sees_modules and sys.getprofile() is None else None
    if untraced is not None:
        sys.setprofile(untraced)

    def end() -> None:
        if untraced is not None and sys.getprofile() is untraced:
            sys.setprofile(None)
        _state.regions -= 1
        if not _state.regions:
            _state.patches.clear()
            _state.seen = watcher.purpose, torch_internals.graph_count()

    return end


def _watcher() -> GraphWatcher | None:
    return None if listeners.interceptor is None else listeners.interceptor.graph_watcher


# ---- while Dynamo compiles ----


def _marking_calls(call_function: Function) -> Function:
    def trace(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        if (watcher := _watcher()) is None:
            return call_function(variable, translator, args, kwargs)
        position = None
        with Guard(watcher.note_error):
            marks, given = vars(translator.output).setdefault(_MARKS, []), (list(args), dict(kwargs))
            before, position = torch_internals.end_of_trace(translator), len(marks)
        result = call_function(variable, translator, args, kwargs)
        if position is None:
            return result
        with Guard(watcher.note_error):  # only now, since Dynamo looks at an argument when it is first used
            value = functools.partial(torch_internals.traced_value, translator)
            call = ModuleCall(*torch_internals.traced_module(variable), torch_internals.traced_frames(translator))
            call.result = value(result)
            call.args, call.kwargs = tuple(map(value, given[0])), {name: value(v) for name, v in given[1].items()}
            marks.insert(position, Mark(call, False, *before))
            marks.append(Mark(call, True, *torch_internals.end_of_trace(translator)))
        return result

    return trace


def _showing_graphs(call_backend: Function) -> Function:
    def compile_graph(output: Any, module: fx.GraphModule, *args: Any) -> Any:
        marks, watcher = vars(output).pop(_MARKS, []), _watcher()
        if watcher is None:
            return call_backend(output, module, *args)

        def compile_another(other: fx.GraphModule) -> Any:
            with torch_internals.compiling_another_graph(output):
                return call_backend(output, other, *(list(inputs) for inputs in args))

        finish = prepared = None
        with Guard(watcher.note_error):
            finish = watcher.prepare(TracedGraph(module, marks, torch_internals.traced_code(output)))
        compiled = call_backend(output, module, *args)
        if finish is not None:
            prepared = finish(compile_another)
        return compiled if prepared is None else _watched(compiled, watcher.purpose, prepared)

    return compile_graph


def _watched(compiled: Function, purpose: Hashable, prepared: Any) -> Function:
    def run(*args: Any) -> Any:
        watcher = _watcher()
        if watcher is None or watcher.purpose != purpose:
            return compiled(*args)
        with _profile_paused():
            return watcher.call_graph(prepared, compiled, args)

    return run


def copy_of(module: fx.GraphModule, before: Insert | None = None, after: Insert | None = None) -> fx.GraphModule:
    """A graph that a backend may change apart from the original. What was checkpointed is simply called.

    `before` and `after` may add nodes. They are given the new graph, the copy of each node so far, and the original
    node at hand. `after` is also given the original graph, once, when its inputs have been copied.
    """
    graph, copies, attributes = fx.Graph(), dict[fx.Node, fx.Node](), {}
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
    if after:
        after(graph, copies, module.graph)
    for node in [node for node in module.graph.nodes if node not in copies]:
        if before:
            before(graph, copies, node)
        if torch_internals.is_checkpoint(node):
            copies[node] = graph.call_function(_call_graph, fx.map_arg(node.args, copies.__getitem__))
            copies[node].meta = dict(node.meta)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op in ("get_attr", "call_module"):
            attributes[node.target] = value = functools.reduce(getattr, node.target.split("."), module)
            if isinstance(value, fx.GraphModule):
                is_checkpointed = all(map(torch_internals.is_checkpoint, node.users))
                attributes[node.target] = copy_of(value, before, after) if is_checkpointed else copy_of(value)
        if after and node.op != "output":
            after(graph, copies, node)
    copy = fx.GraphModule(attributes, graph)
    copy.meta.update(module.meta)
    vars(copy)["compile_subgraph_reason"] = getattr(module, "compile_subgraph_reason", None)
    return copy


def _call_graph(graph: Function, *args: Any) -> Any:
    return graph(*args)


# ---- while compiled code runs ----


class ModuleFinder:
    """Finds the module of a traced call when its graph runs. One graph serves all the layers that are alike."""

    def __init__(self, call: ModuleCall) -> None:
        self._as_traced = weakref.ref(call.module)
        self._source: CodeType | None = None
        with contextlib.suppress(SyntaxError):
            self._source = compile(call.source, "<source>", "eval") if call.source else None

    def find(self, scopes: dict[str, Mapping[str, Any]]) -> nn.Module | None:
        """`scopes` are those of `scopes_of`."""
        try:
            found = None if self._source is None else eval(self._source, scopes)  # as Dynamo's guards do
        except (AttributeError, LookupError, NameError, TypeError):
            found = None
        return found if isinstance(found, nn.Module) else self._as_traced()


def scopes_of(code: CodeType) -> dict[str, Mapping[str, Any]]:
    """The locals and globals of the frame that is calling a graph. Dynamo has rewritten its code."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (frame.f_code.co_name, frame.f_code.co_filename) != (code.co_name, code.co_filename):
        frame = frame.f_back
    return {} if frame is None else {"L": dict(frame.f_locals), "G": frame.f_globals}


class _UntracedCalls:
    """Python's profile hook, for the modules that Python calls in a region because a graph break lies inside them.

    Any patch or hook on a module would be traced, and would change the graphs.
    """

    def __init__(self, watcher: GraphWatcher) -> None:
        self._watcher = watcher
        self._open: list[tuple[FrameType, TakeResult | None]] = []

    @torch_internals.hidden_from_dynamo
    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        if frame.f_code is not torch_internals.MODULE_CALL_CODE:
            return
        if event == "call":
            names = frame.f_locals
            self._open.append((frame, self._watcher.module_began(names["self"], names["args"], names["kwargs"], frame)))
        elif event == "return" and self._open and self._open[-1][0] is frame:
            _, take_result = self._open.pop()
            if take_result is not None:
                take_result(result)


@contextlib.contextmanager
def _profile_paused() -> Iterator[None]:
    hook = sys.getprofile()
    if not isinstance(hook, _UntracedCalls):
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(hook)


def _without_profile(function: Function) -> Function:
    return _profile_paused()(function)


def tensors_among(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in torch_internals.leaves(value) if isinstance(leaf, torch.Tensor)]
