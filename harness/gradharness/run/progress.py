"""Showing on a terminal that a long check is still at work."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

_QUIET_SECONDS = 3
_CLEAR_LINE = "\r\x1b[K"


@dataclass
class _Progress:
    started: float = field(default_factory=time.monotonic)
    check: str = "the first run"
    runs: int = 0
    is_shown: bool = False


_progress: ContextVar[_Progress | None] = ContextVar("progress", default=None)


@contextmanager
def showing_progress() -> Iterator[None]:
    token = _progress.set(progress := _Progress())
    try:
        yield
    finally:
        _progress.reset(token)
        if progress.is_shown:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


def now_checking(name: str) -> None:
    if progress := _progress.get():
        progress.check = name


def count_run() -> None:
    if (progress := _progress.get()) is None:
        return
    progress.runs += 1
    seconds = time.monotonic() - progress.started
    if seconds > _QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
        line = f"gradharness: {progress.check}, {progress.runs} runs of f, {seconds:.0f} s"
        print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
        progress.is_shown = True
