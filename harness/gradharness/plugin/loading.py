"""Loading what lives until the run ends, without the garbage collector walking it over and over."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from gradharness.backends import get_backend
from gradharness.backends.protocol import Backend


@contextmanager
def collector_paused() -> Iterator[None]:
    """What is made inside is left out of later collections too."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if enabled:
            gc.enable()


@functools.cache
def load_backend(name: str, device: str) -> Backend:
    """Walking a framework's objects is a large part of a short run, and frees none of them."""
    with collector_paused():
        return get_backend(name, device)
