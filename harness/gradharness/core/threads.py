"""Spreading NumPy's work on large arrays over the machine's cores."""

import contextvars
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gradharness.core.device_arrays import host_elements
from gradharness.core.dtypes import HostArray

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


def is_one_chunk(vector: HostArray) -> bool:
    return host_elements([vector]) < _WORTH_THREADS


def in_chunks(work: Callable[[slice], U], vector: HostArray) -> list[U]:
    """Return `work` of each part of a vector. The parts do not depend on the number of cores."""
    if is_one_chunk(vector):
        return [work(slice(None))]
    starts = range(0, vector.size, _CHUNK)
    return each(work, (slice(start, start + _CHUNK) for start in starts), vector.size)
