"""Ends a training whose loop offers no way out in the middle of an epoch."""

import atexit
from typing import NoReturn

import torch.distributed as dist


def exit_together() -> NoReturn:
    """With status 0, once every rank has written its files."""
    if dist.is_available() and dist.is_initialized():
        dist.barrier()
        atexit.register(_leave_the_group)  # not now, since the program's own `finally` may do so
    raise SystemExit(0)


def _leave_the_group() -> None:
    """A group whose threads outlive the interpreter can abort the process."""
    if dist.is_initialized():
        dist.destroy_process_group()
