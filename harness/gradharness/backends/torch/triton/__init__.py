"""Triton kernels: interpreted on the simulated device, and under our control on a real one.

Nothing here is imported, nor is Triton, until the user's code imports Triton.
"""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager

from gradharness.hooking.after_import import after_import

_evaluations: list[None] = []


@functools.cache
def install() -> None:
    """Hook Triton for good. Outside our runs, a launch on a real GPU goes on as it always did."""
    after_import("triton", lambda: importlib.import_module(f"{__name__}.hooks").install())


@contextmanager
def evaluating() -> Iterator[None]:
    """Mark one of our runs, in which no timing may decide which configuration a kernel has."""
    _evaluations.append(None)
    try:
        yield
    finally:
        _evaluations.pop()


def is_evaluating() -> bool:
    return bool(_evaluations)
