"""The README's first commands from Python: records a step twice, once with a faulty kernel, and compares the two."""

import contextlib
import sys
import tempfile
from pathlib import Path

from train import FAULTS, FaultyDevice, Transformer, loss_on_a_batch

from probe import PrecisionDebugger, compare_dumps, seed_all

with tempfile.TemporaryDirectory() as folder:
    target, golden = Path(folder, "target"), Path(folder, "golden")
    for path, device in ((golden, contextlib.nullcontext()), (target, FaultyDevice(*FAULTS["gelu"]))):
        seed_all(0)
        model = Transformer()
        with PrecisionDebugger(dump_path=path).record(model), device:
            loss_on_a_batch(model).backward()
    result = compare_dumps(target, golden)
print(result)
sys.exit(result.verdict != "diverged")
