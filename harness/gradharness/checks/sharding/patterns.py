"""Naming the mistake behind a wrong distributed gradient, by finding the repair that mends it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gradharness.backends.distributed import Parts
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.reference.finite_differences import FiniteDifferences
from gradharness.checks.sharding.replicas import axes_where, is_alike_along, whole
from gradharness.core.dtypes import HostArray
from gradharness.core.leaves import Leaf
from gradharness.core.ranks import UNNAMED


@dataclass
class Suspect:
    """The gradient of one leaf. `parts` is None if it came back on a single device."""

    trial: NumericTrial
    path: str
    cotangents: Mapping[str, Leaf]
    parts: Parts | None

    def why_replicas_differ(self) -> str:
        parts = self.parts
        assert parts is not None
        for due in _groups(axes_where(parts, "replicate")):
            total, over = whole(parts, summed=due), self._over(due)
            if self._is_right(total):
                return f"each rank has its own share, where the sum over {over} is due"
            if self._is_right(total / self._size(due)):
                if others := [a for a in parts.mesh if a not in due and self._is_summed_over(a)]:
                    return self._wrong_axis(others, due) + f", or else the mean over {over}"
                return f"each rank has its own share, where the mean over {over} is due"
            for other in (axis for axis in parts.mesh if axis not in due):
                if self._is_right(total / parts.mesh[other]):
                    return self._wrong_axis([other], due)
        differing = [a for a in axes_where(parts, "replicate") if not is_alike_along(parts, a)]
        if summed := [a for a in axes_where(parts, "shard") if is_alike_along(parts, a)]:
            return self._wrong_axis(summed, differing)
        return f"the replicas along {self._over(differing)} must all have the whole gradient"

    def mistake(self) -> str | None:
        """Complete "the gradient of x is ...", for one whose replicas agree. None if unknown."""
        found = self.trial.observation.gradients[self.path].value
        if self._is_right(found):
            return None
        for axes in _groups([axis for axis, size in self._mesh.items() if size > 1]):
            size, over = self._size(axes), self._over(axes)
            pattern = f"the right one on every rank\npattern: a factor of the group's size ({size})"
            if self._is_right(found / size):
                return f"{size} times {pattern}: one sum over {over} too many"
            if self._is_right(found * size):
                return f"1/{size} of {pattern}: a mean for a sum, or a forward sum too many"
        parts = self.parts
        if parts and (alike := [a for a in axes_where(parts, "shard") if is_alike_along(parts, a)]):
            return (
                f"the same on every rank along {self._over(alike)}, though each has another shard\n"
                "pattern: a sum over the wrong axis: each rank should keep its own part"
            )
        return None

    def _is_summed_over(self, axis: str) -> bool:
        return self.parts is not None and self._mesh[axis] > 1 and is_alike_along(self.parts, axis)

    def _wrong_axis(self, summed: Sequence[str], due: Sequence[str]) -> str:
        return (
            f"a sum over the wrong axis: over {self._over(summed)}, where that over "
            f"{self._over(due)} is due"
        )

    @cached_property
    def _differences(self) -> FiniteDifferences:
        return self.trial.reference.differences({self.path})

    def _is_right(self, gradient: HostArray) -> bool:
        return self._differences.looks_right(self.cotangents, {self.path: gradient})

    @property
    def _mesh(self) -> Mapping[str, int]:
        ranks = self.trial.problem.ranks
        return self.parts.mesh if self.parts else ranks.mesh if ranks else {}

    def _size(self, axes: Sequence[str]) -> int:
        return math.prod(self._mesh[axis] for axis in axes)

    def _over(self, axes: Sequence[str]) -> str:
        return "the ranks" if list(axes) == [UNNAMED] else " and ".join(map(repr, axes))


def _groups(axes: Sequence[str]) -> Iterator[tuple[str, ...]]:
    for count in range(1, len(axes) + 1):
        yield from itertools.combinations(axes, count)
