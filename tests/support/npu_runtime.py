"""The simulated NPU's runtime, and `torch.npu` on top of it. It has the habits of torch_npu's, by that one's source:

- A failed launch is raised once, to whoever next launches or waits. Later launches are dropped in silence
  (csrc/core/npu/NPUQueue.cpp).
- Hashing a stream waits for the task queue (npu/streams.py, csrc/npu/Stream.cpp).
- Each thread starts on card 0, and a call about the current card opens a context there (NPUFunctions.cpp).
- While a graph is captured, its stream's launches are kept and not run, and a wait in any thread is an error
  (npu/graphs.py, in the default mode "global").
- A `non_blocking` copy into pinned memory lands later (csrc/aten/common/CopyKernel.cpp).
- Convolutions round float32 operands to HF32 unless told not to (npu/npu_config.py).
"""

import collections
import contextlib
import enum
import itertools
import threading
import types
from dataclasses import dataclass, field

import torch

from tests.support import npu_backend

QUEUE_ERROR = "The Inner error is reported as above. The process exits for this inner error, and {}."


@dataclass
class State:
    failure: Exception | None = None  # of a launch, until someone is told
    is_dead: bool = False
    graph: "NPUGraph | None" = None  # being captured
    landing_seconds: float | None = 0.02  # of a copy that nobody waits for; None: never
    copies: dict = field(default_factory=lambda: collections.defaultdict(list))  # under way, by card and stream
    waits: int = 0
    contexts: set = field(default_factory=set)  # the cards that have one
    callers: set = field(default_factory=set)  # the names of the threads that have made a call
    memory_limit: int = 64 << 30
    peak_memory: int = 0
    saturates: bool = False
    overflow_flag: bool = False  # of the whole device; in saturation mode, a loss scaler reads it
    options: dict = field(default_factory=dict)


state = State()
MEMORY = collections.Counter()  # bytes "in use", on both cards together
_landing = threading.RLock()
_stream_ids = itertools.count(1)


def reset():
    vars(state).update(vars(State(peak_memory=MEMORY["in use"])))
    npu_backend.library().set_card(0)
    torch.npu.conv.allow_hf32, torch.npu.matmul.allow_hf32, torch.npu.matmul.cube_math_type = True, False, None


def fail_launch(kernel="the current working operator name is aclnnAdd", kind=RuntimeError):
    """As if a kernel that is still in the queue had failed."""
    state.failure = kind(QUEUE_ERROR.format(kernel))


def touch(card):
    state.contexts.add(card)
    state.callers.add(threading.current_thread().name)


def enqueue(card):
    """Returns whether the launch runs now."""
    touch(card)
    if (failure := state.failure) is not None:
        state.failure, state.is_dead = None, True
        raise failure
    return not state.is_dead and not is_captured(card)


def is_captured(card):
    return state.graph is not None and state.graph.stream == stream_key(card)


def wait(card, stream=None):
    """For one stream, or for all of the card's."""
    state.waits += 1
    if state.graph is not None:
        state.graph.is_broken = True
        raise RuntimeError("operation not permitted when a stream is capturing")
    enqueue(card)
    with _landing:  # a timer may have taken copies that it has not finished
        for key in [key for key in state.copies if key[0] == card and stream in (None, key[1])]:
            _land(key)


def copy_later(card, land):
    key = stream_key(card)
    with _landing:
        state.copies[key].append(land)
    if state.landing_seconds is not None:
        timer = threading.Timer(state.landing_seconds, _land, [key])
        timer.daemon = True
        timer.start()


def _land(key):
    with _landing, torch._C.DisableTorchFunction():
        for land in state.copies.pop(key, []):
            land()


def stream_key(card):
    return card, npu_backend.library().current_stream(card)


def card_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return npu_backend.library().current_card() if index is None else index


def set_device(device):
    npu_backend.library().set_card(card := card_of(device))
    touch(card)


@contextlib.contextmanager
def on_device(device):
    """Going back opens no context."""
    before = card_of(None)
    set_device(device)
    try:
        yield
    finally:
        npu_backend.library().set_card(before)


class Stream:
    def __init__(self, device=None, stream_id=None):
        self.device_index = card_of(device)
        self.stream_id = next(_stream_ids) if stream_id is None else stream_id
        touch(self.device_index)

    def __eq__(self, other):
        return vars(self) == vars(other)

    def __hash__(self):
        state.waits += 1
        enqueue(self.device_index)
        return self.stream_id

    def synchronize(self):
        wait(self.device_index, self.stream_id)

    def wait_stream(self, other):
        """Kernels have always finished."""


def current_stream(device=None):
    return Stream(*stream_key(card_of(device)))


def set_stream(stream):
    set_device(stream.device_index)
    npu_backend.library().set_stream(stream.device_index, stream.stream_id)


@contextlib.contextmanager
def on_stream(stream):
    """It asks about the current card, and goes back to that card."""
    before, on_its_card = current_stream(), current_stream(stream.device_index)
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(on_its_card)
        set_stream(before)


class NPUGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.stream, self.launches, self.is_broken = stream_key(card_of(None)), [], False
        state.graph = self

    def capture_end(self):
        state.graph = None
        if self.is_broken:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        if enqueue(self.stream[0]):
            with torch._C.DisableTorchFunction(), torch.no_grad():
                for launch in self.launches:
                    launch()


@contextlib.contextmanager
def capturing(graph):
    wait(card_of(None))
    with on_stream(Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


CubeMathType = enum.IntEnum("CubeMathType", "KEEP_DTYPE ALLOW_FP32_DOWN_PRECISION USE_FP16 USE_HF32", start=0)


def device_module():
    m = types.ModuleType("torch.npu")
    m.is_available = m.is_initialized = m.is_jit_compile_false = lambda: True
    m._is_in_bad_fork = lambda: False
    m.device_count = lambda: 2
    m.current_device = lambda: card_of(None)
    m.set_device, m.device, m.synchronize = set_device, on_device, lambda device=None: wait(card_of(device))
    m.Stream, m.current_stream, m.set_stream, m.stream = Stream, current_stream, set_stream, on_stream
    m.NPUGraph, m.graph, m.is_current_stream_capturing = NPUGraph, capturing, lambda: is_captured(card_of(None))
    m.manual_seed = m.manual_seed_all = lambda _: None
    m.get_rng_state = lambda device=None: torch.get_rng_state()
    m.set_rng_state = lambda rng_state, device=None: torch.set_rng_state(rng_state)
    m.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    m.mem_get_info = lambda device=None: (state.memory_limit - MEMORY["in use"], state.memory_limit)
    m.memory_reserved = lambda device=None: max(MEMORY["in use"], 512) if card_of(device) in state.contexts else 0
    m.max_memory_allocated = lambda device=None: state.peak_memory
    m.get_device_name = lambda device=None: "Ascend910B4"
    m.conv = types.SimpleNamespace(allow_hf32=True)
    m.matmul, m.CubeMathType = types.SimpleNamespace(allow_hf32=False, cube_math_type=None), CubeMathType
    m.set_option = lambda options: state.options.update(options)
    m.utils = types.SimpleNamespace(
        is_support_inf_nan=lambda: not state.saturates,
        get_cann_version=lambda module="CANN": "8.5.0",
        get_soc_version=lambda: 224,
    )
    return m
