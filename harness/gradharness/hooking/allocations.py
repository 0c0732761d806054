"""Deciding what new memory holds, so that a result that depends on it shows every time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from gradharness.core.dtypes import HostArray
from gradharness.core.names import Phase
from gradharness.core.source_lines import Site, user_site


def poison(size: int) -> int:
    """Return bits that are a NaN in every float of this many bytes, and that no sum produces."""
    return 0x7FFB_7FFB_7FFB_7FFB >> 8 * (8 - size)


def is_poison(values: HostArray) -> HostArray:
    return np.asarray(values.view(f"u{values.itemsize}") == poison(values.itemsize))


@dataclass(eq=False)
class Allocations:
    """What the user's lines allocate without writing is poison, or else an ordinary number."""

    poisoned: Collection[Site] | None = None  # None stands for all
    sites: dict[Site, Phase | None] = field(default_factory=dict)  # those that ran


_requests: list[Allocations] = []


@contextmanager
def allocating(request: Allocations) -> Iterator[None]:
    _requests.append(request)
    try:
        yield
    finally:
        _requests.remove(request)


def wants_poison(phase: Phase | None = None) -> bool | None:
    """Report a call of `empty` or its kin. Return None if its memory is to be left as it is."""
    if not _requests or (site := user_site()) is None:
        return None
    request = _requests[-1]
    request.sites.setdefault(site, phase)
    return request.poisoned is None or site in request.poisoned
