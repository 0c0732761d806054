"""Drawing and shrinking with Hypothesis. Results depend only on the seed, not on its profiles."""

import contextlib
from collections.abc import Callable, Sequence
from random import Random
from typing import TypeVar

import hypothesis
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample
from hypothesis.internal.conjecture.providers import HypothesisProvider

from gradharness.hooking.patching import patched

T = TypeVar("T")
Point = tuple[int, ...]


def examples(strategy: st.SearchStrategy[T], count: int, seed: int) -> list[T]:
    """Return `count` examples, or fewer if the strategy has no more."""
    drawn: list[T] = []

    def keep(example: T) -> bool:
        drawn.append(example)
        return False

    find(strategy, keep, count, seed)
    return drawn


def find(
    strategy: st.SearchStrategy[T], holds: Callable[[T], bool], count: int, seed: int
) -> T | None:
    """Return the simplest example that satisfies `holds`, or None if none of `count` draws does."""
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
    # Hypothesis would mix in literals from the source of imported modules, and cache them on disk.
    no_constants = patched(
        HypothesisProvider, "_maybe_draw_constant", lambda _: lambda *_, **__: None
    )
    with no_constants, contextlib.suppress(NoSuchExample):
        return hypothesis.find(strategy, holds, settings=settings, random=Random(seed))
    return None


def shrink(start: Point, floors: Sequence[int], holds: Callable[[Point], bool]) -> Point:
    """Return a minimal point between `floors` and `start`. Both it and `start` satisfy `holds`."""
    started = False

    def from_start(point: Point) -> bool:
        nonlocal started
        started = started or point == start
        return started and holds(point)

    # Hypothesis shrinks only what it drew itself, so nearly every draw is clamped to `start`.
    def coordinate(floor: int, top: int) -> st.SearchStrategy[int]:
        return st.integers(floor, top + 2**40).map(lambda n: min(n, top))

    return find(st.tuples(*map(coordinate, floors, start)), from_start, 1000, seed=0) or start
