"""One process of a job: where it comes from, what it hands on to its children, and when the probe is loaded into it.

This runs in every Python process of the job, so it imports only what the interpreter has loaded anyway. The rest of
the probe is imported when the program imports torch.

A process's lineage is a path of tokens, one for each ancestor, which `ledger.py` turns into a name:

    main                the process that `msprobe dump` started
    worker-2, fork-1    a child of multiprocessing, or of a plain fork, as its parent counts them
    @train:PID:TICKS    a program that was started by exec, with the time of its start
    ~ID                 a Ray actor
"""
# ruff: noqa: PTH118, PTH119, PTH120, PTH123

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType
    from typing import Any, Literal, Protocol

    # A program may be ended by the probe. A worker may not, since its parent may be waiting for a result. A loader is
    # a worker of a DataLoader, and a launcher only starts ranks. Neither is recorded.
    Role = Literal["program", "worker", "loader", "launcher"]

    class Recording(Protocol):
        """What records a process."""

        def become_child(self) -> None: ...

        def cancel(self) -> None: ...

        def rest(self) -> None: ...


JOB = "PRECISION_PROBE_JOB"
PARENT = "PRECISION_PROBE_PARENT"
STARTUP = "PRECISION_PROBE_STARTUP"
ROOT = "main"

_FOLDER = os.path.dirname(__file__)
_COMPAT_FOLDER = os.path.join(os.path.dirname(os.path.dirname(_FOLDER)), "compat", "for_children")
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch", "accelerate.commands.accelerate_cli"),
    *("deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch"),
}
_RECORDER = "probe.launch.steps"
_RAY = "ray"  # the label of Ray's own programs, its workers among them

current: Process | None = None


