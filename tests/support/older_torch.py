"""What older releases of torch lack on a CPU, although they have it on an accelerator."""

import functools
import types

import torch
from torch.nn.attention import SDPBackend

from probe.torch_internals import override_kernels, schemas_named

HAS_LIST_REDUCE_SCATTER = torch.__version__ >= "2.8"  # in gloo
_GLOO_REFUSALS = ("Cannot use ReduceOp.AVG with Gloo", "ProcessGroupGloo does not support reduce_scatter")
_ways_back = []  # a kernel vanishes with its way back
_groups = []


def lack_behind(failure):
    """The reason to skip, if this traceback ends in gloo's refusal of what later releases can do."""
    refusal = next((text for text in _GLOO_REFUSALS if failure.rstrip().endswith(text)), None)
    return f"torch {torch.__version__}: {refusal}" if refusal and torch.__version__ < "2.13" else None


def fuses_grouped_attention():
    query, key = torch.ones(1, 4, 8, 16), torch.ones(1, 2, 8, 16)
    return torch._fused_sdp_choice(query, key, key, enable_gqa=True) == int(SDPBackend.FLASH_ATTENTION)


def allow_fsdp_on_cpu():
    """Gives FSDP2 three things that it has on an accelerator."""
    if hasattr(torch.cpu.Stream, "record_event"):
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    torch.cpu.Stream.record_event = lambda *_: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda *_: None
    # An average, which gloo cannot take. For float16, FSDP2 sums and divides by itself.
    factors = functools.partial(_fsdp_collectives._get_gradient_divide_factors, reduce_dtype=torch.float16)
    _fsdp_collectives._get_gradient_divide_factors = lambda shards, replicas, *_: factors(shards, replicas)
    _ways_back.append(override_kernels(*schemas_named("fsdp::split_with_sizes_copy"), ["CPU"], _split_unversioned))


def allow_pipelines_on_gloo():
    """Up to 2.7, torch keeps only the last work of a batch. NCCL gives just one, but gloo drops the rest and hangs."""
    if torch.__version__ >= "2.8":
        return
    from torch.distributed.pipelining import schedules

    def batch(ops, desc=None):
        works = torch.distributed.batch_isend_irecv(ops) if ops else []
        return types.SimpleNamespace(wait=lambda: [work.wait() for work in works]) if works else None

    schedules._batch_p2p = batch


def keep_groups_alive():
    """Up to 2.7 at least, a gloo group that is freed holds the GIL and waits for its thread, which may need the GIL."""
    if torch.__version__ < "2.10":
        _groups.extend(torch.distributed.distributed_c10d._world.pg_map)


def _split_unversioned(whole, sizes, dim=0, *, out):
    """Gathering a parameter again must not count as a change to it."""
    torch.split_with_sizes_copy(whole, sizes, dim, out=[tensor.data for tensor in out])
