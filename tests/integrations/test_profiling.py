"""The `profiling` option, on torch's profiler and on one with the signatures of torch_npu's."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from probe import ProbeError
from probe.integrations.session import Session
from tests.integrations.contract import SHORT_SCHEDULE, layers, loss_of


def train(profiling, steps):
    session, model = Session(None, None, profiling, None), layers()
    session.begin(model, [])
    for step in range(steps):
        session.begin_step(step)
        loss_of(model, torch.ones(step + 1, 8))
        session.end_step()
    session.end()


def events(folder):
    return [json.loads(path.read_text())["traceEvents"] for path in sorted(folder.glob("*.json"))]


@pytest.mark.parametrize("level", [0, 1, 2])
def test_each_level_adds_its_detail(tmp_path, level):
    train({"path": tmp_path, "level": level, **SHORT_SCHEDULE}, 3)
    (trace,) = events(tmp_path)
    (gelu,) = (event for event in trace if event["name"] == "aten::gelu")
    assert gelu["args"].get("Input Dims", [None])[0] == ([2, 32] if level else None)
    assert any(event.get("cat") == "python_function" for event in trace) == (level == 2)
    assert any(event["name"] == "[memory]" for event in trace) == (level == 2)


@pytest.mark.parametrize(
    ("schedule", "profiled"),
    [(None, [[22]]), ((1, 2, 3, 2, 4), [[7, 8, 9], [13, 14, 15]])],
    ids=["default", "five numbers"],
)
def test_the_schedule_picks_the_steps(tmp_path, caplog, schedule, profiled):
    train({"path": tmp_path, "level": 1, "schedule": schedule}, 25)
    sizes = [[e["args"]["Input Dims"][0][0] for e in trace if e["name"] == "aten::gelu"] for trace in events(tmp_path)]
    assert [[size - 1 for size in trace] for trace in sizes] == profiled
    assert "nothing was profiled" not in caplog.text


def test_a_run_that_is_too_short_for_its_schedule_says_so(tmp_path, caplog):
    train(tmp_path, 5)
    assert not events(tmp_path) and "lets 22 steps pass, and training ended after 5" in caplog.text


@pytest.mark.parametrize("level", [0, 1, 2])
def test_an_npu_gets_its_own_profiler_with_warmup_and_active_in_their_places(tmp_path, monkeypatch, level):
    def schedule(wait, active, warmup=0, repeat=0, skip_first=0, skip_first_wait=0):
        return wait, active, warmup, repeat, skip_first

    profiler = SimpleNamespace(
        ProfilerActivity=SimpleNamespace(CPU="CPU", NPU="NPU"),
        ProfilerLevel=SimpleNamespace(Level0="Level0", Level1="Level1"),
        _ExperimentalConfig=lambda *, profiler_level: profiler_level,
        tensorboard_trace_handler=lambda dir_name=None, worker_name=None: dir_name,
        schedule=schedule,
        profile=mock.Mock(),
    )
    npu = SimpleNamespace(is_available=lambda: True)
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(profiler=profiler, npu=npu))
    (tmp_path / "link").symlink_to(tmp_path)
    train({"path": tmp_path / "link", "level": level, "schedule": {"warmup": 2, "active": 3}}, 2)
    profiler.profile.assert_called_once_with(
        activities=["CPU", "NPU"] if level else ["NPU"],
        schedule=(1, 3, 2, 1, 20),
        on_trace_ready=str(tmp_path.resolve()),
        record_shapes=level >= 1,
        with_stack=level == 2,
        profile_memory=level == 2,
        experimental_config="Level1" if level else "Level0",
    )
    assert [name for name, *_ in profiler.profile.return_value.method_calls] == ["start", "step", "step", "stop"]


REFUSED = {
    "no dict": (True, "must be a folder, or a dict"),
    "unknown key": ({"levle": 1}, "Did you mean 'level'"),
    "negative level": ({"level": -1}, "no level -1"),
    "level as a flag": ({"level": True}, "no level True"),
    "unknown key in the schedule": ({"schedule": {"warm_up": 1}}, "Did you mean 'warmup'"),
    "short schedule": ({"schedule": (1, 1, 1)}, "five numbers"),
    "never active": ({"active": 0}, "'active' must be a whole number from 1"),
    "given twice": ({"wait": 1, "schedule": {"wait": 2}}, "both in its schedule and beside it"),
    "a file as the path": ({"path": __file__}, "not a writable folder"),
}


@pytest.mark.parametrize(("option", "message"), REFUSED.values(), ids=REFUSED)
def test_what_makes_no_sense_is_refused(option, message):
    with pytest.raises(ProbeError, match=message):
        Session(None, None, option, None)
