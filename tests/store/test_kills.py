"""However a recording process ends, what it recorded can be read. PROBE_KILLS sets the number of random kills."""

import ctypes
import itertools
import os
import random
import signal
import threading
import time

import h5py
import pytest
import torch

from probe import PrecisionDebugger, open_dump
from probe.store.schema import Status
from tests.support import fake_torch_npu, npu_runtime
from tests.support.forked import Child, run_forked

CALLS_PER_STEP = 150


def count_up(debugger, tell=lambda _: None, calls=CALLS_PER_STEP):
    debugger.start()
    for count in range(calls):
        torch.full((1 + count % 7 * 3000,), float(count))
        tell(count)


def write_now(debugger):
    debugger.stop()
    debugger.start()


def counts(dump, step=0):
    """Checks each record of `count_up`, and says how many there are."""
    with dump.file(step, 0).opened():
        records = [record for record in dump.records(step) if record.op == "Torch.full"]
        if records and (records[-1].error or "").startswith("KeyboardInterrupt"):  # Ctrl-C came inside the call
            records.pop()
        for count, record in enumerate(records):
            assert record.name == f"Torch.full.{count}.forward" and record.outputs["0"].max == count
            assert not record.outputs["0"].has_values or (record.outputs["0"].numpy() == count).all()
    return len(records)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def readable_records(folder):
    return len(list(open_dump(folder).records())) if list(folder.glob("step*/rank0.h5")) else 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROBE_KILLS", 6))))
def test_kill_at_a_random_moment(tmp_path, seed):
    def train(tell):
        debugger = PrecisionDebugger(dump_path=tmp_path, task=("tensor", "statistics")[seed % 2])
        for step in itertools.count():
            count_up(debugger, lambda count: seed % 3 and count % 5 == 0 and write_now(debugger))
            debugger.step()
            tell(step)

    child = Child(train)
    child.wait_until_told()
    time.sleep(random.Random(seed).uniform(0, 0.3))
    assert child.kill().status == -signal.SIGKILL
    finished = 1 + len(child.all_told())
    dump = open_dump(tmp_path)
    assert dump.steps in (list(range(finished)), list(range(finished + 1)))
    for reader in dump.files():
        step = reader.step
        if step < finished:
            h5py.File(reader.path).close()
        if step < finished or reader.status is Status.COMPLETE:
            assert (counts(dump, step), reader.status) == (CALLS_PER_STEP, Status.COMPLETE)
        else:
            assert counts(dump, step) <= CALLS_PER_STEP and f"step {step}, rank 0: incomplete" in dump.notes[0]


def test_a_steps_file_appears_with_its_first_record(tmp_path, monkeypatch):
    monkeypatch.setattr("probe.store.writer._FLUSH_SECONDS", 3600)
    count_up(PrecisionDebugger(dump_path=tmp_path), calls=1)
    eventually(lambda: readable_records(tmp_path) == 1)
    assert not open_dump(tmp_path).complete


def test_a_hung_program_has_written_all_before_it_is_killed(tmp_path):
    def hang(_):
        count_up(PrecisionDebugger(dump_path=tmp_path, task="tensor"))
        threading.Event().wait()

    child = Child(hang)
    eventually(lambda: readable_records(tmp_path) == CALLS_PER_STEP)
    child.kill()
    dump = open_dump(tmp_path)
    assert counts(dump) == CALLS_PER_STEP and not dump.complete


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_summaries_waiting_on_a_stuck_device_are_marked_missing(tmp_path, number):
    def hang(_):
        fake_torch_npu.install()
        x = torch.arange(6.0).to("npu")
        debugger = PrecisionDebugger(dump_path=tmp_path).start()
        x.neg()
        debugger.stop()
        npu_runtime.state.landing_seconds = None  # nothing comes back from the device any more
        debugger.start()
        x.exp()
        threading.Event().wait()

    child = Child(hang)
    eventually(lambda: readable_records(tmp_path) == 2)
    assert child.kill(number).status == -number
    before, stuck = (record.outputs["0"] for record in open_dump(tmp_path).records())
    assert (before.min, before.missing) == (-5, None)
    assert (stuck.shape, stuck.max) == ((6,), None) and "device" in stuck.missing


def test_another_process_can_read_while_steps_are_written(tmp_path):
    def train(tell):
        debugger = PrecisionDebugger(dump_path=tmp_path, task="tensor")
        for _ in range(4):
            count_up(debugger, lambda _: write_now(debugger), calls=60)
            debugger.step()

    child, seen = Child(train), []

    def all_is_there():
        if list(tmp_path.glob("step*/rank0.h5")):
            dump = open_dump(tmp_path)
            seen.append((dump.steps[-1], counts(dump, dump.steps[-1])))
        return seen[-1:] == [(3, 60)]

    eventually(all_is_there)
    assert child.wait().status == 0 and seen == sorted(seen)


