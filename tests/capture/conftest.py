import functools
import itertools

import pytest

from tests.support import observing


def _in_new_folders(function, tmp_path):
    numbers = itertools.count()
    return functools.wraps(function)(
        lambda *a, **k: function(tmp_path / f"{function.__name__}{next(numbers)}", *a, **k)
    )


@pytest.fixture
def observe(tmp_path):
    return _in_new_folders(observing.observe, tmp_path)


@pytest.fixture
def record(tmp_path):
    return _in_new_folders(observing.record, tmp_path)
