"""Starts the job of a `Plan`: a script in this process, or any command in its place."""

import contextlib
import importlib
import os
import shutil
import signal
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import NoReturn

from probe.errors import ProbeError
from probe.launch import Plan, node_name, script
from probe.launch.startup import process
from probe.launch.startup.process import Job
from probe.store.folders import PROCESSES, refuse_existing, step_path

_POLL_SECONDS = 0.05


def run(plan: Plan) -> int:
    """Returns the program's exit status, unless it exits by itself."""
    if plan.exit_after and not plan.config.step.ranges:
        raise ProbeError("--exit-after needs to know the last step. Add --step, such as --step 0-2.")
    if process.current is not None:  # this command is itself part of a job, and its own options apply
        process.current.job.try_to_add("recorded", "")
        process.current.leave_job()
    importlib.import_module("probe.compat")
    ledger = Path(tempfile.gettempdir()).absolute() / f"precision-probe-{uuid.uuid4().hex}"
    job = Job(os.getpid(), bool(plan.config.npu_fallback), plan.effective_seed is not None, plan.encoded(), str(ledger))
    job.export()
    if plan.kind == "command":
        _become_command(plan, job)
    return _run_here(plan, job)


def _run_here(plan: Plan, job: Job) -> int:
    root, is_module = process.follow(job, plan.program), plan.kind == "module"
    try:
        if plan.names_folder or root.role == "launcher":  # the default folder can wait: the program may name its own
            _refuse_earlier_dump(plan)
        # The program may set variables such as OMP_NUM_THREADS, which torch reads only as it is imported.
        if root.wants_probe and (job.is_seeded or "torch" in sys.modules):
            script.search_beside(plan.program, is_module=is_module)  # the config may name functions that are there
            importlib.import_module("torch")
            if root.wants_probe:
                root.load_probe()
        return script.run(plan.program, plan.arguments, is_module=is_module)
    except ProbeError:
        root.leave_job()  # a missing script needs no warning that nothing was recorded
        job.try_to_add("warned", "")
        raise


def _become_command(plan: Plan, job: Job) -> NoReturn:
    """No process stands between the user and the command, so its signals, terminal and exit status are its own."""
    if (path := shutil.which(plan.program)) is None:
        if Path(plan.program).is_file():
            remedy = f"Give ./{plan.program}" if os.access(plan.program, os.X_OK) else "Put its interpreter before it"
            raise ProbeError(f"Cannot run {plan.program} as a command. {remedy}, as in `-- bash {plan.program}`.")
        raise ProbeError(f"There is no command named {plan.program}. Check its spelling, and PATH.")
    _refuse_earlier_dump(plan)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    _watch(job)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(path, [plan.program, *plan.arguments])
    except OSError as error:
        job.try_to_add("warned", "")
        raise ProbeError(f"Cannot run {path}: {error.strerror}. If it is a script, check its #! line.") from None


def _refuse_earlier_dump(plan: Plan) -> None:
    """Once, and not in each rank after a long start-up."""
    config = plan.config
    first_step = config.step.first_from(0) or 0
    if config.overwrite:
        return
    if plan.rank is None and not node_name():  # or else other commands may be writing there already
        refuse_existing(step_path(config.dump_path, first_step, config.rank.first_from(0) or 0))
        refuse_existing(config.dump_path / PROCESSES)
    elif plan.rank is not None and plan.rank in config.rank:
        refuse_existing(step_path(config.dump_path, first_step, plan.rank))


def _watch(job: Job) -> None:
    """Leaves a process behind that waits for the command's end, and says so if nothing was recorded.

    It is no child of the command's, and is outside its session, so the command never waits for it or signals it.
    """
    if not process.status_of(job.root_pid):
        return
    job.try_to_add("watched", "")
    if child := os.fork():
        with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            os.closerange(0, 2)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            while process.status_of(job.root_pid)[:1] not in ([], [b"Z"], [b"X"]):
                time.sleep(_POLL_SECONDS)
            job.say_if_unrecorded(
                "no Python process of the job called a module on this machine. A process is followed only if it "
                "inherits the environment, which it does not through docker, ssh, sudo or `python -I`"
            )
            if not job.has_children:
                job.remove_ledger()
    finally:
        os._exit(0)
