"""Every use of torch's private API, so that an upgrade of torch can break one file only."""

import contextlib
import copy
import ctypes
import dataclasses
import functools
import itertools
import operator
import os
import re
import sys
import threading
import traceback
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch._dynamo.compiled_autograd
import torch._dynamo.convert_frame
import torch._dynamo.eval_frame
import torch._dynamo.output_graph
import torch._dynamo.utils
import torch._dynamo.variables
import torch._higher_order_ops.effects
import torch.utils._python_dispatch
import torch.utils._pytree
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from probe.rank_lists import packed

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])
Node = Any  # an autograd node
Schema = Any
Attribute = tuple[Any, str]  # an owner and a name, for patching

# ---- staying unseen ----

no_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction


class _OwnCalls(threading.local):
    """How deep one thread is in `unobserved`."""

    depth = 0


_own_calls = _OwnCalls()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For the probe's own tensor ops and questions: no gradients, autocast, transforms, modes, or records."""
    _own_calls.depth += 1
    try:
        with (
            _C._InferenceMode(False),  # which puts the grad mode back, too
            _C.DisableTorchFunction(),
            _C._DisableTorchDispatch(),
            _C._DisableFuncTorch(),
            _C._DisableAutocast(),
        ):
            _C._set_grad_enabled(False)  # `torch.no_grad` would take as long as all the rest
            yield
    finally:
        _own_calls.depth -= 1


def is_own_call() -> bool:
    """Whether this thread is under `unobserved`. The wrappers that record plain functions must ask."""
    return _own_calls.depth > 0


def unobserved_arithmetic(has_history: bool) -> contextlib.AbstractContextManager[None]:
    """For a view, a cast or a sum, with torch functions disabled already. These seldom need all of `unobserved`."""
    if has_history or dispatch_mode_count() or transforms_active() or torch.is_inference_mode_enabled():
        return unobserved()
    return no_torch_function()


dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
has_torch_functions: Callable[[], bool] = _C._is_torch_function_enabled  # false under `no_torch_function`

plugin_device_type: Callable[[], str] = _C._get_privateuse1_backend_name  # such as "npu", once its plugin is loaded

# ---- the stack of function modes ----


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]


