"""Runs the Triton kernel on CPU tensors. It needs a process of its own, with TRITON_INTERPRET set early."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from probe import devices
from probe.summary import device


@functools.cache
def interpreter():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        pool.submit(int).result()  # which starts the process
    return pool


def summarise(make_tensors, *, programs=3, kernel=None, **options):
    """Returns the results, the notes, and how many tensors the kernel took."""
    from probe.summary import triton_kernel, triton_reducer

    results, notes, real_add = {}, [], triton_reducer.TritonReducer.add
    device._triton_failures.clear()
    with (
        mock.patch.object(devices.named("cpu"), "triton_programs", lambda card: programs),
        mock.patch.object(triton_reducer.TritonReducer, "add", autospec=True, side_effect=real_add) as add,
        mock.patch.object(triton_reducer, "_TABLE_ROWS", 7),
        mock.patch.object(
            triton_kernel, "summarise", kernel(triton_kernel.summarise) if kernel else triton_kernel.summarise
        ),
    ):
        summariser, tensors = device.DeviceSummariser(notes.append, notes.append), make_tensors()
        for index, tensor in enumerate(tensors):
            summariser.submit(tensor, functools.partial(results.__setitem__, index), **options)
        summariser.drain()
        summariser.close()
    taken = sum(any(call.args[1] is tensor for call in add.call_args_list) for tensor in tensors)
    return [results[index] for index in range(len(tensors))], notes, taken
