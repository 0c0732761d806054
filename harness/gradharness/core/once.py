"""A cache that calls its function only once, even if several threads ask at the same time."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")


def once(make: Callable[..., T]) -> "functools._lru_cache_wrapper[T]":
    """Like `functools.cache`, but threads that call during the first call wait for its result."""
    lock, made = threading.RLock(), functools.cache(make)

    @functools.cache  # so that later calls take no lock
    @functools.wraps(make)
    def first(*arguments: Hashable) -> T:
        with lock:
            return made(*arguments)

    return first
