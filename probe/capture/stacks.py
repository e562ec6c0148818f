"""Call stacks as a tree, so that a call costs one look-up and each stack is stored once."""

import functools
import json
import linecache
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Protocol

from probe import extensions, redaction, torch_internals
from probe.store.event_log import InternTable
from probe.store.schema import NONE
from probe.store.writer import StepWriter

_PROBE = f"{Path(__file__).parents[1]}{os.sep}"
_VENDOR = f"{os.sep}torch_npu{os.sep}"  # it replaces functions of torch, and is as little the program's as torch is
_TRITON = f"{os.sep}triton{os.sep}runtime{os.sep}"
_MAX_SITES = 20_000  # generated code can make new ones without end


@dataclass(slots=True, eq=False)
class Site:
    """The frames from one call down to a call inside it, each at one instruction."""

    outer: "Site | None" = None
    codes: tuple[CodeType, ...] = ()  # held so that their ids, which key `inner`, are not reused
    members: str = ""  # of its JSON object
    in_recomputation: bool = False
    is_torchs_own: bool = False  # none of these frames is the program's
    inner: "dict[Hashable, Site]" = field(default_factory=dict)


class _Tree:
    """Outlives a step, since the next one will call from the same places."""

    def __init__(self) -> None:
        self.root, self.size = Site(), 0

    def grow(self, outer: Site, key: Hashable, frame: FrameType | None, known_frame: FrameType | None) -> Site:
        self.size += 1
        if self.size > _MAX_SITES:
            self.root, self.size = Site(), 0
        frames: list[FrameType] = []
        while frame is not None and frame is not known_frame:
            frames.append(frame)
            frame = frame.f_back
        in_recomputation = outer.in_recomputation or any(map(torch_internals.is_recomputation, frames))
        codes = tuple(frame.f_code for frame in frames)
        is_torchs_own = all(code.co_filename.startswith((torch_internals.TORCH_FOLDER, _PROBE)) for code in codes)
        site = Site(outer if outer.codes else None, codes, _describe(frames), in_recomputation, is_torchs_own)
        outer.inner[key] = site
        return site


def _describe(frames: list[FrameType]) -> str:
    return _describe_places([(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in reversed(frames)])


def _describe_places(places: Sequence[tuple[str, int, str]]) -> str:
    places = [place for place in places if not place[0].startswith((_PROBE, "<frozen runpy"))]
    members: dict[str, object] = {"frames": places}
    for file, line, _ in reversed(places):
        if not file.startswith(torch_internals.TORCH_FOLDER) and _VENDOR not in file and _TRITON not in file:
            members["source"] = (file, line, redaction.source(linecache.getline(file, line).strip()[:2000])[:200])
            break
    return json.dumps(members, separators=(",", ":"))[1:-1]


_tree = _Tree()


class Located(Protocol):
    """A call that is running."""

    frame: FrameType | None
    site: Site | None


def locate(innermost: FrameType, enclosing: Located | None) -> Site:
    """The walk ends at a frame whose site is known: that of the enclosing call."""
    known_frame = enclosing.frame if enclosing else None
    key, has_met = _path_of(innermost, known_frame)
    outer = (has_met and enclosing and enclosing.site) or _tree.root
    return outer.inner.get(key) or _tree.grow(outer, key, innermost, known_frame)


def _path_in_python(frame: FrameType | None, known_frame: FrameType | None, /) -> tuple[Hashable, bool]:
    """What identifies the frames up to the known one, and whether that was among them."""
    key: tuple[int, ...] = ()
    while frame is not known_frame and frame is not None:
        key += (id(frame.f_code), frame.f_lasti)
        frame = frame.f_back
    return key, frame is not None


_path_of: Callable[[FrameType, FrameType | None], tuple[Hashable, bool]] = _path_in_python
if extensions.is_usable("probe.capture._reading"):
    from probe.capture._reading import path_of as _path_of


@functools.lru_cache(maxsize=_MAX_SITES)
def traced_site(outer: Site | None, places: tuple[tuple[str, int, str], ...]) -> Site:
    """For a call in compiled code, whose frames existed only while it was traced."""
    return Site(outer, members=_describe_places(places))


def stored_sites(writer: StepWriter) -> InternTable[Site | None, int]:
    """The string that holds each site's frames, and refers to that of the site above it."""

    def store(site: Site | None) -> int:
        unstored = []
        while site is not None and site not in numbers:  # a loop, since the program's stack may be deep
            unstored.append(site)
            site = site.outer
        number = NONE if site is None else numbers[site]
        for site in reversed(unstored):
            number = numbers[site] = writer.strings[f'{{"outer":{number},{site.members}}}']
        return number

    numbers = InternTable(store)
    return numbers