def test_the_recording_process_can_read_its_own_step(tmp_path):
    debugger = PrecisionDebugger(dump_path=tmp_path, task="tensor")
    count_up(debugger, calls=3)
    debugger.stop()
    early = open_dump(tmp_path)
    assert counts(early) == 3 and not early.complete
    debugger.start()
    torch.full((1,), 3.0)
    debugger.step()
    assert (counts(early), counts(open_dump(tmp_path))) == (3, 4)


def stuck_in_c():
    """A mutex locked twice: no signal wakes it, as with a collective that never returns."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def signal_and_wait(number):
    os.kill(os.getpid(), number)
    threading.Event().wait()


def signal_once_stuck():
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    stuck_in_c()


@pytest.mark.parametrize(
    ("end", "status"),
    [
        (lambda: 1 / 0, 1),
        (lambda: signal_and_wait(signal.SIGINT), 1),
        (lambda: signal_and_wait(signal.SIGTERM), -signal.SIGTERM),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), -signal.SIGTERM),
        (signal_once_stuck, -signal.SIGTERM),
    ],
    ids=["exception", "ctrl-c", "sigterm", "sigterm at the very end", "sigterm while stuck in C"],
)
def test_an_orderly_death_keeps_everything(tmp_path, end, status):
    def train():
        count_up(PrecisionDebugger(dump_path=tmp_path, task="tensor"))
        end()

    assert run_forked(train).status == status
    dump = open_dump(tmp_path)
    assert counts(dump) == CALLS_PER_STEP and "ended by a signal or an exception" in dump.notes[0]
    h5py.File(tmp_path / "step0/rank0.h5").close()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("seed", range(int(os.environ.get("PROBE_KILLS", 6)) // 3))
def test_a_signal_in_the_middle_of_a_write_keeps_everything(tmp_path, number, seed):
    def train(tell):
        debugger = PrecisionDebugger(dump_path=tmp_path, task="tensor")
        count_up(debugger, lambda count: (tell(count), write_now(debugger)), calls=10**6)

    child = Child(train)
    child.wait_until_told()
    time.sleep(random.Random(seed).uniform(0, 0.1))
    assert child.kill(number).status == (1 if number == signal.SIGINT else -number)
    assert counts(open_dump(tmp_path)) >= 1 + len(child.all_told())
    h5py.File(tmp_path / "step0/rank0.h5").close()


def test_the_programs_own_sigterm_handler_is_left_alone(tmp_path):
    def train():
        signal.signal(signal.SIGTERM, lambda *_: print("checkpoint"))
        count_up(PrecisionDebugger(dump_path=tmp_path), lambda count: count or signal.raise_signal(signal.SIGTERM))

    ending = run_forked(train)
    assert (ending.status, ending.out, counts(open_dump(tmp_path))) == (0, "checkpoint\n", CALLS_PER_STEP)


def test_no_handler_thread_or_descriptor_outlives_a_step(tmp_path):
    def held():
        return signal.getsignal(signal.SIGTERM), threading.active_count(), len(os.listdir("/dev/fd"))  # noqa: PTH208

    def train():
        before, debugger = held(), PrecisionDebugger(dump_path=tmp_path)
        for _ in range(3):
            count_up(debugger, calls=1)
            debugger.step()
        eventually(lambda: held() == before)
        assert signal.set_wakeup_fd(-1) == -1

    assert run_forked(train).status == 0


def test_a_forked_child_leaves_its_parents_file_alone(tmp_path):
    debugger = PrecisionDebugger(dump_path=tmp_path, task="tensor")
    count_up(debugger, calls=3)
    write_now(debugger)

    def outlive_the_step(tell):
        torch.full((1,), -1.0)
        eventually((tmp_path / "go").exists)
        debugger.step()
        for identifier in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):  # as the library does at exit
            h5py.h5f.flush(identifier)

    child = Child(outlive_the_step)
    torch.full((1,), 3.0)
    debugger.step()
    h5py.File(tmp_path / "step0/rank0.h5").close()  # the child holds no lock
    before = (tmp_path / "step0/rank0.h5").read_bytes()
    (tmp_path / "go").touch()
    assert (child.wait().err, counts(open_dump(tmp_path))) == ("", 4)
    assert (tmp_path / "step0/rank0.h5").read_bytes() == before
