"""Measuring the rounding error of a computation, by repeating it at nearby points."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce, wraps
from itertools import islice
from typing import TypeAlias, TypeVar

import numpy as np

from gradharness.core.device_arrays import as_array, host_elements
from gradharness.core.dtypes import HostArray
from gradharness.core.leaves import Leaf
from gradharness.core.threads import each
from gradharness.oracle.coordinates import Coordinates, Stream, Vector, moved, random_direction
from gradharness.oracle.thresholds import FLOAT64, TF32

T = TypeVar("T")
Values: TypeAlias = Mapping[str, HostArray]  # by path
Computation: TypeAlias = Callable[[Sequence[Leaf]], Values | None]  # None where it is undefined

# A fourth divided difference, with unit norm. Evenly spaced rounding errors would often cancel.
_NODES = (0, -13 / 8, -6 / 8, 5 / 8, 17 / 8)
_DIVIDED = [1 / math.prod(a - b for b in _NODES if b != a) for a in _NODES]
_WEIGHTS = [weight / math.hypot(*_DIVIDED) for weight in _DIVIDED]
_STEP_FLOAT64 = 2.0**-23  # Moves every bit that float64 rounds, and reaches almost no kink.
_STEP_16_BIT = 2.0**-9  # Moves the bits that 16-bit and TF32 arithmetic round.
_PIECE = 2**17  # elements


def by_path(work: Callable[[str], T], arrays: Values) -> dict[str, T]:
    return dict(zip(arrays, each(work, arrays, host_elements(arrays.values())), strict=True))


def for_all(holds: Callable[[str], object], arrays: Values) -> bool:
    """Return whether something holds for each path. If not, the first usually shows it."""
    paths = iter(arrays)
    return all(map(holds, islice(paths, 1))) and all(
        each(holds, paths, host_elements(arrays.values()))
    )


def magnitude(array: HostArray) -> HostArray:
    """Return a fresh array of absolute values, with zero for what is not finite."""
    size = np.abs(array if array.dtype.kind in "fc" else array.astype(float))
    size = as_array(size, np.promote_types(size.dtype, np.float32))
    return size if np.isfinite(size.max(initial=0)) else np.where(np.isfinite(size), size, 0)


def rms(array: HostArray) -> float:
    return float(max_and_rms(array)[1])


def max_and_rms(array: HostArray, other: HostArray | None = None) -> HostArray:
    """Return the largest and the rms size of the finite elements, after subtracting `other`."""
    largest, squares, count = 0.0, 0.0, 0
    for part, *others in pieces(array) if other is None else pieces(array, other):
        sizes = magnitude(as_array(part - others[0] if others else part))
        largest, count = max(largest, float(sizes.max(initial=0))), count + sizes.size
        squares += float(np.square(sizes, dtype=float).sum())
    return np.array([largest, math.sqrt(squares / (count or 1))])


def pieces(*arrays: HostArray) -> Iterator[Sequence[HostArray]]:
    """Yield matching parts of the arrays that fit a core's cache, which makes NumPy much faster."""
    size = min(host_elements([array]) for array in arrays)
    if size <= _PIECE or any(array.shape != arrays[0].shape for array in arrays):
        yield arrays
    else:
        flat = [array.ravel() for array in arrays]
        yield from ([x[start : start + _PIECE] for x in flat] for start in range(0, size, _PIECE))


def _once(measure: Callable[..., Values]) -> Callable[..., Values]:
    """Keep a probe's measurement, since the variants of one run are compared under it too."""

    @wraps(measure)
    def kept(probe: "RoundingProbe", *args: object) -> Values:
        if (key := (measure, *args)) not in probe.measured:
            probe.measured[key] = measure(probe, *args)
        return probe.measured[key]

    return kept


