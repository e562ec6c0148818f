"""Names a source file from its package down: `transformers/generation/utils.py`.

A dump stores whole paths, and may be read where those files do not exist. So the name is worked out from the paths
and the header alone. It is for people to read: code that pairs runs or ranks uses `without_folders`, since the folder
in which a checkout's package begins is inferred.
"""

import re
from collections.abc import Iterable, Sequence

# Up to the last folder into which packages are installed, or else that of the standard library.
_INSTALLED = re.compile(
    r"(?:.*/)?(?:(?:site|dist)-packages|[^/]+\.egg)/(?![^/]+\.egg/)"
    r"|.*/lib(?:64)?/(?:python|pypy)\d\.\d+t?/"
    r"|(?:[A-Za-z]:|/)/.*/Lib/"
)
_LAUNCHER = re.compile(r"/(?:bin|Scripts)/[^/.]+(?:\.exe/__main__\.py)?$")  # such as `pytest` or `accelerate`


def without_folders(source: str) -> str:
    """Such as "utils.py:730", which is the same wherever the package is installed."""
    return source.rpartition("/")[2]


class SourceNames:
    """The names of one run's files.

    `script` and `packages` are as in the header; older dumps lack them. `files` are those on the run's stacks,
    outermost first.
    """

    def __init__(self, script: str | None, packages: Sequence[str] | None, files: Iterable[str]) -> None:
        self._script = script or ""
        self._knows_packages = packages is not None
        self._packages = {str(package).partition(" ")[0] for package in packages or ()}
        self._main_package = None
        if self._script.startswith("-m "):
            modules = self._script.removeprefix("-m ").split(".")
            self._main_package, self._script = modules[0], f"{modules[-1]}.py"
        self._program = _program_among(files, self._script)
        self._names: dict[str, str] = {}

    def name(self, file: str) -> str:
        if file not in self._names:
            self._names[file] = self._find_name(file.replace("\\", "/"))
        return self._names[file]

    def _find_name(self, path: str) -> str:
        if path.startswith("<"):  # "<string>", and other code without a file
            return path
        if installed := _INSTALLED.match(path):
            return path[installed.end() :]
        *folders, name = path.split("/")
        return "/".join([*folders[self._first_shown(folders) :], name])

    def _first_shown(self, folders: list[str]) -> int:
        """For a file of the user's own or of a checkout: the folder that is most likely its top package."""
        *program_folders, program = self._program.split("/")
        is_script = program == self._script
        shared = 0
        while shared < min(len(folders), len(program_folders)) and folders[shared] == program_folders[shared]:
            shared += 1
        if is_script and shared == len(folders) == len(program_folders):
            return shared
        # A package's name is an identifier, so none begins before a folder such as "Megatron-LM".
        first = max((at + 1 for at, folder in enumerate(folders) if not folder.isidentifier()), default=0)
        root = _checkout_root(folders, first)
        if root is not None:
            is_package = folders[root] in self._packages if self._knows_packages else not is_script
            if root >= shared or is_package or folders[root] == self._main_package:
                return root
        for at in range(first, len(folders)):
            if folders[at] == self._main_package or (at >= shared and folders[at] in self._packages):
                return at
        return max(first, shared)


def _program_among(files: Iterable[str], script: str) -> str:
    """The script's path. If no stack has it, as in a worker or a test, the outermost file that is not installed."""
    paths = (file.replace("\\", "/") for file in files if not file.startswith("<"))
    own = [path for path in paths if not _INSTALLED.match(path) and not _LAUNCHER.search(path)]
    return next((path for path in own if without_folders(path) == script), own[0] if own else "")


def _checkout_root(folders: list[str], first: int) -> int | None:
    """Where the package begins in the two usual layouts, `transformers/src/transformers` and `DeepSpeed/deepspeed`."""
    root = max((at + 1 for at in range(first, len(folders) - 1) if folders[at] == "src"), default=None)
    for at in range(max(root or first, 1), len(folders)):
        if folders[at].lower() == folders[at - 1].lower().replace("-", "_"):
            return at
    return root
