"""A program meets SIGTERM under the probe as it does without, whatever it does about the signal."""

import asyncio
import ctypes
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
from signal import SIG_DFL, SIGTERM, getsignal

import pytest
import torch

from probe import PrecisionDebugger, open_dump, shutdown
from tests.support.forked import msprobe, run_forked


def terminate():
    signal.raise_signal(SIGTERM)
    print("goes on")


def calls_the_earlier_handler(_):
    def handle(*arguments):
        if callable(earlier):
            earlier(*arguments)
        print("checkpoint")

    earlier = getsignal(SIGTERM)
    signal.signal(SIGTERM, handle)
    terminate()


def dies_if_there_was_none(_):
    def handle(*_):
        print("checkpoint")
        if earlier == SIG_DFL:
            sys.exit(143)

    earlier = signal.signal(SIGTERM, handle)
    terminate()


def installs_only_if_there_is_none(_):
    if getsignal(SIGTERM) is SIG_DFL:
        signal.signal(SIGTERM, lambda *_: print("checkpoint"))
    terminate()


def leaves_the_second_signal_to_the_default(next_step):
    def handle(*_):
        signal.signal(SIGTERM, SIG_DFL)
        next_step()
        time.sleep(0.05)
        print("checkpoint")

    signal.signal(SIGTERM, handle)
    terminate()
    terminate()


def restores_the_earlier_handler_in_a_later_step(next_step):
    earlier = signal.signal(SIGTERM, lambda *_: print("checkpoint"))
    next_step()
    signal.signal(SIGTERM, earlier)
    next_step()
    terminate()


def restores_the_wakeup_descriptor(next_step):
    _, writing = os.pipe2(os.O_NONBLOCK)
    earlier = signal.set_wakeup_fd(writing)
    next_step()
    print(earlier, signal.set_wakeup_fd(earlier) == writing)


def handles_it_in_an_event_loop(next_step):
    async def serve():
        stopping = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(SIGTERM, stopping.set)
        next_step()
        terminate()
        await stopping.wait()

    asyncio.run(serve())


def handles_it_in_native_code(next_step):
    faulthandler.register(SIGTERM)
    for _ in range(2):
        terminate()
        next_step()


def ignores_it_in_native_code(next_step):
    ctypes.CDLL(None).signal(int(SIGTERM), ctypes.c_void_p(signal.SIG_IGN))
    next_step()
    terminate()


def native_code_passes_it_on(next_step):
    faulthandler.register(SIGTERM, chain=True)
    next_step()
    terminate()


def terminates_a_child_at_once(_):
    for _ in range(3):
        if not (child := os.fork()):
            threading.Event().wait()
        os.kill(child, SIGTERM)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []))


@pytest.mark.parametrize(
    "program",
    [
        lambda _: terminate(),
        calls_the_earlier_handler,
        dies_if_there_was_none,
        installs_only_if_there_is_none,
        leaves_the_second_signal_to_the_default,
        restores_the_earlier_handler_in_a_later_step,
        restores_the_wakeup_descriptor,
        handles_it_in_an_event_loop,
        handles_it_in_native_code,
        ignores_it_in_native_code,
        native_code_passes_it_on,
        terminates_a_child_at_once,
    ],
)
def test_the_program_ends_as_it_would_have(tmp_path, program):
    def recorded():
        def next_step():
            debugger.step()
            debugger.start()
            torch.ones(1)

        debugger = PrecisionDebugger(dump_path=tmp_path).start()
        torch.ones(1)
        program(next_step)

    plain, probed = run_forked(lambda: program(lambda: None)), run_forked(recorded)
    assert (probed.status, probed.out) == (plain.status, plain.out)
    assert plain.status in (0, 143, -SIGTERM)
    dump = open_dump(tmp_path)
    assert [record.step for record in dump.records()] == dump.steps


def test_a_signal_that_comes_while_a_lock_is_held_is_put_off_until_it_is_free(tmp_path):
    class Line:
        def __str__(self):
            signal.raise_signal(SIGTERM)
            return "written under the lock"

    def program():
        PrecisionDebugger(dump_path=tmp_path).start()
        torch.ones(1)
        logging.warning("%s", Line())
        threading.Event().wait()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutdown, "_GRACE_SECONDS", 100)
        ending = run_forked(program)
    assert ending.status == -SIGTERM and "written under the lock" in ending.err
    assert "ended by a signal" in open_dump(tmp_path).notes[0]


PREEMPTED = """
import signal, torch, lightning
from lightning.pytorch.callbacks import OnExceptionCheckpoint

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, x, index):
        if index == 2:
            signal.raise_signal(signal.SIGTERM)
        return self.layer(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

model = Model()
model.layer(torch.ones(4))  # so the probe is there before Lightning looks for a handler
quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(max_epochs=1, callbacks=[OnExceptionCheckpoint(".", "preempted")], **quiet)
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8, 4)))
"""


def test_a_preempted_lightning_job_writes_its_checkpoint(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "train.py").write_text(PREEMPTED)
    assert msprobe("dump", "train.py", cwd=tmp_path).status >= 0
    assert torch.load(tmp_path / "preempted.ckpt")["global_step"] == 3
    assert open_dump(tmp_path / "dump").steps[:3] == [0, 1, 2]
