"""Intercepts the collectives of torch_npu that go around the dispatcher's `c10d` ops.

torch_npu replaces `batch_isend_irecv` and `gather`, and adds collectives of uneven pieces. What these do inside
depends on the release, the toolkit and the chip: they call HCCL directly, use an op of `npu_custom_dist`, use the
`c10d` ops after all, or mix these, as `gather` does when it broadcasts shapes and then runs an all-gather. So each
function is taken as a whole, and described by the `c10d` calls that torch makes for the same purpose.

`gather_object` needs nothing here, since it is an ordinary all-gather followed by that `gather`.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.distributed as dist

from probe import torch_internals
from probe.errors import warn
from probe.hooks.patches import Function, Patches, Undo

MODULE = "torch_npu.distributed.distributed_c10d"

KernelCall = tuple[str, dict[str, Any]]  # an op of c10d.yaml, and its arguments by name
Runner = Callable[[Sequence[KernelCall], Callable[[], Any]], Any]  # given the calls, and the way to go on


def intercept(patches: Patches, run: Runner) -> None:
    """From now on, or from when torch_npu is imported."""

    def patch(module: ModuleType) -> None:
        for name, describe in _DESCRIBERS.items():
            function = inspect.unwrap(getattr(module, name, None))  # type: ignore[arg-type]
            if isinstance(function, FunctionType) and not function.__closure__:
                patches.add(functools.partial(_wrap_in_place, function, functools.partial(_reporting, run, describe)))
            elif function is not None:
                _warn_unrecorded(name, "something has replaced it")

    patches.after_import(MODULE, patch)


def _reporting(run: Runner, describe: Function, function: Function) -> Function:
    signature = inspect.signature(function)

    @torch_internals.hidden_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        problem = None
        try:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            group = bound.arguments.get("group")
            is_member = group is None or dist.get_rank(group) >= 0
            with torch_internals.unobserved():
                calls = describe(**bound.arguments) if is_member else []
        except Exception as error:
            calls, problem = [], f"{type(error).__name__}: {error!s:.300}"
        if calls:
            return run(calls, functools.partial(function, *args, **kwargs))
        result = function(*args, **kwargs)  # if the arguments are at fault, it says so in its own words
        if problem is not None:
            _warn_unrecorded(function.__name__, problem)
        return result

    return call


@functools.cache
def _warn_unrecorded(name: str, reason: str) -> None:
    warn(f"torch_npu's {name.lstrip('_')} is not recorded: {reason}. Your program is not affected.")


# ---- each function as calls of c10d, from its arguments under the vendor's names ----


def _batch(p2p_op_list: Sequence[Any], **_: Any) -> list[KernelCall]:
    calls = []
    for item in p2p_op_list:
        kernel, peer = ("send", "dst") if item.op.__name__ == "isend" else ("recv_", "src")
        tensor = torch.view_as_real(item.tensor) if item.tensor.is_complex() else item.tensor
        arguments = {peer: _position(item.group, item.peer), "tag": item.tag}
        calls.append(_call(kernel, item.group, tensors=[tensor], **arguments))
    return calls


def _gather(
    tensor: torch.Tensor, gather_list: Any, dst: int | None, group: Any, group_dst: int | None = None, **_: Any
) -> list[KernelCall]:
    root = _position(group, dst or 0) if group_dst is None else group_dst
    is_root = dist.get_rank(group) == root
    if is_root != bool(gather_list) or any(piece.dtype != tensor.dtype for piece in gather_list or ()):
        return []  # it is refused before anything is sent
    outputs = [list(gather_list)] if is_root else []
    return [_call("gather_", group, input_tensors=[tensor], output_tensors=outputs, root_rank=root)]


def _uneven_all_gather(
    output: torch.Tensor, input: torch.Tensor, output_split_sizes: Any, group: Any, **_: Any
) -> list[KernelCall]:
    pieces = _pieces(output, output_split_sizes, group)
    return [_call("allgather_", group, input_tensors=[input], output_tensors=[pieces])]


def _uneven_reduce_scatter(
    output: torch.Tensor, input: torch.Tensor, input_split_sizes: Any, op: Any, group: Any, **_: Any
) -> list[KernelCall]:
    pieces = _pieces(input, input_split_sizes, group)
    return [_call("reduce_scatter_", group, output_tensors=[output], input_tensors=[pieces], reduce_op=op)]


def _all_to_all_by_matrix(
    output: torch.Tensor, input: torch.Tensor, send_count_matrix: Any, group: Any, **_: Any
) -> list[KernelCall]:
    """Row i of the matrix holds the number of elements that rank i sends to each rank."""
    own = _position(group, dist.get_rank())
    splits = {
        "output_split_sizes": [int(row[own]) for row in send_count_matrix],
        "input_split_sizes": [int(count) for count in send_count_matrix[own]],
    }
    return [_call("alltoall_base_", group, output=output, input=input, **splits)]


_DESCRIBERS: dict[str, Function] = {
    "_batch_isend_irecv": _batch,
    "_gather": _gather,
    "_all_gather_into_tensor_uneven": _uneven_all_gather,
    "_reduce_scatter_tensor_uneven": _uneven_reduce_scatter,
    "_all_to_all_vc": _all_to_all_by_matrix,
}


def _call(kernel: str, group: Any, **arguments: Any) -> KernelCall:
    """It counts as synchronous, since a function that returns no work has waited by itself."""
    return kernel, arguments | {"process_group": _or_world(group), "async_op": False}


def _or_world(group: Any) -> Any:
    return dist.group.WORLD if group is None else group


def _position(group: Any, rank: int) -> int:
    return dist.get_group_rank(_or_world(group), rank)


def _pieces(whole: torch.Tensor, rows: Sequence[int] | None, group: Any) -> list[torch.Tensor]:
    """Views of each rank's rows. Without sizes, all get as many."""
    count = dist.get_world_size(group)
    sizes = [len(whole) // count] * count if rows is None or len(rows) == 0 else [int(size) for size in rows]
    return list(whole.detach().split_with_sizes(sizes))


# ---- patching ----


def _wrap_in_place(function: FunctionType, make: Callable[[Function], Function]) -> Undo:
    """Makes the function run `make(a copy of it)`. It stays the same object, so every name for it is covered."""
    code, defaults, keyword_defaults = function.__code__, function.__defaults__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, function.__name__, defaults)
    original.__kwdefaults__ = keyword_defaults
    torch_internals.never_compile(_call_wrapper)
    function.__kwdefaults__ = (keyword_defaults or {}) | {"_probe_wrapper": make(original)}
    function.__code__, function.__defaults__ = _call_wrapper.__code__, None
    vars(function)["__wrapped__"] = original  # for `inspect`

    def undo() -> None:
        function.__defaults__, function.__code__, function.__kwdefaults__ = defaults, code, keyword_defaults
        del vars(function)["__wrapped__"]

    return undo


def _call_wrapper(*args: Any, _probe_wrapper: Function, **kwargs: Any) -> Any:
    """Runs with the vendor's globals, so it must use none."""
    return _probe_wrapper(*args, **kwargs)
