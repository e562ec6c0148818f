"""Gives gloo the batches of NCCL and HCCL: one work for all calls, and the calls' own works are never waited for."""

import functools
import threading

import torch
import torch.distributed as dist

_CALLS = (
    "send",
    "recv",
    "allreduce_coalesced",
    "allgather_into_tensor_coalesced",
    "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced",
    "reduce_scatter_single_coalesced",
)
_native_wait = dist.Work.wait  # the backend waits in C++, where the probe cannot notice
_batches = {}  # by process group: the works so far


def one_work(works, finish=lambda: None):
    """A work of torch's own class, which ends after these and `finish`."""
    future = torch.futures.Future()

    def complete():
        try:
            for work in works:
                _native_wait(work)
            finish()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result([])

    threading.Thread(target=complete, daemon=True).start()
    return torch._C._distributed_c10d._create_work_from_future(future)


@functools.cache
def install():
    """It cannot be undone, so call it only in a rank's own process, while nothing is recorded."""
    group_class = dist.ProcessGroup
    group_class._start_coalescing = lambda group, device: _batches.__setitem__(group, [])
    group_class._end_coalescing = lambda group, device: one_work(_batches.pop(group))
    for name in _CALLS:
        if hasattr(group_class, name):
            setattr(group_class, name, _joining_the_batch(getattr(group_class, name)))


def _joining_the_batch(method):
    def call(group, *args):
        work = method(group, *args)
        if group not in _batches:
            return work
        _batches[group].append(work)
        return None

    return call
