"""Call stacks as a tree of frames, so that a call costs a few look-ups and each stack is stored once."""

import json
import linecache
import os
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType

from probe import torch_internals
from probe.store.schema import NONE
from probe.store.writer import StepWriter

_PROBE = f"{Path(__file__).parents[1]}{os.sep}"
_MAX_SITES = 100_000


@dataclass(slots=True, eq=False)
class Site:
    """One frame at one instruction, under the frames that called it."""

    outer: "Site | None" = None
    code: CodeType | None = None  # held so that its id, which keys `inner`, is not reused
    line: int = 0
    in_recomputation: bool = False
    inner: "dict[tuple[int, int], Site]" = field(default_factory=dict)
    stored: int = NONE


class Stacks:
    def __init__(self, writer: StepWriter) -> None:
        self._writer = writer
        self._root, self._size = Site(), 0

    def locate(self, frame: FrameType | None, known_frame: FrameType | None, known_site: Site | None) -> Site:
        """The walk ends at a frame whose site is known: that of the enclosing module's call."""
        frames = []
        while frame is not None and frame is not known_frame:
            frames.append(frame)
            frame = frame.f_back
        site = self._root if frame is None or known_site is None else known_site
        for frame in reversed(frames):
            site = site.inner.get((id(frame.f_code), frame.f_lasti)) or self._grow(site, frame)
        return site

    def store(self, site: Site | None) -> int:
        """The string that holds a site's frames, up to the nearest outer site that is stored."""
        if site is None or site.stored != NONE:
            return NONE if site is None else site.stored
        frames: list[tuple[str, int, str]] = []
        outer = site
        while outer.stored == NONE and outer.code is not None and outer.outer is not None:
            if not outer.code.co_filename.startswith((_PROBE, "<frozen runpy")):
                frames.insert(0, (outer.code.co_filename, outer.line, outer.code.co_name))
            outer = outer.outer
        entry: dict[str, object] = {"outer": outer.stored, "frames": frames}
        for file, line, _ in reversed(frames):
            if not file.startswith(torch_internals.TORCH_FOLDER):
                entry["source"] = (file, line, linecache.getline(file, line).strip()[:200])
                break
        site.stored = self._writer.string(json.dumps(entry, separators=(",", ":")))
        return site.stored

    def _grow(self, outer: Site, frame: FrameType) -> Site:
        self._size += 1
        if self._size > _MAX_SITES:  # generated code can make new sites without end
            self._root, self._size = Site(), 0
        site = Site(
            outer, frame.f_code, frame.f_lineno or 0, outer.in_recomputation or torch_internals.is_recomputation(frame)
        )
        outer.inner[id(frame.f_code), frame.f_lasti] = site
        return site
