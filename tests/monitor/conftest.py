import sys

import pytest


@pytest.fixture(autouse=True)
def _monitor_never_fails(request, caplog):
    """A monitor only logs its own errors, which a test would otherwise miss."""
    yield
    if (trainer := sys.modules.get("probe.monitor.trainer")) is not None:
        trainer._close_all()
    failures = [record.message for record in caplog.get_records("call") if "monitor failed" in record.message]
    assert not failures or "expects_failure" in request.fixturenames, failures


@pytest.fixture
def expects_failure():
    pass