class Job:
    """What all processes of a job share. It travels in one environment variable."""

    def __init__(self, root_pid: int, npu_fallback: bool, is_seeded: bool, plan: str, ledger: str) -> None:
        """`plan` is an encoded `Plan`, and `ledger` the path of the file that `ledger.py` describes."""
        self.root_pid, self.npu_fallback, self.is_seeded = root_pid, npu_fallback, is_seeded
        self.plan, self.ledger = plan, ledger

    @classmethod
    def parse(cls, text: str) -> Job:
        root_pid, npu_fallback, is_seeded, plan, ledger = text.split(":", 4)
        return cls(int(root_pid), npu_fallback == "1", is_seeded == "1", plan, ledger)

    def export(self) -> None:
        os.environ[JOB] = f"{self.root_pid}:{self.npu_fallback:d}:{self.is_seeded:d}:{self.plan}:{self.ledger}"
        os.environ[STARTUP] = _FOLDER
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_FOLDER, os.environ.get("PYTHONPATH"))))
        os.environ.pop(PARENT, None)

    def open_ledger(self) -> int:
        return os.open(self.ledger, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def add(self, *fields: object) -> None:
        """Adds an entry to the ledger, in one write."""
        descriptor = self.open_ledger()
        try:
            os.write(descriptor, os.fsencode("\t".join(map(str, fields)) + "\n"))
        finally:
            os.close(descriptor)

    def try_to_add(self, *fields: object) -> None:
        """A process that comes to record will meet the error again, and report it."""
        try:  # noqa: SIM105
            self.add(*fields)
        except OSError:
            pass

    def entries(self, kind: str) -> list[list[str]]:
        try:
            with open(self.ledger, "rb") as file:
                lines = os.fsdecode(file.read()).split("\n")
        except OSError:
            return []
        return [line.split("\t")[1:] for line in lines if line.startswith(f"{kind}\t")]

    @property
    def has_children(self) -> bool:
        """A child may outlive the first process, and still need the ledger."""
        return bool(self.entries("started") or self.entries("parent"))

    def say_if_unrecorded(self, reason: str) -> None:
        """At the job's end, and only once."""
        if not self.entries("recorded") and not self.entries("warned"):
            self.try_to_add("warned", "")
            say(f"nothing was recorded: {reason}.")

    def remove_ledger(self) -> None:
        try:  # noqa: SIM105
            os.unlink(self.ledger)  # noqa: PTH108
        except OSError:
            pass


class Process:
    """This process. A forked child goes on with its parent's object."""

    def __init__(self, job: Job, program: str) -> None:
        self.job = job
        self.role: Role = "worker" if program == _RAY else "launcher" if program in _LAUNCHERS else "program"
        self.recording: Recording | None = None
        self.is_forked = False
        # Of a child of multiprocessing: whether it is importing the main module, and whether its target raised.
        self.is_preparing = self.has_failed = False
        self._counts: dict[str, int] = {}  # of its children, by label
        self._child: str | None = None  # the lineage of the one that is being forked
        # Variables such as RANK give a process a rank only if its parent did not have the same.
        self.parents_rank, _, self._lineage = os.environ.get(PARENT, "").rpartition(" ")
        if os.getpid() == job.root_pid:
            self.parents_rank, self._lineage = "", ROOT
        elif self.role != "launcher":
            token = f"@{_as_label(program)}:{os.getpid()}:{_start_time()}"
            job.try_to_add("started", self._lineage, token)
            self._lineage += f"/{token}"
        self._hooks = _ImportHooks(self)
        self._hooks.after("multiprocessing.spawn", self._follow_multiprocessing)
        self._hooks.after("ray.actor", self._follow_ray)
        sys.meta_path.insert(0, self._hooks)
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)
        self.hand_on()
        self.wants_probe = self.role != "launcher"
        if self.is_root:
            atexit.register(self._conclude)

    @property
    def is_root(self) -> bool:
        return os.getpid() == self.job.root_pid

    @property
    def lineage(self) -> str:
        ray = sys.modules.get("ray")
        if ray is None or not self._lineage.rpartition("/")[2].startswith(f"@{_RAY}:") or not ray.is_initialized():
            return self._lineage
        actor = ray.get_runtime_context().get_actor_id()
        return f"~{actor}" if actor else self._lineage

    def hand_on(self) -> None:
        """To the programs that this process will start. A launcher's own variables are not those of a rank."""
        os.environ[PARENT] = f"{'' if self.role == 'launcher' else rank_variables()} {self.lineage}"

    def leave_job(self) -> None:
        """Neither this process nor those that it starts from now on are followed."""
        self.wants_probe = False
        os.environ.pop(JOB, None)
        if self._hooks in sys.meta_path:
            sys.meta_path.remove(self._hooks)
        if self.recording is not None:
            self.recording.cancel()
            self.recording = None

    def load_probe(self) -> None:
        """Once torch is imported. A failure here would undo that import."""
        self.wants_probe = False
        try:
            __import__(_RECORDER)
            sys.modules[_RECORDER].begin(self)
        except Exception as error:
            say(
                f"process {os.getpid()} is not recorded, since the probe failed to load ({error!r:.200}). "
                f"Check that this release of precision-probe is installed for {sys.executable}."
            )

    def _conclude(self) -> None:
        if not self.is_root:
            return
        is_alone = not self.job.has_children
        if is_alone and "torch" not in sys.modules:
            self.job.say_if_unrecorded("the program never imported torch")
        else:
            self.job.say_if_unrecorded("no process of the job called a module on this machine (try --from-start)")
        if is_alone and not self.job.entries("watched"):
            self.job.remove_ledger()

    def _next_child(self, label: str) -> str:
        if self.is_root and not self._counts:
            self.job.try_to_add("parent", "")
        self._counts[label] = self._counts.get(label, 0) + 1
        return f"{self.lineage}/{label}-{self._counts[label]}"

    def _become_child(self, lineage: str | None) -> None:
        """A loader has no lineage of its own."""
        self.parents_rank, self._counts = rank_variables(), {}
        if lineage is None or self.role == "loader":
            self.role = "loader"
            self.wants_probe &= self.job.npu_fallback or self.job.is_seeded
            os.environ.pop(JOB, None)
        else:
            self.wants_probe |= self.role == "launcher"
            self.role, self._lineage = "worker", lineage
            self.hand_on()

    # ---- forks ----

    def _before_fork(self) -> None:
        self._child = None
        callers = _calling_modules(sys._getframe())
        if self is current and "torch.utils.data.dataloader" not in callers and callers[0] != "subprocess":
            self._child = self._next_child("worker" if callers[0].startswith("multiprocessing.") else "fork")

    def _after_fork(self) -> None:
        if self is not current:
            return
        if _calling_modules(sys._getframe())[0] == "subprocess":  # it runs a `preexec_fn`, and then another program
            self.role = "launcher"
            return
        was_launcher, self.is_forked = self.role == "launcher", True
        self._become_child(self._child)
        if was_launcher and self.wants_probe and "torch" in sys.modules:
            self.load_probe()

    # ---- multiprocessing's spawn and forkserver ----

    def _follow_multiprocessing(self, spawn: ModuleType) -> None:
        """The parent's word on a child goes with the data that prepares it, before it imports the main module."""
        gather, prepare, main = spawn.get_preparation_data, spawn.prepare, spawn._main

        def get_preparation_data(name: str) -> dict[str, Any]:
            data: dict[str, Any] = gather(name)
            if self is current and JOB in os.environ and name != "ignore":  # by that name, the fork server starts
                is_loader = "torch.utils.data.dataloader" in _calling_modules(sys._getframe())
                data[JOB] = None if is_loader else self._next_child("worker")
            return data

        def prepare_child(data: dict[str, Any]) -> None:
            self.is_preparing = True
            if JOB in data:
                self._become_child(data[JOB])
            prepare(data)
            self.is_preparing = False
            if self.recording is not None:
                self.recording.become_child()

        def run_child(*args: Any) -> Any:
            status = main(*args)
            self.has_failed = bool(status)
            return status

        vars(spawn).update(get_preparation_data=get_preparation_data, prepare=prepare_child, _main=run_child)

    # ---- Ray ----

    def _follow_ray(self, module: ModuleType) -> None:
        """Ray gives an actor to whichever worker is free, so only its maker can give it a stable name."""
        make = module.ActorClass._remote
        context = sys.modules["ray._private.serialization"].SerializationContext
        serialize = context.serialize

        def make_actor(actor_class: Any, *args: Any, **kwargs: Any) -> Any:
            handle = make(actor_class, *args, **kwargs)
            _never_failing(self._name_actor, actor_class, handle)
            return handle

        def serialize_result(*args: Any, **kwargs: Any) -> Any:
            """Ray may kill a worker at any time after it has handed a result over."""
            serialized = serialize(*args, **kwargs)
            if self.recording is not None and self.role == "worker":
                self.recording.rest()
            return serialized

        module.ActorClass._remote, context.serialize = make_actor, serialize_result

    def _name_actor(self, actor_class: Any, handle: Any) -> None:
        has_followed_ray = any(token.startswith(f"@{_RAY}:") for _, token in self.job.entries("started"))
        if not has_followed_ray and not self.job.entries("actor") and JOB in os.environ:
            say("Ray was started outside this job, so its actors are not recorded. Start it within the command.")
        label = _as_label(actor_class.__ray_metadata__.class_name)
        self.job.add("actor", handle._actor_id.hex(), self._next_child(label))


