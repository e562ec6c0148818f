"""Writing a file under another name first, so that neither a failure nor a kill leaves half of it."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def drafted(path: Path, *, overwrite: bool = True, sole_writer: bool = False) -> Iterator[Path]:
    """Yields a hidden name to write to, which becomes `path` if the block succeeds.

    Without `overwrite`, a `path` that exists by then raises FileExistsError. A `sole_writer` of the path uses the same
    hidden name in each process, so that the drafts of killed runs do not pile up.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = "tmp" if sole_writer else f"{os.getpid()}.tmp"
    draft = path.with_name(f".{path.name:.50}.{suffix}")  # the whole name may be at the file system's limit already
    try:
        yield draft
        if overwrite:
            draft.replace(path)
        else:
            _publish_new(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _publish_new(draft: Path, path: Path) -> None:
    """A link, unlike a rename, fails if the name is taken."""
    try:
        os.link(draft, path)
    except OSError:  # some file systems have no hard links
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, "the file exists", str(path)) from None
        draft.rename(path)
