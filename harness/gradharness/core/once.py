"""Things that a process must make only once, however many threads ask first."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")


def once(make: Callable[..., T]) -> "functools._lru_cache_wrapper[T]":
    """`functools.cache`, but threads that come during the first call wait for its result."""
    lock, made = threading.RLock(), functools.cache(make)

    @functools.cache  # so that later calls take no lock
    @functools.wraps(make)
    def first(*arguments: Hashable) -> T:
        with lock:
            return made(*arguments)

    return first
