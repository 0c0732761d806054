"""Telling a dependency's lines from the project's, so that a finding can give both."""

import functools
import linecache
import sys
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Literal

from gradharness.core.results import RelatedLine
from gradharness.core.source_lines import Site, is_users

_INSTALLED = {"site-packages", "dist-packages"}
# The parts of the frameworks that compute. The others pass a call on, and their lines say nothing.
_LIBRARIES = (
    *("cupyx.", "jax._src.scipy.", "jax._src.third_party.", "scipy."),
    *("torch.distributions.", "torch.functional", "torch.nn.", "torch.optim."),
)
_PLUMBING = ("scipy._lib.", "torch.nn.modules.module")

_Frame = tuple[str, Site]  # a module's name, and the line that runs in it


@functools.cache
def installed_name(file: str) -> str | None:
    """Return the path of a file of an installed package, as in "scipy/linalg/_basic.py"."""
    parts = Path(file).parts
    inside = list(takewhile(lambda part: part not in _INSTALLED, reversed(parts)))
    return "/".join(reversed(inside)) if len(inside) < len(parts) else None


def related_on_stack(site: Site | None) -> RelatedLine | None:
    """Return the line on this thread's stack that goes with an event at `site`."""
    return _related(site, _described(walk_stack(sys._getframe(1))))


def related_in_traceback(site: Site | None, error: BaseException) -> RelatedLine | None:
    return _related(site, reversed(list(_described(walk_tb(error.__traceback__)))))


def related_line(role: Literal["inside", "called from"], site: Site) -> RelatedLine:
    return RelatedLine(role, *site, linecache.getline(*site).strip() or None)


def _related(site: Site | None, frames: Iterable[_Frame]) -> RelatedLine | None:
    """Return the project's line for a site in a dependency, else the line of a library it called.

    The frames are given innermost first.
    """
    in_dependency, library = site and installed_name(site.file), None
    for module, line in frames:
        if module.startswith(("_pytest.", "gradharness.plugin.")):
            break
        if module.startswith(_LIBRARIES) and not module.startswith(_PLUMBING):
            library = library or line
        elif is_users(module) and in_dependency and not installed_name(line.file):
            return related_line("called from", line)
        elif is_users(module) and not in_dependency:
            library = library if site in (line, None) else None
            break
    return related_line("inside", library) if library and not in_dependency else None


def _described(frames: Iterable[tuple[FrameType, int]]) -> Iterator[_Frame]:
    for frame, line in frames:
        yield str(frame.f_globals.get("__name__", "")), Site(frame.f_code.co_filename, line)