def _set_function_modes(modes: list[Any]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def insert_mode(mode: TorchFunctionMode) -> bool:
    """Put a mode beneath the user's, whose `with` blocks may end while it stays. False if it was there.

    The mode of `set_default_device` insists on the very bottom, and the one that redirects devices stays next to it.
    That of `with torch.device(...)` has the same class, but lacks `old_device` and is popped from the top.
    """
    modes = function_modes()
    if mode in modes:
        return False
    beneath = [m for m in modes if hasattr(m, "old_device") or hasattr(m, "stays_beneath")]
    modes.insert(len(beneath), mode)
    _set_function_modes(modes)
    return True


def remove_mode(mode: TorchFunctionMode) -> bool:
    modes = function_modes()
    if mode not in modes:
        return False
    _set_function_modes([other for other in modes if other is not mode])
    return True


def blind_to(mode: TorchFunctionMode, has_torch_function: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Attention and transformer layers leave their fused path if a mode is on, which changes their output."""

    def check(arguments: Any) -> bool:
        if torch.compiler.is_dynamo_compiling() or not remove_mode(mode):
            return has_torch_function(arguments)
        try:
            return has_torch_function(arguments)
        finally:
            insert_mode(mode)

    return check


# ---- ops and their schemas ----

OP_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
VF: Any = torch._VF
TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
BUILTIN_TYPES = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
NATIVE_TYPES = frozenset({*BUILTIN_TYPES, types.MethodWrapperType, *OP_TYPES})


def is_torchs_own(function: Any) -> bool:
    """False for what a program has put in its place, however well `functools.wraps` disguises that."""
    if type(function) is types.FunctionType:
        return function.__code__.co_filename.startswith(TORCH_FOLDER)
    return type(function) in NATIVE_TYPES


# Where native code looks up the function that it hands to a mode, and what it ought to find there.
_NATIVE_HOMES = [(torch.Tensor, vars(_C.TensorBase))] + [
    (module, dict(vars(module))) for module in (_C._nn, _C._linalg, _C._fft, _C._special)
]
_NativePlace = tuple[Any, str, Callable[..., Any]]
_replaced_natives: dict[tuple[int, str], _NativePlace] = {}  # searched first, since there are hundreds of others


def native_function_behind(function: Any) -> Callable[..., Any] | None:
    """The method or builtin that a program has hidden by putting this function in its place."""
    if function is torch.device or is_torchs_own(function):  # a mode is handed that class too
        return None
    for home, name, native in itertools.chain(list(_replaced_natives.values()), _native_places()):
        if getattr(home, name, None) is function:
            _replaced_natives[id(home), name] = home, name, native
            return native
    return None


def _native_places() -> Iterator[_NativePlace]:
    for home, natives in _NATIVE_HOMES:
        yield from ((home, name, natives[name]) for name in vars(home).keys() & natives.keys())


PARSE_TO: Callable[..., Any] = _C._nn._parse_to  # reads the arguments of `Module.to`


def qualified_name(op: Any) -> tuple[str, str]:
    """The namespace and name of an op of `torch.ops`, without its overload."""
    namespace, _, name = getattr(op, "overloadpacket", op)._qualified_op_name.partition("::")
    return namespace, name


def schemas_of(op: Any) -> list[Schema]:
    return [op._schema] if isinstance(op, torch._ops.OpOverload) else schemas_named(op._qualified_op_name)


def schemas_named(qualified: str) -> list[Schema]:
    return list(_C._jit_get_schemas_for_operator(qualified))


def op_named(qualified: str) -> Any:
    """The op, whatever its name in `torch.ops` is now bound to. None if there is none."""
    if not schemas_named(qualified):
        return None
    return torch._ops.OpOverloadPacket(qualified, qualified.partition("::")[2], *_C._jit_get_operation(qualified))


def override_kernels(schema: Schema, keys: list[str], function: Callable[..., Any]) -> Callable[[], None]:
    """Returns the way back. `torch.library` would refuse where a kernel was registered from Python."""
    namespace, _, name = schema.name.partition("::")
    library = _C._dispatch_library("IMPL", namespace, "")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for key in keys:
            library.impl(f"{name}.{schema.overload_name}".rstrip("."), key, function)
    return library.reset  # type: ignore[no-any-return]


def script_as(function: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Let TorchScript, which knows builtins by identity, compile a wrapper as the op that it wraps."""
    builtins = torch.jit._builtins
    if name := builtins._find_builtin(original):
        builtins._register_builtin(function, name)
        weakref.finalize(function, builtins._get_builtin_table().pop, id(function), None)  # its id will be reused


# ---- kernels, as a dispatch mode sees them ----

TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
leaves: Callable[[Any], list[Any]] = torch.utils._pytree.tree_leaves
map_leaves: Callable[[Callable[[Any], Any], Any], Any] = torch.utils._pytree.tree_map

# ---- tensors ----

NATIVE_TENSOR: Any = _C.TensorBase  # its methods stay, whatever a program puts on `torch.Tensor`
CDATA = NATIVE_TENSOR._cdata
is_transformed: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_legacy_batched: Callable[[torch.Tensor], bool] = _C._functorch.is_legacy_batchedtensor
is_tracing: Callable[[], bool] = _C._is_tracing
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled


def without_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """The data inside `torch.func`'s wrappers, batch axes first. Call it under `unobserved`."""
    batch_axes = []
    while is_transformed(tensor):
        if _C._functorch.is_batchedtensor(tensor):
            batch_axes.append(_C._functorch.maybe_get_bdim(tensor))
        tensor = _C._functorch.get_unwrapped(tensor)
    for moved, axis in enumerate(reversed(batch_axes)):
        tensor = tensor.movedim(moved + axis, moved)
    return tensor


def apply_pending_writes(tensor: torch.Tensor) -> None:
    """Under `functionalize`, a write through one view reaches the others only when they are next used."""
    if torch._is_functional_tensor(tensor):
        torch._sync(tensor)  # type: ignore[attr-defined, no-untyped-call]


def intercepts_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def local_shard(tensor: Any) -> tuple[torch.Tensor, dict[str, Any]] | None:
    """A DTensor's part on this rank, and where that part lies in the whole."""
    if not hasattr(tensor, "_local_tensor") or not hasattr(tensor, "placements"):
        return None
    sharding = {
        "global_shape": list(tensor.shape),
        "placements": _placements(tensor),
        "mesh_shape": list(tensor.device_mesh.shape),
        "coordinate": list(tensor.device_mesh.get_coordinate() or ()),
        "mesh": _mesh_ranks(tensor.device_mesh),
    }
    return tensor._local_tensor, sharding


def _placements(tensor: Any) -> list[str]:
    """Older releases call the result of an elementwise op plainly sharded, though it is strided like its operands."""
    spelt = [repr(placement) for placement in tensor.placements]
    if len(spelt) < 2 or not _FORGETS_STRIDED_SHARDS:
        return spelt
    plain = [re.sub(r"_StridedShard\((dim=\d+).*", r"Shard(\1)", text) for text in spelt]
    key = hash(tensor.device_mesh), *tensor.shape, *plain
    if plain != spelt:
        _strided[key] = spelt
    return _strided.get(key, spelt)


_FORGETS_STRIDED_SHARDS = torch.__version__ < "2.13"
_strided: dict[tuple[Any, ...], list[str]] = {}


def _mesh_ranks(mesh: Any) -> Any:
    if id(mesh) not in _meshes:
        with unobserved():
            _meshes[id(mesh)] = packed(mesh.mesh.flatten().tolist())
        weakref.finalize(mesh, _meshes.pop, id(mesh), None)
    return _meshes[id(mesh)]


_meshes: dict[int, Any] = {}


def awaits_collective(tensor: Any) -> bool:
    return type(tensor).__name__ == "AsyncCollectiveTensor" and not tensor.completed


def awaited_tensor(tensor: Any) -> torch.Tensor | None:
    """The plain tensor that a functional collective may still be writing, if this one stands for it."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.elem if awaits_collective(tensor) else None


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """What a wrapper subclass says it is made of."""
    if tensor.is_nested:
        return [tensor._values]
    return (
        [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        if hasattr(tensor, "__tensor_flatten__")
        else []
    )


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.coalesce()._values() if tensor.layout is torch.sparse_coo else tensor.values()


def is_zero_placeholder(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def lacks_storage(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor() or not _C._has_storage(tensor)


def _find_storage_size() -> Any:
    """A function of torch's stable C interface, or None. A tensor's handle is a pointer to its `_cdata`."""
    with contextlib.suppress(OSError, AttributeError):
        types_ = (ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int64))
        return ctypes.PYFUNCTYPE(*types_)(("aoti_torch_get_storage_size", ctypes.CDLL(_C.__file__)))
    return None


_storage_size = _find_storage_size()
STORAGE_SIZE_ADDRESS: int | None = None if _storage_size is None else ctypes.cast(_storage_size, ctypes.c_void_p).value


def storage_bytes(tensor: torch.Tensor) -> int:
    """It must have a storage. Asking for that itself would keep autograd from adding to a gradient in place."""
    size = ctypes.c_int64()
    if _storage_size is None or _storage_size(ctypes.c_void_p(tensor._cdata), size):
        return tensor.untyped_storage().nbytes()
    return size.value


def stored_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The strided tensors whose memory is read when this one is made dense."""
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    is_packed = tensor.dtype in (torch.quint4x2, torch.quint2x4)  # its strides overstate its memory
    return [tensor] if tensor.layout is torch.strided and not (is_packed or lacks_storage(tensor)) else []


def storage_of(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if _C._has_storage(tensor) and not is_transformed(tensor) else None


def version(tensor: torch.Tensor) -> int:
    """Moves with most in-place changes. Never enough to prove that a tensor is unchanged."""
    return -1 if tensor.is_inference() else tensor._version


view_base: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")


def identity(tensor: torch.Tensor) -> tuple[int, int]:
    """Unlike `id`, it changes when `swap_tensors` puts another tensor into the same Python object."""
    return id(tensor), tensor._cdata


def reconnect_hooks(tensor: torch.Tensor) -> None:
    """`swap_tensors` leaves a tensor with a table of hooks that autograd no longer calls."""
    if tensor._backward_hooks is not None and len(tensor._backward_hooks) == 1:  # the user's must stay as they are
        tensor._backward_hooks = tensor._backward_hooks


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Cheaper than `named_parameters`, and includes the plain tensors that `functional_call` puts there."""
    return module._parameters


def is_left_alone(module: torch.nn.Module) -> bool:
    """Whether its call runs no hook, no other module, and no function mode but one."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    is_wrapped = hooks or any(_global_hooks(torch.nn.modules.module)) or _C._len_torch_function_stack() != 1
    return not (is_wrapped or module._modules)


_global_hooks = operator.attrgetter(
    "_global_forward_pre_hooks", "_global_forward_hooks", "_global_backward_pre_hooks", "_global_backward_hooks"
)


def used_parameters(module: Any) -> dict[str, Any]:
    """Those that get the gradients. Between its calls, a module of FSDP2's shows only shards of them."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return own_parameters(module)
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return own_parameters(module) | {
        held._module_info.param_name: held._unsharded_param
        for group in groups
        for held in group.fsdp_params
        if held._module_info.module is module and hasattr(held, "_unsharded_param")
    }


# ---- autograd ----

LEAF_SEQUENCE_NUMBER = 2**64 - 1
_UNREACHED_VERSION = 2**31 - 1
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
backward_pass_id: Callable[[], int] = _C._current_graph_task_id  # -1 outside backward


# Nodes are numbered as their thread makes them.
sequence_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")


# The derivatives of torch's own kernels, such as MulBackward0. None of them writes to what it receives.
BUILTIN_NODES = frozenset(kind for name, kind in vars(_C._functions).items() if name[-1].isdigit())


def settled_history(view: torch.Tensor) -> Node | None:
    """A view's `grad_fn`, or None if its base has changed since that was made.

    Asking makes a new node then. Made before its time, it would change the order in which gradients are summed,
    so the view is left out of date again.
    """
    number = next_sequence_number()
    try:
        node = view.grad_fn
    except RuntimeError:  # some views have no history any more
        return None
    if next_sequence_number() == number:
        return node
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(view):
        _set_version(view, _UNREACHED_VERSION)
        view.grad_fn  # noqa: B018 - ties the node to a version that the view will never have
    return None


def _set_version(tensor: torch.Tensor, number: int) -> None:
    arguments = ((tensor,), (number,)) if torch.__version__ >= "2.7" else (tensor, number)
    _C._autograd._unsafe_set_version_counter(*arguments)


def is_view_write(node: Node) -> bool:
    """The node that an in-place change of a view gives to the view's base."""
    return type(node).__name__ == "CopySlices"


def is_cast(node: Node) -> bool:
    return type(node).__name__ == "ToCopyBackward0"


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward_kernel() -> bool:
    """Whether a call made during backward is part of one node's work: compiled code, a dispatch mode or a kernel
    written in Python. In the forward pass the function mode is off in all of those."""
    return (
        _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality)
        or type(_C._current_autograd_node()).__name__ == "CompiledFunctionBackward"
        or any(frame.f_code.co_name == "__torch_dispatch__" for frame, _ in traceback.walk_stack(sys._getframe()))
    )


def compiles_autograd() -> bool:
    return bool(torch._dynamo.compiled_autograd.compiled_autograd_enabled)


def has_compiled_autograd() -> bool:
    return bool(torch._dynamo.utils.counters.get("compiled_autograd"))


def is_recomputation(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("recompute_fn", "backward") and frame.f_globals is vars(torch.utils.checkpoint)


def ends_recomputation(error: BaseException) -> bool:
    """A checkpoint leaves its function by exception, as soon as it has what it needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


# Given a hook's handle: the table that holds it, or None if that has gone with its node or tensor.
hooks_beside: Callable[[Any], dict[int, Any] | None] = operator.methodcaller("hooks_dict_ref")


def in_nested_optimizer_step() -> bool:
    """From a hook: whether this `step` was called by another, as a subclass's or a wrapper's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (
        sum(f.f_code.co_name == "wrapper" and f.f_globals.get("__name__") == "torch.optim.optimizer" for f in frames)
        > 1
    )


# ---- collectives ----

C10D_MODULE = "torch.distributed.distributed_c10d"
SET_DEFAULT_GROUP = (sys.modules.get(C10D_MODULE), "_update_default_pg")  # given the group, or None as it is destroyed
FUNCTIONAL_COLLECTIVES_MODULE = "torch.distributed._functional_collectives"
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor")
Interceptor = Callable[[Callable[[], Any], dict[str, Any]], Any]  # given the way to go on, and the arguments by name


def default_store_address() -> str:
    """The port or the file at which the ranks of the default process group met. Empty if that is not known."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return ""
    store = torch.distributed.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "port", "")) or Path(getattr(store, "path", "")).name


def intercept_kernels(namespace: str, interceptors: dict[str, Interceptor]) -> Callable[[], None]:
    """Just above the backend, under a key that is part of every call. Returns the way back."""
    library = torch.library.Library(namespace, "IMPL")
    beneath = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    for name, interceptor in interceptors.items():
        if schemas_named(f"{namespace}::{name}"):
            op = getattr(getattr(torch.ops, namespace), name).default
            library.impl(name, _intercepting(op, beneath, interceptor), "BackendSelect", with_keyset=True)
    return library._destroy


def _intercepting(op: Any, beneath: Any, interceptor: Interceptor) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]

    @hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(op.redispatch, keys & beneath, *args, **kwargs)
        return interceptor(proceed, dict(zip(names, args, strict=False)))

    return kernel


def unboxed_group(group: Any) -> Any:
    return _C._distributed_c10d.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def unboxed_work(result: Any) -> Any:
    """The very object that the program gets for a kernel's result, for as long as this one is kept. May be None."""
    work = result[-1] if isinstance(result, tuple) else result
    return None if work is None else _C._distributed_c10d.Work.unbox(work)


def reduction_name(reduction: Any, callers: list[FrameType]) -> str:
    """Of a `ReduceOp` as a program gives it, or as a kernel gets it."""
    if not isinstance(reduction, torch.ScriptObject):
        return str(getattr(reduction, "op", reduction)).rpartition(".")[2].lower()
    if hasattr(reduction, "op"):
        return str(_C._distributed_c10d.ReduceOp.RedOpType(_call_script_method(reduction.op)).name).lower()
    # Older releases of torch hide it, but the function that was called still has it.
    for caller in callers:
        home = caller.f_globals.get("__name__")
        if home == C10D_MODULE and (given := caller.f_locals.get("op")) is not None:
            return reduction_name(given, [])
        if home == FUNCTIONAL_COLLECTIVES_MODULE and "reduceOp" in caller.f_locals:
            return str(caller.f_locals["reduceOp"]).lower()
    return "sum" if is_reducers_call(callers[0]) else "unknown"


_call_script_method = _C.ScriptMethod.__call__  # as it is before the probe patches it


def sender_of(work: Any) -> int:
    return int(work._source_rank())


def ends_in_wait(op: str) -> bool:
    """Gloo builds these from an all-reduce, and their work copies the result out of it in `wait`."""
    return op == "reduce_scatter_tensor"


def is_settled(tensor: torch.Tensor) -> bool:
    """Whether no functional collective can still be writing it, for one whose start or end was not seen."""
    return not _C._distributed_c10d._get_work_registry_size()


def batch_start() -> Attribute:
    return _C._distributed_c10d.ProcessGroup, "_start_coalescing"


def batch_end() -> Attribute:
    return _C._distributed_c10d.ProcessGroup, "_end_coalescing"


def native_waiters() -> list[Attribute]:
    """DDP's ways to send buffers, shapes, the order of its buckets and a static graph's first gradients."""
    owners = {
        torch.distributed: ("_broadcast_coalesced", "_verify_params_across_processes"),
        _C._distributed_c10d.Reducer: ("_rebuild_buckets", "_delay_all_reduce"),
    }
    return [(owner, name) for owner, names in owners.items() for name in names if hasattr(owner, name)]


def in_gradient_hooks() -> bool:
    """Whether a parameter's gradient has just been accumulated, or the pass is at its very end."""
    node = _C._current_autograd_node()
    return backward_pass_id() >= 0 and (node is None or type(node).__name__ == "AccumulateGrad")


def is_reducers_call(frame: FrameType) -> bool:
    """Whether DDP's C++ started the collective whose kernel runs in this frame."""
    if not in_gradient_hooks():
        return False
    for caller, _ in traceback.walk_stack(frame.f_back):
        home, name = caller.f_globals.get("__name__", ""), caller.f_code.co_name
        if name != "__torch_dispatch__" and not home.startswith(("probe.", "torch._", "torch.utils._")):
            return name == "_engine_run_backward"
    return True  # on a device's thread


def is_nested_backward() -> bool:
    """From a callback at the end of a pass: whether a node of another pass started it."""
    return _C._current_autograd_node() is not None


def reduced_parameters(model: torch.nn.parallel.DistributedDataParallel) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model._module_parameters if parameter.requires_grad]


# ---- places to patch ----

MODULE_CALL: Attribute = (torch.nn.Module, "_call_impl")
ENGINE_RUN: Attribute = (torch.autograd, "_engine_run_backward")
REGISTER_NODE_HOOK: Attribute = (torch.autograd.Function, "_register_hook")  # C++ calls it, for any node
FOREACH_DEVICES: Attribute = (sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices")
SCRIPT_FUNCTION_CALL: Attribute = (_C.ScriptFunction, "__call__")
SCRIPT_METHOD_CALL: Attribute = (_C.ScriptMethod, "__call__")
SET_EVAL_FRAME: Attribute = (torch._dynamo.eval_frame, "_maybe_set_eval_frame")
# Where it can be, beneath `Function.apply`, so that it also serves an `apply` that was bound long ago.
APPLY_IS_NATIVE = isinstance(torch.autograd.Function.apply, types.BuiltinMethodType)
FUNCTION_APPLY: Attribute = (
    torch.autograd.Function if APPLY_IS_NATIVE else torch.autograd.function._SingleLevelFunction,
    "apply",
)
# These read or keep the functions that they find, so they must find torch's own.
COMPILERS: list[Attribute] = [
    (torch.jit._script, "_script_impl"),
    (torch.jit._trace, "_trace_impl"),
    (torch.nn.Module, "compile"),
]

# ---- TorchScript and torch.compile ----


def owns_script_method(module: Any, method: Any) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and hash(module._c) == hash(method.owner)


def without_compile_wrappers(path: str) -> str:
    """A module's path as it was before it, or any module around it, went through `torch.compile`."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod") if "_orig_mod" in path else path


def compiled_module_inside(module: torch.nn.Module) -> torch.nn.Module | None:
    return module._orig_mod if isinstance(module, torch._dynamo.eval_frame.OptimizedModule) else None


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    inner = compiled_module_inside(module)
    return module if inner is None else inner


def compiled_call(frame: FrameType) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The function and arguments of the `torch.compile` wrapper that runs in a frame."""
    if frame.f_code.co_name not in ("compile_wrapper", "_fn"):
        return None
    names = frame.f_locals
    return (names["fn"], names["args"], names["kwargs"]) if {"fn", "args", "kwargs"} <= set(names) else None


def with_compiled_result(frame: FrameType, receive: Callable[[Any], None]) -> None:
    """From the `finally` block of that wrapper: pass on its result before its caller has it. `...` if there is none."""
    failure = sys.exc_info()[2]
    if "result" in frame.f_code.co_varnames:
        receive(frame.f_locals.get("result", ...))
    elif failure is not None and failure.tb_frame is frame:
        receive(...)
    else:
        _watch_return(frame, receive)  # older releases keep the result in no variable


def _watch_return(frame: FrameType, receive: Callable[[Any], None]) -> None:
    """Borrows, for the frame's last few lines, whichever of Python's two hooks no profiler or debugger holds."""
    install: Callable[[Any], None] = sys.setprofile if sys.getprofile() is None else sys.settrace

    def notice(current: FrameType, event: str, result: Any) -> None:
        if current is frame and event == "return":
            install(None)
            receive(result)

    if install is sys.settrace:
        if sys.gettrace() is not None:
            receive(...)
            return
        frame.f_trace = notice
    install(notice)


def in_cudagraph_trees() -> bool:
    """Whether this call comes from code that was compiled with mode "reduce-overhead".

    While that warms up, new tensors go into its graphs' memory pool, and it raises if one of them outlives the call.
    """
    homes = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return "torch._inductor.cudagraph_trees" in homes


def never_compile(function: Callable[..., Any]) -> None:
    torch._dynamo.eval_frame.skip_code(function.__code__)


def hidden_from_dynamo(function: _Function) -> _Function:
    """Also all that it calls. For hooks, which run wherever a compiled function calls `backward`."""
    frames = _C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # torch 2.6
        return _with_dynamo_off(function)
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _with_dynamo_off(function: _Function) -> _Function:
    """Unlike with `torch.compiler.disable`, compiled autograd can still trace it, and so it knows to do nothing."""
    set_eval_frame = _C._dynamo.eval_frame.set_eval_frame

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        previous = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(previous)

    never_compile(run)
    return cast(_Function, run)


# ---- the graphs that Dynamo hands to a backend ----

_variables = torch._dynamo.variables
FRAME_COMPILE: Attribute = (torch._dynamo.convert_frame, "_compile")
GRAPH_COMPILE: Attribute = (torch._dynamo.output_graph.OutputGraph, "call_user_compiler")
TRACED_MODULE_CALL: Attribute = (_variables.UnspecializedNNModuleVariable, "call_function")
MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__


class Untraced:
    """Stands for a value that a traced graph does not show."""


def graph_count() -> int:
    """Moves whenever a backend has compiled a graph."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def forget_compiled_code() -> None:
    """Each function is compiled again at its next call. Dynamo still knows which of its sizes have varied."""
    if torch._dynamo.eval_frame._stance.stance != "default":
        return  # the program has forbidden that
    frames = torch._dynamo.convert_frame
    with frames.compile_lock:
        for reference in frames.input_codes.seen + frames.output_codes.seen:
            if (code := reference()) is not None:
                _C._dynamo.eval_frame.reset_code(code)


def traced_module(variable: Any) -> tuple[torch.nn.Module, str | None]:
    """The module, and how the compiled frame reaches it: an expression over its locals `L` and its globals `G`."""
    name = None if variable.source is None else variable.source.name
    return variable.value, name() if callable(name) else name


def traced_value(translator: Any, variable: Any) -> Any:
    """What one of Dynamo's variables stands for, with a node for each tensor. It adds no guard and no graph input."""
    if not variable.is_realized():
        return Untraced()
    variable = variable.realize()
    if isinstance(variable, _variables.TensorVariable):
        proxy = variable.as_proxy()
        return translator.output.current_tracer.lifted_freevars.get(proxy, proxy).node
    if isinstance(variable, _variables.ConstantVariable):
        return variable.value
    if isinstance(variable, _variables.ConstDictVariable):
        items = {key.vt: value for key, value in variable.items.items()}
        named = {traced_value(translator, key): value for key, value in items.items() if key.is_python_constant()}
        return {key: traced_value(translator, value) for key, value in named.items()}
    if isinstance(variable, _variables.ListVariable | _variables.TupleVariable):
        values = [traced_value(translator, item) for item in variable.items]
        return values if isinstance(variable, _variables.ListVariable) else tuple(values)
    for holder in ("_base_vt", "_dict_vt", "_tuple_vt"):  # of a subclass of dict or tuple, by release
        if (contents := vars(variable).get(holder)) is not None:
            return traced_value(translator, contents)
    if dataclasses.is_dataclass(getattr(variable, "value", None)):
        fields = translator.output.side_effects.store_attr_mutations.get(variable, {})
        return {name: traced_value(translator, value) for name, value in fields.items()} or Untraced()
    return Untraced()


def traced_frames(translator: Any) -> list[tuple[str, int, str]]:
    """The file, line and function of each frame that is being traced, outermost first."""
    frames = []
    while translator is not None:
        frames.append((translator.f_code.co_filename, translator.lineno, translator.f_code.co_name))
        translator = getattr(translator, "parent", None)
    return frames[::-1]


def end_of_trace(translator: Any) -> tuple[torch.fx.Graph, torch.fx.Node | None]:
    """The graph that is being traced into, and its last node so far."""
    graph = translator.output.current_tracer.graph
    return graph, next(iter(reversed(graph.nodes)), None)


def surviving_node(node: torch.fx.Node | None) -> torch.fx.Node | None:
    """The node itself, or the one that stood before it if it has been erased. None for the start of a graph."""
    while node is not None and node._erased:
        node = node._prev
    return None if node is None or node.op in ("root", "placeholder") else node


def traced_code(output_graph: Any) -> types.CodeType:
    return cast(types.CodeType, output_graph.root_tx.f_code)


def is_checkpoint(node: torch.fx.Node) -> bool:
    """Its first argument is the graph of the checkpointed function, and the others are that graph's inputs."""
    return getattr(node.target, "__name__", "") in ("tag_activation_checkpoint", "wrap_activation_checkpoint")


@contextlib.contextmanager
def compiling_another_graph(output_graph: Any) -> Iterator[None]:
    """Keeps it apart from the program's graph, whose backward pass is compiled later from what the context holds."""
    compiler = output_graph.compiler_fn
    output_graph.compiler_fn = getattr(getattr(compiler, "__self__", None), "backend_compile_fn", compiler)  # DDP's
    context = copy.copy(torch._guards.TracingContext.get())
    context.ddp_optimizer_ctx = None  # it counts the backward passes of the parts into which DDP has split that graph
    try:
        with torch._guards.tracing(context):
            yield
    finally:
        output_graph.compiler_fn = compiler


def keep_calls(op: Any) -> None:
    """A compiler then does not drop the calls of an op that returns nothing."""
    effects = torch._higher_order_ops.effects
    effects._register_effectful_op(op, effects._EffectType.ORDERED)


def will_run(node: Node) -> bool:
    """From a hook: whether this backward pass comes to a node."""
    return bool(_C._will_engine_execute_node(node))


def keeps_graph() -> bool:
    """From a hook: whether this backward pass was given `retain_graph`."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def has_saved_tensor_hooks() -> bool:
    top = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
    return bool(top(True)) if top else bool(_C._autograd._saved_tensors_hooks_is_enabled())


def input_name(placeholder: torch.fx.Node) -> str:
    """As the program would write it, such as "layers.0.weight"."""
    name = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", placeholder.name)
    name = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", name() if callable(name) else name)
    return re.sub(r"^(self|fn|args\[0\])\.", "", re.sub(r"\b[LG]\['([^']*)'\]", r"\1", name))
