import itertools

import pytest
import torch

from probe import PrecisionDebugger
from tests.analysis.compare.tokens.programs import Trainer, one_batch, sequences

ROWS = sequences(9, 7, 10)


@pytest.fixture(scope="session")
def record(tmp_path_factory):
    """Records `feed(model, rows)`. With `steps`, each call of the model has a step of its own."""
    folder, numbers = tmp_path_factory.mktemp("tokens"), itertools.count()

    def record(feed, model=None, rows=ROWS, *, steps=False, grad=False, **config):
        path, model = folder / f"run{next(numbers)}", model or Trainer()
        debugger = PrecisionDebugger(dump_path=path, **{"task": "tokens", **config})
        with torch.set_grad_enabled(grad):
            debugger.start(model)
            for _ in feed(model, rows):
                if steps:
                    debugger.step()
                    debugger.start(model)
            debugger.step()
        return path

    return record


@pytest.fixture(scope="session")
def golden(record):
    return record(one_batch)
