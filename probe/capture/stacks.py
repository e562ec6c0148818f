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
_MAX_SITES = 50_000  # generated code can make new ones without end


@dataclass(slots=True, eq=False)
class Site:
    """One frame at one instruction, under the frames that called it."""

    outer: "Site | None" = None
    code: CodeType | None = None  # held so that its id, which keys `inner`, is not reused
    frame: str = ""  # as JSON; empty for one of the probe's own
    source: str = ""  # as JSON; empty for one of torch's too
    in_recomputation: bool = False
    inner: "dict[tuple[int, int], Site]" = field(default_factory=dict)


class _Tree:
    """Outlives a step, since the next one will call from the same places."""

    def __init__(self) -> None:
        self.root, self.size = Site(), 0

    def grow(self, outer: Site, frame: FrameType) -> Site:
        self.size += 1
        if self.size > _MAX_SITES:
            self.root, self.size = Site(), 0
        code, line = frame.f_code, frame.f_lineno or 0
        site = Site(outer, code, in_recomputation=outer.in_recomputation or torch_internals.is_recomputation(frame))
        if not (file := code.co_filename).startswith((_PROBE, "<frozen runpy")):
            site.frame = json.dumps((file, line, code.co_name), separators=(",", ":"))
            if not file.startswith(torch_internals.TORCH_FOLDER):
                site.source = json.dumps((file, line, linecache.getline(file, line).strip()[:200]))
        outer.inner[id(code), frame.f_lasti] = site
        return site


_tree = _Tree()


class Stacks:
    def __init__(self, writer: StepWriter) -> None:
        self._writer = writer
        self._stored: dict[Site | None, int] = {None: NONE}

    def locate(self, frame: FrameType | None, known_frame: FrameType | None, known_site: Site | None) -> Site:
        """The walk ends at a frame whose site is known: that of the enclosing module's call."""
        frames = []
        while frame is not None and frame is not known_frame:
            frames.append(frame)
            frame = frame.f_back
        site = _tree.root if frame is None or known_site is None else known_site
        for frame in reversed(frames):
            site = site.inner.get((id(frame.f_code), frame.f_lasti)) or _tree.grow(site, frame)
        return site

    def store(self, site: Site | None) -> int:
        """The string that holds a site's frames, up to the nearest outer site that is stored."""
        if (known := self._stored.get(site)) is not None:
            return known
        if len(self._stored) > _MAX_SITES:
            self._stored = {None: NONE}
        frames, source, outer = [], "", site
        while outer is not None and outer not in self._stored:
            frames.append(outer.frame)
            source, outer = source or outer.source, outer.outer
        text = f'{{"outer":{self._stored[outer]},"frames":[{",".join(filter(None, reversed(frames)))}]'
        index = self._stored[site] = self._writer.string(f'{text},"source":{source}}}' if source else f"{text}}}")
        return index