@dataclass(frozen=True)
class RoundingProbe:
    """One computation at one point. Each method returns a size for every element."""

    leaves: Sequence[Leaf]
    exact: Computation  # takes the leaves in float64
    own: Computation  # takes them in their own dtypes
    seed: int
    measured: dict[tuple[object, ...], Values] = field(default_factory=dict, init=False)

    @cached_property
    def exact_result(self) -> Values | None:
        return self.exact([leaf.widened() for leaf in self.leaves])

    @_once
    def jitter(self, step: float, least: float) -> Values:
        """Return how far each own array differs across the point: at most, and in rms.

        That holds rounding, conditioning, and each ReLU or maximum that such a move flips. An
        input moves by `step` times its own size plus `least`.
        """

        def on_both_sides(index: int) -> list[Leaf]:
            leaf, rng = self.leaves[index], Stream.ROUNDING.generator(self.seed + index)
            space = Coordinates([leaf], {leaf.path} if leaf.grad else ())
            move = random_direction(rng, space.scale(least) * (bool(least) | (space.point != 0)))
            points = (moved(space.point, move, sign * step) for sign in (1, -1))
            return [space.leaves_at(space.within_bounds(point))[0] for point in points]

        elements = host_elements(leaf.value for leaf in self.leaves)
        sides = zip(*each(on_both_sides, range(len(self.leaves)), elements), strict=True)
        one, other = map(self.own, sides)
        if not (one and other):
            return {}
        return by_path(lambda path: max_and_rms(one[path], other[path]), one)

    @_once
    def conditioning(self, epsilon: float) -> Values:
        """Return how far the exact result moves when the inputs move by their last bits."""
        # Between two sides, and not from the point itself, where a faulty gradient may be singular.
        steps = 2 * epsilon, -2 * epsilon
        changes = [
            self._combine(self._exact_at(space, *(s * direction for s in steps)), (1 / 2, -1 / 2))
            for space, direction in self._directions(4, in_float64=True)
        ]
        return self._largest(changes)

    @_once
    def cancellation(self, epsilon: float) -> Values:
        """Return the noise of the computation in float64, scaled up to `epsilon`."""
        fourth_differences = [
            self._combine(
                self._exact_at(space, *(k * _STEP_FLOAT64 * direction for k in _NODES)),
                _WEIGHTS,
            )
            for space, direction in self._directions(3, in_float64=True)
        ]
        largest = max(
            float(magnitude(r).max(initial=0)) for r in (self.exact_result or {}).values()
        )
        of_float64 = max(1e-9 * largest, 1e-13)
        # Anything larger comes from float32 inside, which does not scale, or else from a kink.
        return {
            path: np.where(
                noise < of_float64,
                noise * epsilon / FLOAT64,
                noise * (noise < 1e-6 * largest),
            )
            for path, noise in self._largest(fourth_differences).items()
        }

    @_once
    def scatter(self, epsilon: float) -> Values:
        """Return the part of the own dtype's error that varies erratically from point to point.

        Arithmetic in fewer bits than the dtype has, such as TF32, shows here. A wrong formula does
        not, since its error changes smoothly.
        """
        step, bends = max(_STEP_16_BIT, 2 * epsilon), []
        # A fault's error bends on a kink, so keep to one side where three steps are still short.
        nodes = (1, 2, 3) if epsilon < TF32 else (-1, 0, 1)
        here = self._error_at(self.leaves) if 0 in nodes else None
        for space, direction in self._directions(2, in_float64=False):
            points = (space.leaves_at(space.point + k * step * direction) for k in nodes)
            errors = [self._error_at(x) if k else here for k, x in zip(nodes, points, strict=True)]
            bends.append(self._combine(errors, (1 / 2, -1, 1 / 2)))
        return self._largest(bends)

    def errors_nearby(self, epsilon: float, count: int) -> list[Values]:
        """Return the own dtype's signed errors at points a few roundings away."""
        directions = self._directions(count, in_float64=False)
        points = (space.leaves_at(space.point + 3 * epsilon * move) for space, move in directions)
        return [errors for errors in map(self._error_at, points) if errors]

    def _error_at(self, leaves: Sequence[Leaf]) -> Values | None:
        exact = self.exact([leaf.widened() for leaf in leaves])
        return self._combine([exact, self.own(leaves)], (-1, 1))

    def _directions(self, count: int, *, in_float64: bool) -> Iterator[tuple[Coordinates, Vector]]:
        leaves = [leaf.widened() for leaf in self.leaves] if in_float64 else self.leaves
        space = Coordinates(leaves, {leaf.path for leaf in leaves if leaf.grad})
        rng = Stream.ROUNDING.generator(self.seed)
        scale = np.where(space.point == 0, 0, space.scale(0))  # A zero is exact in every dtype.
        return ((space, random_direction(rng, scale)) for _ in range(count))

    def _exact_at(self, space: Coordinates, *moves: Vector) -> list[Values | None]:
        return [
            self.exact(space.leaves_at(space.point + move)) if move.any() else self.exact_result
            for move in moves
        ]

    @staticmethod
    def _combine(results: Sequence[Values | None], weights: Sequence[float]) -> Values | None:
        """Return the weighted sum. The weights add up to zero, so the first is subtracted."""
        defined = [result for result in results if result is not None]
        if len(defined) < len(results):
            return None
        terms = list(zip(weights, defined, strict=True))
        origin = {path: first + np.float64(0) for path, first in defined[0].items()}
        return {p: as_array(sum(w * (r[p] - origin[p]) for w, r in terms[1:])) for p in origin}

    def _largest(self, samples: Sequence[Values | None]) -> Values:
        """Return each element's largest sample plus the median, as all may be small by chance."""
        pooled = {}
        for path, right in (self.exact_result or {}).items():
            sizes = [magnitude(sample[path]) for sample in samples if sample is not None]
            zeros = np.zeros(right.shape, like=as_array(right))
            largest = as_array(reduce(np.maximum, sizes, zeros))
            pooled[path] = largest + (np.median(largest) if largest.size else 0)
        return pooled