class _ImportHooks:
    """A finder that calls back after the import of some modules, and loads the probe after that of torch."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._callbacks: dict[str, Callable[[ModuleType], None]] = {}
        self._lacks_npu_hook = process.job.npu_fallback
        self._loading = 0  # modules of torch's or the probe's that are half imported

    def after(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        if name in sys.modules:
            _never_failing(callback, sys.modules[name])
        else:
            self._callbacks[name] = callback

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        delays_probe = self._process.wants_probe and (name in ("torch", "torch_npu") or name.startswith("probe."))
        if not delays_probe and name not in self._callbacks:
            return None
        if self._lacks_npu_hook and name in ("torch", "torch_npu") and "torch" not in sys.modules:
            self._lacks_npu_hook = False
            _never_failing(_intercept_torch_npu)
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None and name != "torch_npu":  # it may be imported only later
            load, run = spec.loader.exec_module, self._load_before_probe if delays_probe else self._load
            vars(spec.loader)["exec_module"] = lambda module: run(load, module)
        return spec

    def _load(self, load: Callable[[ModuleType], None], module: ModuleType) -> None:
        load(module)
        if (callback := self._callbacks.pop(module.__name__, None)) is not None:
            _never_failing(callback, module)

    def _load_before_probe(self, load: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._loading += 1
        try:
            load(module)
        finally:
            self._loading -= 1
        if not self._loading and "torch" in sys.modules and self._process.wants_probe:
            self._process.load_probe()


def follow(job: Job, program: str) -> Process:
    """`program` is a script's path or a module's name."""
    global current
    current = Process(job, _program_name(program))
    return current


def follow_from_startup() -> None:
    if JOB in os.environ:
        _never_failing(lambda: follow(Job.parse(os.environ[JOB]), _own_program()))
        if _COMPAT_FOLDER not in sys.path:
            sys.path.insert(0, _COMPAT_FOLDER)


def rank_variables() -> str:
    return ",".join(os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def status_of(pid: int) -> list[bytes]:
    """The fields of Linux's /proc/PID/stat from the state on. Empty if there is no such file."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def say(message: str) -> None:
    """The program may have closed or removed its standard error."""
    try:
        sys.stderr.write(f"precision-probe: {message}\n")
        sys.stderr.flush()
    except Exception:
        pass


def _start_time() -> int:
    status = status_of(os.getpid())
    return int(status[19]) if status else 0


def _own_program() -> str:
    """While `site` runs, `sys.argv` has only "-m" in the place of a module's name."""
    if sys.argv[0] not in ("-m", "-c"):
        return sys.argv[0] or "python"
    given = sys.orig_argv[-len(sys.argv)]
    if sys.argv[0] == "-c":
        return "multiprocessing" if "from multiprocessing." in given else "python"
    return given.partition("m")[2] if given.startswith("-") else given


def _program_name(program: str) -> str:
    if any(f"/ray/{folder}/" in program for folder in ("_private", "autoscaler", "dashboard")):
        return _RAY
    return os.path.basename(program.rstrip("/")).removesuffix(".py")


def _as_label(text: str) -> str:
    """Safe in a token and in a folder's name."""
    return "".join(char if char.isalnum() or char == "_" else "_" for char in text[-40:]) or "python"


def _calling_modules(frame: FrameType | None) -> list[str]:
    """From the innermost outwards, without this one."""
    names = []
    while frame is not None:
        if frame.f_globals is not globals():
            names.append(frame.f_globals.get("__name__") or "")
        frame = frame.f_back
    return names or [""]


def _intercept_torch_npu() -> None:
    from probe.devices import npu_import

    npu_import.before_torch()


def _never_failing(function: Callable[..., object], *arguments: Any) -> None:
    try:
        function(*arguments)
    except Exception as error:
        say(f"the probe failed in process {os.getpid()}, so part of the job may not be recorded: {error!r:.200}.")
