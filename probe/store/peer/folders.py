"""Finds `step<N>/rank<R>/` and `step<N>/proc<pid>/`, wherever they have been moved to."""

import collections
import re
from pathlib import Path

from probe.store.peer.entries import DATA_FILES
from probe.store.peer.reader import PeerReader

_PROCESS = re.compile(r"rank(\d*)|proc\d+")


def peer_readers(path: Path) -> list[PeerReader]:
    """`path` is a dump folder, one step's folder, one process's folder, or the JSON file in that."""
    if path.is_file():
        folders = [path.parent] if path.name in DATA_FILES else []
    elif any((path / name).exists() for name in DATA_FILES):
        folders = [path]
    else:
        steps = [path, *(folder for folder in path.glob("step*") if folder.is_dir())]
        folders = sorted(f for step in steps for f in step.iterdir() if _PROCESS.fullmatch(f.name) and f.is_dir())
    places = {folder: _place(folder.resolve()) for folder in folders}
    # A process that records before it joins its group leaves a `proc` folder beside the ranks.
    with_ranks = collections.Counter(step for folder, (step, _) in places.items() if folder.name.startswith("rank"))
    world_size = 1 + max((rank for _, rank in places.values()), default=0)
    readers = [PeerReader(folder, step, rank, world_size) for folder, (step, rank) in places.items()]
    return [r for r in readers if not (r.path.name.startswith("proc") and with_ranks[r.step] and r.is_empty)]


def _place(folder: Path) -> tuple[int, int]:
    step, process = re.match(r"step(\d+)", folder.parent.name), _PROCESS.fullmatch(folder.name)
    return int(step[1]) if step else 0, int(process[1] or 0) if process else 0
