"""Writes a pair of very long statistics dumps by repeating a real step, since recording one would take minutes."""

import numpy as np

from probe.store.folders import step_path
from probe.store.reader import StepReader
from probe.store.schema import NONE, Status
from probe.store.writer import StepFile, step_layout


def repeat_step(source, folder, records, *, extra_calls=0):
    """Each copy gets its own calls, tensors and summaries. `extra_calls` copies more come first, as a warm-up."""
    reader = StepReader(step_path(source, 0, 0))
    tables = {name: reader.table(name) for name in ("text", "strings", "summaries", "tensors", "records")}
    with reader.opened() as original:
        file = StepFile(step_path(folder, 0, 0), original["header"][:].tobytes(), step_layout())
    file.append("text", tables["text"])
    file.append("strings", tables["strings"])
    sizes = {"call": int(tables["records"]["call"].max()) + 1, "row": len(tables["tensors"])}
    for position, copy in enumerate(range(-extra_calls, -(-records // len(tables["records"])))):
        summaries, tensors, rows = (tables[name].copy() for name in ("summaries", "tensors", "records"))
        random = np.random.default_rng(abs(2 * copy + (copy < 0)))
        summaries["digest"] *= random.integers(2**62, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
        summaries["sketch"] *= random.choice([-1, 1], summaries["sketch"].shape[1]).astype(np.float32)
        shifts = [
            (tensors, ("summary",), len(summaries)),
            (tensors, ("origin",), sizes["row"]),
            (rows, ("call", "parent"), sizes["call"]),
            (rows, ("first_input", "first_output", "end"), sizes["row"]),
        ]
        for table, columns, size in shifts:
            for column in columns:
                table[column] += np.where(table[column] == NONE, 0, position * size).astype(np.int32)
        for name, table in (("summaries", summaries), ("tensors", tensors), ("records", rows)):
            file.append(name, table)
    file.finish(Status.COMPLETE)
    return folder
