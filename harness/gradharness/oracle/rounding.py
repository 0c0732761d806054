"""What rounding can do to a computation, measured by repeating it at points close by."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from gradharness.core.dtypes import HostArray, epsilon, is_inexact
from gradharness.core.leaves import Leaf
from gradharness.oracle.coordinates import Coordinates, Vector
from gradharness.oracle.surface import FLOAT64, random_direction

Values: TypeAlias = Mapping[str, HostArray]  # by path
Computation: TypeAlias = Callable[[Sequence[Leaf]], Values | None]  # None where it is undefined

_SHAKES = 4
# A fourth divided difference, with unit norm. Evenly spaced rounding errors would often cancel.
_NODES = (0, -13 / 8, -6 / 8, 5 / 8, 17 / 8)
_DIVIDED = [1 / math.prod(a - b for b in _NODES if b != a) for a in _NODES]
_WEIGHTS = [weight / math.hypot(*_DIVIDED) for weight in _DIVIDED]
_WHISKER = 2.0**-23  # Moves every bit that float64 rounds, and reaches almost no kink.
_REROLL = 2.0**-9  # Moves the bits that 16-bit and TF32 arithmetic round.


@dataclass(frozen=True)
class Mismatch:
    path: str
    found: HostArray
    right: HostArray
    allowed: HostArray
    excess: HostArray  # the error as a multiple of what is allowed; NaN where it was not measured


def precision_of(dtypes: Iterable[str]) -> float:
    """That of the coarsest inexact dtype among these."""
    return max((epsilon(dtype) for dtype in set(dtypes) if is_inexact(dtype)), default=FLOAT64)


def ulps(precision: float) -> float:
    """The relative error that any computation may have. 16-bit kernels accumulate in 32 bits."""
    return precision * (4 if precision > 1e-4 else 64 if precision > FLOAT64 else 2**16)


def underflow(array: HostArray) -> float:
    """Devices flush what is smaller to zero. In float16, subnormal numbers are everyday values."""
    limits = np.finfo(array.dtype if array.dtype.kind in "fc" else float)
    return 8 * float(limits.smallest_subnormal if limits.bits == 16 else limits.smallest_normal)


def magnitude(array: HostArray) -> HostArray:
    """A fresh array of absolute values, with zero for what is not finite."""
    size = np.abs(array if array.dtype.kind in "fc" else array.astype(float))
    size = np.asarray(size, np.promote_types(size.dtype, np.float32))
    return size if np.isfinite(size.max(initial=0)) else np.where(np.isfinite(size), size, 0)


def mismatch(path: str, found: HostArray, right: HostArray, allowed: HostArray) -> Mismatch | None:
    inexact = found.dtype.kind in "fc" or right.dtype.kind in "fc"
    error = np.abs(found - right) if inexact else found != right
    if (error <= allowed).all():
        return None
    same = (found == right) | (np.isnan(found) & np.isnan(right))
    if found.dtype.kind == "f" and right.dtype.kind == "f":
        same |= found == (right + np.copysign(allowed, right)).astype(found.dtype)  # overflow
    excess = np.where(same, 0, np.nan_to_num(error / allowed, nan=np.inf, posinf=np.inf))
    if not (excess > 1).any():
        return None
    return Mismatch(path, found, right, np.broadcast_to(allowed, excess.shape), excess)


@dataclass(frozen=True)
class Probe:
    leaves: Sequence[Leaf]
    exact: Computation  # takes the leaves widened
    own: Computation
    seed: int

    @cached_property
    def right(self) -> Values | None:
        return self.exact([leaf.widened() for leaf in self.leaves])

    def conditioning(self, precision: float) -> Values:
        """How far the exact result moves when the inputs move by a few units in the last place."""
        # Between two sides, and not from the point itself, where a faulty gradient may be singular.
        steps = 2 * precision, -2 * precision
        moved = [
            self._combine(self._exact_at(space, *(s * direction for s in steps)), (1 / 2, -1 / 2))
            for space, direction in self._directions(_SHAKES, wide=True)
        ]
        return self._largest(moved)

    def cancellation(self, precision: float) -> Values:
        """The noise of the computation in float64, scaled up to `precision`."""
        fourth_differences = [
            self._combine(
                self._exact_at(space, *(k * _WHISKER * direction for k in _NODES)),
                _WEIGHTS,
            )
            for space, direction in self._directions(3, wide=True)
        ]
        largest = max(float(magnitude(r).max(initial=0)) for r in (self.right or {}).values())
        of_float64 = max(1e-9 * largest, 1e-13)
        # Anything larger comes from float32 inside, which does not scale, or else from a kink.
        return {
            path: np.where(
                noise < of_float64,
                noise * precision / FLOAT64,
                noise * (noise < 1e-6 * largest),
            )
            for path, noise in self._largest(fourth_differences).items()
        }

    def scatter(self, precision: float) -> Values:
        """The part of the own computation's error that jumps about from point to point.

        Arithmetic in fewer bits than the dtype has, such as TF32, shows here. A wrong formula does
        not, since its error changes smoothly.
        """

        def error(leaves: Sequence[Leaf]) -> Values | None:
            exact = self.exact([leaf.widened() for leaf in leaves])
            return self._combine([self.own(leaves), exact], (1, -1))

        here, step, bends = error(self.leaves), max(_REROLL, 2 * precision), []
        for space, direction in self._directions(2, wide=False):
            sides = [error(space.leaves_at(space.point + k * step * direction)) for k in (1, -1)]
            bends.append(self._combine([here, *sides], (-1, 1 / 2, 1 / 2)))
        return self._largest(bends)

    def _directions(self, count: int, *, wide: bool) -> Iterator[tuple[Coordinates, Vector]]:
        leaves = [leaf.widened() for leaf in self.leaves] if wide else self.leaves
        space = Coordinates(leaves, {leaf.path for leaf in leaves if leaf.grad})
        rng = np.random.default_rng([self.seed, 3])
        scale = np.where(space.point == 0, 0, space.scale(0))  # A zero is exact in every dtype.
        return ((space, random_direction(rng, scale)) for _ in range(count))

    def _exact_at(self, space: Coordinates, *moves: Vector) -> list[Values | None]:
        return [
            self.exact(space.leaves_at(space.point + move)) if move.any() else self.right
            for move in moves
        ]

    @staticmethod
    def _combine(results: Sequence[Values | None], weights: Sequence[float]) -> Values | None:
        """Their weighted sum. The weights add up to zero, so the first is taken out beforehand."""
        defined = [result for result in results if result is not None]
        if len(defined) < len(results):
            return None
        terms = list(zip(weights, defined, strict=True))
        origin = {path: first + np.float64(0) for path, first in defined[0].items()}
        return {p: np.asarray(sum(w * (r[p] - origin[p]) for w, r in terms[1:])) for p in origin}

    def _largest(self, samples: Sequence[Values | None]) -> Values:
        """One element's samples may all be small by chance, so it also gets the typical size."""
        pooled = {}
        for path, right in (self.right or {}).items():
            sizes = [magnitude(sample[path]) for sample in samples if sample is not None]
            largest = np.asarray(np.max([np.zeros(right.shape), *sizes], axis=0))
            pooled[path] = largest + (np.median(largest) if largest.size else 0)
        return pooled
