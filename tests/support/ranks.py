"""Runs many scenarios in one real `torchrun` launch, on gloo and on loopback only.

A scenario is a top-level function of a test module, or a `functools.partial` of one. Every rank calls it with a
folder that they share, the default process group being up already:

    def healthy(folder):
        with PrecisionDebugger(dump_path=folder).record(model): ...
        return loss.item()

    runs = launch(tmp_path_factory, 2, {"healthy": healthy})
    runs["healthy"].folder, runs["healthy"].results  # what each rank returned

Under xdist, the workers that ask for the same launch share it.
"""

import datetime
import fcntl
import hashlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import older_torch

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 600


@dataclass
class Run:
    folder: Path
    results: list  # by rank


class Runs(dict):
    """A scenario that raised fails only the tests that ask for it."""

    def __getitem__(self, name):
        run = super().__getitem__(name)
        for result in run.results:
            if isinstance(result, _Failure) and (reason := older_torch.lack_behind(result)):
                pytest.skip(reason)
        for rank, result in enumerate(run.results):
            assert not isinstance(result, _Failure), f"{name} failed on rank {rank}:\n{result}"
        return run


class _Failure(str):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_command(size, *arguments):
    options = ["--nproc-per-node", size, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    options += ["--local-addr", "127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *map(str, [*options, *arguments])]


def environment():
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}


def torchrun(size, *arguments, cwd=None):
    command = torchrun_command(size, *arguments)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), cwd=cwd, **pipes) as process:
        try:
            out, err = process.communicate(timeout=PATIENCE_SECONDS)
        except BaseException:
            process.send_signal(signal.SIGTERM)  # torchrun passes it on to its workers
            raise
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def fork_ranks(size, function, cwd):
    """Runs it in each of `size` processes that have torchrun's variables, and returns their endings."""
    from tests.support.forked import Child

    agent = Child(_host_store)
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(agent.wait_until_told()), "WORLD_SIZE": str(size)}
    job |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}

    def live(rank):
        os.environ.update(environment() | job | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        signal.alarm(PATIENCE_SECONDS)
        return function()

    try:
        children = [Child(lambda _, rank=rank: live(rank), cwd) for rank in range(size)]
        return [child.wait() for child in children]
    finally:
        agent.kill()


def _host_store(tell):
    """As torchrun's agent does. Rank 0 would take the store along when it ends, while others may still need it."""
    from torch.distributed import TCPStore

    signal.alarm(PATIENCE_SECONDS)
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    tell(store.port)
    while True:
        signal.pause()


def launch(tmp_path_factory, size, scenarios, *, forked=False):
    """`forked` ranks are forks of this process, which saves each the seconds that importing torch takes."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    modules = sorted({getattr(scenario, "func", scenario).__module__ for scenario in scenarios.values()})
    folder = base / f"ranks-{hashlib.sha256(repr((size, modules, list(scenarios))).encode()).hexdigest()[:12]}"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "log").exists():
            (folder / "scenarios").write_bytes(pickle.dumps(scenarios))
            if forked:
                log = "".join(ending.out + ending.err for ending in fork_ranks(size, lambda: _serve(folder), folder))
            else:
                ending = torchrun(size, "-m", __name__, folder, cwd=folder)
                log = ending.stdout + ending.stderr
            (folder / "log").write_text(log)
    return Runs(
        (name, Run(folder / str(index), [_result(folder, index, rank) for rank in range(size)]))
        for index, name in enumerate(scenarios)
    )


def _result(folder, index, rank):
    path = folder / f"{index}.rank{rank}"
    if not path.exists():
        return _Failure(f"the launch ended before it:\n{(folder / 'log').read_text()[-4000:]}")
    succeeded, result = pickle.loads(path.read_bytes())
    return result if succeeded else _Failure(result)


def _serve(folder):
    import torch
    import torch.distributed as dist

    from probe import debugger

    older_torch.allow_fsdp_on_cpu()
    store, rank, size = next(dist.rendezvous("env://"))
    for index, scenario in enumerate(pickle.loads((folder / "scenarios").read_bytes()).values()):
        # A new group for each, so that one which fails or breaks it does not take the others along.
        own_store, patience = dist.PrefixStore(f"scenario{index}", store), datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", store=own_store, rank=rank, world_size=size, timeout=patience)
        torch.manual_seed(0)
        try:
            outcome = True, scenario(folder / str(index))
        except Exception:
            outcome = False, traceback.format_exc()
        debugger._finish_all()
        (folder / f"{index}.rank{rank}").write_bytes(pickle.dumps(outcome))
        own_store.set(f"done{rank}", "")
        if outcome[0]:  # or else closing its connections is what frees the others
            own_store.wait([f"done{other}" for other in range(size)], patience)
            older_torch.keep_groups_alive()
        dist.destroy_process_group()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
