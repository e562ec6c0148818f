"""`torch.distributed.pipelining` learns its shapes by running each stage once on uninitialised memory."""

import re

import numpy as np

from probe.analysis.dataflow import Dataflow
from probe.records import Array

_DRY_RUN = re.compile(r"distributed[/\\]pipelining[/\\]\w+\.py:\d+ in _(initialize_\w*stages?|\w+_inference)$")


def rows_of_dry_runs(flow: Dataflow) -> Array:
    stacks = np.unique(flow.records["stack"]).tolist()
    dry = [stack for stack in stacks if any(map(_DRY_RUN.search, flow.trace.stack(stack).frames))]
    found: Array = np.append(np.isin(flow.records["stack"], dry), False)[flow.owner]
    return found
