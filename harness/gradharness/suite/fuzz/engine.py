"""Hypothesis, made to depend on a seed alone: not on profiles, a database or loaded modules."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import TypeVar
from unittest import mock

import hypothesis
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample
from hypothesis.internal.conjecture.providers import HypothesisProvider

T = TypeVar("T")
Point = tuple[int, ...]


def examples(strategy: st.SearchStrategy[T], count: int, seed: int) -> list[T]:
    """What Hypothesis draws; fewer than `count` if the strategy has no more."""
    drawn: list[T] = []

    def keep(example: T) -> bool:
        drawn.append(example)
        return False

    find(strategy, keep, count, seed)
    return drawn


def find(
    strategy: st.SearchStrategy[T], holds: Callable[[T], bool], count: int, seed: int
) -> T | None:
    """The simplest example for which `holds`, if one of `count` draws leads to it."""
    settings = hypothesis.settings(
        backend="hypothesis",
        database=None,
        deadline=None,
        derandomize=False,
        max_examples=max(count, 1),
        phases=[Phase.generate, Phase.shrink],
        print_blob=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    with _without_constants(), contextlib.suppress(NoSuchExample):
        return hypothesis.find(strategy, holds, settings=settings, random=Random(seed))
    return None


def shrink(start: Point, floors: Sequence[int], holds: Callable[[Point], bool]) -> Point:
    """A least point between `floors` and `start` for which `holds`, as it does for `start`."""
    started = False

    def from_start(point: Point) -> bool:
        nonlocal started
        started = started or point == start
        return started and holds(point)

    # Hypothesis shrinks only what it drew. Whatever it draws above the start stands for the start.
    def coordinate(floor: int, top: int) -> st.SearchStrategy[int]:
        return st.integers(floor, top + 2**40).map(lambda n: min(n, top))

    return find(st.tuples(*map(coordinate, floors, start)), from_start, 1000, seed=0) or start


@contextlib.contextmanager
def _without_constants() -> Iterator[None]:
    """Hypothesis mixes in literals from the source of whatever is imported, cached on disk."""
    with mock.patch.object(HypothesisProvider, "_maybe_draw_constant", _no_constant):
        yield


def _no_constant(*_: object, **__: object) -> None:
    return None
