"""The probe leaves a device's errors, graphs, cards and copies to the program. All on the simulated NPU."""

import contextlib
import itertools
import threading
import time
from unittest import mock

import pytest
import torch

from probe import PrecisionDebugger, compare_dumps, open_dump
from tests.capture.models import Mlp
from tests.devices.runs import missing
from tests.monitor.outputs import ALL, monitor, rows
from tests.support import fake_npu, npu_runtime
from tests.support.npu_runtime import MEMORY, state
from tests.support.observing import Recording, record
from tests.support.on_npu import on_npu


def train(model, optimizer, x):
    model(x).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def trainable(card="npu"):
    model = Mlp().to(card)
    return model, torch.optim.SGD(model.parameters(), 1e-4, foreach=False), torch.randn(1500, 4).to(card)


@contextlib.contextmanager
def observer(kind, folder, model, optimizer):
    if kind == "monitor":
        with monitor(folder, *ALL).start(model, optimizer):
            yield
    else:
        with PrecisionDebugger(dump_path=folder, task=kind).record(model):
            yield


OBSERVERS = ["statistics", "tensor", "overflow_check", "monitor"]


# ---- errors ----


@contextlib.contextmanager
def failing_at(number, fail):
    """Calls `fail` just before the launch or wait of that number, whoever makes it. Yields a list of the calls."""
    calls, enqueue = [], npu_runtime.enqueue

    def counted(card):
        calls.append(card)
        if len(calls) == number:
            fail()
        return enqueue(card)

    with mock.patch.object(npu_runtime, "enqueue", counted):
        yield calls


def fail_with_any_words():
    state.failure = RuntimeError("aclnnAdd went wrong")


FAILURES = {
    "the vendor's words": npu_runtime.fail_launch,
    "out of memory": lambda: npu_runtime.fail_launch("aclnnAdd is out of memory", torch.OutOfMemoryError),
    "other words": fail_with_any_words,
}


