"""Spreading NumPy's work on large arrays over the machine's cores."""

import contextvars
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

_WORTH_THREADS = 2**22  # elements
_CHUNK = 2**18  # elements that stay in a core's cache


def each(work: Callable[[T], U], items: Iterable[T], elements: int) -> list[U]:
    """Return `work` of each item, in order. `elements` is how many they hold together."""
    if elements < _WORTH_THREADS:
        return list(map(work, items))
    threads = min(os.cpu_count() or 1, 16, 2 * elements // _WORTH_THREADS)  # Each is slow to start.
    with ThreadPoolExecutor(threads) as pool:
        # The context holds NumPy's handling of overflow.
        futures = [pool.submit(contextvars.copy_context().run, work, item) for item in items]
    return [future.result() for future in futures]


def is_one_chunk(size: int) -> bool:
    return size < _WORTH_THREADS


def in_chunks(work: Callable[[slice], U], size: int) -> list[U]:
    """Return `work` of each part of a vector. The parts depend on its size alone."""
    step = (size or 1) if is_one_chunk(size) else _CHUNK
    return each(work, (slice(start, start + step) for start in range(0, size or 1, step)), size)
