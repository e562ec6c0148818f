import dataclasses
import functools

import pytest

from tests.analysis.compare.shards.jobs import Job
from tests.support.ranks import launch

ON_TWO = [
    *(Job(style) for style in ("ddp", "fsdp")),
    Job("ddp", "gelu"),
    Job("fsdp", "gelu", task="tensor", steps=1),
    *(Job(style, fault, steps=1) for style in ("by_hand", "dtensor") for fault in (None, "gelu")),
    *(Job(style, dtype="bfloat16", steps=1 + (style == "fsdp")) for style in ("ddp", "by_hand", "dtensor", "fsdp")),
    Job("averaged"),
    *(Job("averaged", fault, steps=1) for fault in ("sum", "lossy_link", "no_averaging", "gelu_backward")),
    Job("by_hand", "no_reduce", task="tensor", steps=1),
    Job("by_hand", "no_reduce_backward", steps=1),
    *(Job(style, dtype=dtype, steps=1) for style in ("experts", "schedule") for dtype in ("float32", "bfloat16")),
    Job("schedule", "gelu", steps=1),
    *(Job(style, "down", task="tensor", steps=1) for style in ("by_hand", "dtensor")),
    *(Job("ddp", fault, level="L0", steps=1) for fault in (None, "gelu")),
    Job("ddp", "summing_hook", steps=1),
]
ON_FOUR = [
    *(Job(style, fault, steps=1, faulty_rank=3) for style in ("two_d", "hybrid") for fault in (None, "gelu")),
    *(Job("pipeline", fault, steps=1) for fault in (None, "gelu", "gelu_backward")),
    Job("pipeline", dtype="bfloat16", steps=1),
]


@pytest.fixture(scope="session")
def dump(tmp_path_factory):
    """The folder of one of the jobs above. Each number of ranks is forked once, when it is first needed."""

    @functools.cache
    def launched(size):
        return launch(tmp_path_factory, size, {job: job for job in (ON_TWO if size == 2 else ON_FOUR)}, forked=True)

    def find(style, fault=None, **more):
        wanted = {"style": style, "fault": fault, "dtype": "float32", "level": "mix"} | more
        job = next(job for job in (*ON_TWO, *ON_FOUR) if wanted.items() <= dataclasses.asdict(job).items())
        return launched(2 if job in ON_TWO else 4)[job].folder

    return find


@pytest.fixture(scope="session")
def single(tmp_path_factory):
    @functools.cache
    def record(task="tensor", level="mix"):
        Job(task=task, level=level)(folder := tmp_path_factory.mktemp("single"))
        return folder

    return record