@pytest.mark.parametrize(
    ("kind", "failure"),
    [("statistics", "the vendor's words"), ("tensor", "out of memory"), *((kind, "other words") for kind in OBSERVERS)],
)
@on_npu
@mock.patch("probe.run._STUCK_DEVICE_SECONDS", 0.01)
@mock.patch("probe.summary.torch_reducer.BUFFER_TILES", 32)
@mock.patch("probe.summary.transfers.OUTBOX_BYTES", 1 << 18)
def test_a_failed_launch_reaches_the_program_whoever_meets_it_first(tmp_path, kind, failure):
    def run(number):
        """Returns the number of launches and waits, and the error that reached the program."""
        npu_runtime.reset()
        model, optimizer, x = trainable()
        with failing_at(number, FAILURES[failure]) as calls:
            try:
                with observer(kind, tmp_path / str(number), model, optimizer):
                    train(model, optimizer, x)
            except RuntimeError as error:
                return len(calls), str(error)
        return len(calls), ""

    count, error = run(0)
    assert count > 25 and not error
    for number in {*range(1, count, count // 25), *range(count - 3, count + 1)}:
        reached, error = run(number)
        # The probe waits only for a copy that has not landed, so a run may end before the call of this number.
        assert "aclnnAdd" in error if reached >= number else not error, (number, reached, count)
        assert not torch._C._len_torch_function_stack()


@on_npu
def test_what_a_failed_queue_drops_is_not_recorded_as_data(tmp_path):
    x = torch.ones(5000).npu()
    with PrecisionDebugger(dump_path=tmp_path / "dump").record():
        x.neg()
        npu_runtime.fail_launch()
        with pytest.raises(RuntimeError, match="Inner error"):
            x.exp()
        x.sin()
    recording = Recording(tmp_path / "dump")
    assert "a launch failed on the device" in recording.notes[0]
    assert recording["Tensor.sin.0.forward"].outputs["0"].missing
    assert compare_dumps(recording.folder, recording.folder).verdict == "inconclusive"


@on_npu
def test_a_module_whose_inputs_met_the_error_leaves_the_recorder_in_order(tmp_path):
    model, _, x = trainable()
    with PrecisionDebugger(dump_path=tmp_path / "dump").record(model):
        npu_runtime.fail_launch()
        with pytest.raises(RuntimeError, match="Inner error"):
            model(x)
        state.is_dead = False
        x.neg()
    assert [(one.name, one.module) for one in Recording(tmp_path / "dump").records] == [("Tensor.neg.0.forward", "")]


@pytest.mark.parametrize("words", ["CUDA error: device-side assert triggered", "UCE ERROR, [ERROR] ERR00100"])
@on_npu
def test_an_error_that_stays_is_not_taken_for_the_probes_own(tmp_path, words):
    x = torch.ones(50).npu()
    with contextlib.ExitStack() as broken, pytest.raises(RuntimeError, match=words[:9]):  # noqa: SIM117
        with PrecisionDebugger(dump_path=tmp_path).record():
            x.neg()
            broken.enter_context(mock.patch.object(npu_runtime, "enqueue", side_effect=RuntimeError(words)))
    assert not Recording(tmp_path).errors


# ---- threads and cards ----


@pytest.mark.parametrize("kind", OBSERVERS)
@on_npu
def test_only_the_programs_threads_call_the_device_and_only_on_its_card(tmp_path, kind):
    torch.npu.set_device(1)
    state.contexts.clear()
    model, optimizer, x = trainable("npu:1")
    with observer(kind, tmp_path, model, optimizer):
        with torch.npu.stream(torch.npu.Stream()):
            train(model, optimizer, x)
        train(model, optimizer, x)
        time.sleep(0.6)
    assert state.contexts == {1}
    assert not [name for name in state.callers if name.startswith("probe")]


@on_npu
def test_a_program_that_never_sets_its_card_gets_no_context_on_card_0(tmp_path):
    model, optimizer, x = trainable("npu:1")
    recording = record(tmp_path, lambda model: train(model, optimizer, x), model, task="statistics")
    assert state.contexts == {1} and not missing(recording)


@on_npu
def test_saving_before_death_sets_its_threads_card_first(tmp_path):
    x = torch.ones(5000).to("npu:1")
    debugger = PrecisionDebugger(dump_path=tmp_path).start()
    x.neg()
    saver = threading.Thread(target=debugger._run._save_before_dying)
    saver.daemon = True
    saver.start()
    saver.join()
    assert state.contexts == {1} and Recording(tmp_path).records[0].outputs["0"].max == -1


@on_npu
def test_summaries_reach_the_file_while_the_step_goes_on(tmp_path):
    x = torch.ones(5000).npu()
    with PrecisionDebugger(dump_path=tmp_path).record():
        for _ in range(300):
            x.neg()
            time.sleep(0.1)
            with contextlib.suppress(Exception):  # the file is not there yet
                if next(iter(open_dump(tmp_path).records())).outputs["0"].max == -1:
                    return
    pytest.fail("the first record never got its summary")


# ---- graphs ----


def captured(model, optimizer, x, *, pause=0.0):
    """Warms up, captures a training step and replays it. Returns the graph's size and the weights."""
    train(model, optimizer, x)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        time.sleep(pause)
        hidden = model(x)
        (hidden * hidden).sum().backward()
        optimizer.step()
    graph.replay()
    return len(graph.launches), [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("kind", OBSERVERS)
@on_npu
def test_a_capture_is_the_same_with_and_without_the_probe(tmp_path, kind):
    plain = captured(*trainable())
    torch.manual_seed(0)
    model, optimizer, x = trainable()
    with observer(kind, tmp_path, model, optimizer):
        assert captured(model, optimizer, x, pause=0.6) == plain
        train(model, optimizer, x)
    assert "__wrapped__" not in vars(torch.npu.NPUGraph.capture_begin)
    if kind == "monitor":
        assert {row["step"] for row in rows(tmp_path, "weight_grad")} == {"0", "2"}
        return
    recording = Recording(tmp_path)
    before, during, after = (recording[f"Functional.gelu.{n}.forward"].outputs["0"] for n in range(3))
    assert (before.missing, during.missing, after.missing) == (None, "a graph was being captured", None)
    assert not recording.errors
    assert any("being captured" in note for note in recording.notes)
    assert any("was replayed" in note for note in recording.notes)


@on_npu
def test_a_step_may_begin_and_end_inside_a_capture(tmp_path):
    x, graph, debugger = torch.ones(5000).npu(), torch.npu.NPUGraph(), PrecisionDebugger(dump_path=tmp_path)
    debugger.start()
    x.neg()
    with torch.npu.graph(graph):
        debugger.step()
        with debugger.record():
            y = x.exp()
    assert len(graph.launches) == 1 and "__wrapped__" not in vars(torch.npu.NPUGraph.capture_end)
    with debugger.record():
        graph.replay()
        y.neg()
    outputs = [record.outputs["0"].max for record in open_dump(tmp_path).records()]
    assert outputs == [-1, None, pytest.approx(-torch.e)]


@on_npu
def test_another_thread_of_the_program_may_be_recorded_during_a_capture(tmp_path):
    x, graph = torch.ones(5000).npu(), torch.npu.NPUGraph()

    def program():
        with torch.npu.graph(graph):
            x.exp()
            thread = threading.Thread(target=x.neg)
            thread.start()
            thread.join()

    assert record(tmp_path, program, task="statistics").has("Tensor.neg.0.forward") and len(graph.launches) == 1


@on_npu
def test_a_step_that_only_replays_a_graph_is_not_said_to_agree(tmp_path):
    x, graph = torch.ones(5000).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x.exp()
    recording = record(tmp_path, lambda: graph.replay())
    assert "was replayed" in recording.notes[0]
    assert compare_dumps(tmp_path, tmp_path).verdict == "inconclusive"


@on_npu
def test_a_replay_leaves_a_doubt_unless_a_recorded_call_shows_its_result(tmp_path):
    x, graph = torch.ones(5000).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = x.exp()

    class Graphed(torch.nn.Module):
        def forward(self):
            graph.replay()
            return y

    bare = record(tmp_path / "bare", lambda: (x.neg(), graph.replay())).folder
    assert compare_dumps(bare, bare).verdict == "inconclusive"
    inside = record(tmp_path / "inside", lambda model: (x.neg(), model()), Graphed()).folder
    assert compare_dumps(inside, inside).verdict == "identical"


@on_npu
def test_nothing_of_the_probes_is_left_in_the_memory_pool_of_compiled_graphs(tmp_path):
    """Cudagraph trees warm up on a stream of their own, and check afterwards what is still allocated."""
    x = torch.ones(5000).npu()

    def warm_up():
        with torch.npu.stream(torch.npu.Stream()):
            before = MEMORY["in use"]
            x.neg_()
            return MEMORY["in use"] - before

    in_trees = eval("lambda run: run()", {"__name__": "torch._inductor.cudagraph_trees"})
    recording = record(tmp_path, lambda: (in_trees(warm_up), warm_up()), task="statistics")
    assert recording.result[0] == 0 < recording.result[1]
    assert [one.outputs["0"].max for one in recording.records] == [-1, 1]


@on_npu
def test_on_a_card_that_is_nearly_full_the_program_keeps_its_room(tmp_path):
    x = torch.ones(5000).npu()
    state.memory_limit = MEMORY["in use"] + 100_000_000
    recording = record(tmp_path, lambda: (x.neg(), torch.ones(21_000_000, device="npu").max()), task="statistics")
    assert not missing(recording)


# ---- copies to the host ----

_unused_numbers = itertools.count(100)
COPIES = {
    "to": lambda x, pinned: x.to("cpu", non_blocking=True),
    "to, by position": lambda x, pinned: x.to("cpu", torch.float32, True),
    "copy_": lambda x, pinned: pinned.copy_(x, non_blocking=True),
    "aten": lambda x, pinned: torch.ops.aten.copy_.default(pinned, x, True),
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("selected", [[], ["flatten"]], ids=["all", "only its reader"])
@on_npu
def test_the_destination_of_a_copy_is_read_only_once_it_has_landed(tmp_path, copy, selected):
    state.landing_seconds = None
    number = next(_unused_numbers)  # fresh memory may still hold an earlier test's
    x, pinned = torch.full((50,), float(number)).npu(), torch.zeros(50).pin_memory()

    def program():
        with torch.npu.stream(torch.npu.Stream()):
            on_host = COPIES[copy](x, pinned)
        return on_host.flatten()

    assert program().min() != number  # so the simulated copy is still under way
    recording, expected = record(tmp_path, program, list=selected), [(number, number)] * (2 - len(selected))
    assert [(one.outputs["0"].min, one.outputs["0"].max) for one in recording.records] == expected


@on_npu
def test_a_copy_that_began_before_the_step_has_landed_too(tmp_path):
    state.landing_seconds, number = None, next(_unused_numbers)
    on_host = torch.full((50,), float(number)).npu().to("cpu", non_blocking=True)
    assert record(tmp_path, on_host.flatten).records[0].inputs["0"].min == number


class Offload(torch.nn.Module):
    def forward(self, x):
        return x.to("cpu", non_blocking=True)


@on_npu
def test_a_modules_output_has_landed_too_although_its_ops_are_not_seen(tmp_path):
    state.landing_seconds = None
    model, x = torch.nn.Sequential(Offload()), torch.full((50,), 7.0).npu()
    assert record(tmp_path / "dump", lambda model: model(x), model, level="L0").records[0].outputs["0"].min == 7
    with monitor(tmp_path, "module").start(model) as watching:
        model(x + 1)
        watching.step()
    assert {row["min"] for row in rows(tmp_path, "module")} == {"8"}


@on_npu
def test_a_copy_to_the_device_makes_nobody_wait(tmp_path):
    source, other = torch.ones(50), torch.ones(50)
    fake_npu.TRAFFIC.clear()

    def program():
        source.to("npu", non_blocking=True)
        waits = state.waits
        other.neg()
        return state.waits - waits

    assert record(tmp_path, program).result == 0
