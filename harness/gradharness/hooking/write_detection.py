"""Detecting in-place changes to inputs, outputs and cotangents."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gradharness.core.dtypes import HostArray
from gradharness.core.names import Phase
from gradharness.core.source_lines import Site
from gradharness.core.trees import Array
from gradharness.hooking.recorder import quiet

Role: TypeAlias = Literal["input", "cotangent", "output"]


@dataclass(frozen=True)
class Write:
    phase: Phase
    role: Role
    path: str  # for a cotangent, its output's


@dataclass(frozen=True)
class RuleWrite:
    """A hand-written rule changed the cotangent that it was given."""

    rule: str
    site: Site | None


@dataclass(frozen=True, eq=False)
class Snapshot:
    """An array that the passes must not change, and the values that it had."""

    role: Role
    path: str
    was: HostArray
    array: Array


_rule_writes: ContextVar[list[RuleWrite] | None] = ContextVar("rule_writes", default=None)


def changed_since(
    fetch_beside: Callable[[Array, HostArray], HostArray],
    snapshots: Sequence[Snapshot],
    phase: Phase,
) -> dict[Snapshot, Write]:
    with quiet():
        changed = [one for one in snapshots if _differ(fetch_beside(one.array, one.was), one.was)]
    return {one: Write(phase, one.role, one.path) for one in changed}


def _differ(one: HostArray, other: HostArray) -> bool:
    """Compare bit for bit, except that all NaNs are alike: a cast to bfloat16 changes theirs."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return True
    same = np.array_equal(_bits(one), _bits(other))
    return not (same or (np.isnan(one).any() and np.array_equal(one, other, equal_nan=True)))


def _bits(values: HostArray) -> HostArray:
    return np.ravel(values).view(f"i{min(values.itemsize, 8)}")


@contextmanager
def collecting_rule_writes(found: list[RuleWrite]) -> Iterator[None]:
    """Collect what `detect_rule_writes` finds. It reads from the device, so guards must be off."""
    token = _rule_writes.set(found)
    try:
        yield
    finally:
        _rule_writes.reset(token)


def collects_rule_writes() -> bool:
    return _rule_writes.get() is not None


@contextmanager
def detect_rule_writes(
    cotangents: Sequence[Array],
    read: Callable[[Array], HostArray | None],
    rule: str,
    site: Site | None,
) -> Iterator[None]:
    """Compare a rule's cotangents before and after its call. `read` gives None if it cannot."""
    if (found := _rule_writes.get()) is None:
        yield
        return
    before = [read(cotangent) for cotangent in cotangents]
    yield
    for was, now in zip(before, map(read, cotangents), strict=True):
        if was is not None and now is not None and _differ(now, was):
            found.append(RuleWrite(rule, site))
