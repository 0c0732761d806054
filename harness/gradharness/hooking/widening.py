"""The switch for a run that is float64 throughout, in which a narrow dtype stands for a 64-bit one.

It holds for every thread, since a framework may run a backward pass on one of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from gradharness.core.dtypes import widest

NARROW = ("float16", "bfloat16", "float32", "complex64")

_runs: list[set[str]] = []


@contextmanager
def widening() -> Iterator[set[str]]:
    """Widen the runs that start inside. Yield the dtypes that have been replaced so far."""
    _runs.append(set())
    try:
        yield _runs[-1]
    finally:
        _runs.pop()


def is_widened() -> bool:
    return bool(_runs)


def replace_dtype(dtype: str) -> str:
    """Return the 64-bit dtype to use for a narrow one, and note that f asked for that."""
    for replaced in _runs:
        replaced.add(dtype)
    return widest(dtype)
