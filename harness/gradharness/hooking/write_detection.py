"""Writes to arrays that a pass was only lent."""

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
class Loan:
    """An array that the passes have to leave as it was."""

    role: Role
    path: str
    was: HostArray
    array: Array


_rule_writes: ContextVar[list[RuleWrite] | None] = ContextVar("rule_writes", default=None)


def writes_to(
    fetch: Callable[[Array], HostArray], lent: Sequence[Loan], phase: Phase
) -> dict[Loan, Write]:
    with quiet():
        changed = [loan for loan in lent if _differ(fetch(loan.array), loan.was)]
    return {loan: Write(phase, loan.role, loan.path) for loan in changed}


def _differ(one: HostArray, other: HostArray) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    return one.shape != other.shape or not np.array_equal(_bits(one), _bits(other))


def _bits(values: HostArray) -> HostArray:
    return np.ravel(values).view(f"u{min(values.itemsize, 8)}")


@contextmanager
def noting_rule_writes(found: list[RuleWrite]) -> Iterator[None]:
    """This reads every rule's cotangents from the device, so it is no part of a guarded run."""
    token = _rule_writes.set(found)
    try:
        yield
    finally:
        _rule_writes.reset(token)


def notes_rule_writes() -> bool:
    return _rule_writes.get() is not None


@contextmanager
def lending(
    cotangents: Sequence[Array],
    read: Callable[[Array], HostArray | None],
    rule: str,
    site: Site | None,
) -> Iterator[None]:
    """Around the call of a hand-written rule. `read` gives None for an array that it cannot."""
    if (found := _rule_writes.get()) is None:
        yield
        return
    before = [read(cotangent) for cotangent in cotangents]
    yield
    for was, now in zip(before, map(read, cotangents), strict=True):
        if was is not None and now is not None and _differ(now, was):
            found.append(RuleWrite(rule, site))
