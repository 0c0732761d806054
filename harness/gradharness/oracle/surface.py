"""Slopes of a function along a direction, each with an error bar."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from gradharness.oracle.coordinates import Mask, Vector

FLOAT64, FLOAT32, TF32, BFLOAT16 = 2.0**-52, 2.0**-23, 2.0**-10, 2.0**-7
_LONGEST_STEP = 0.25
_FINE_RUNGS = 4
_SHARP_ENOUGH = 1e-3
_KINK_MARGIN = 100  # Kinks can nearly cancel in the second difference, yet add up in the first.


class Slope(NamedTuple):
    """The derivative of every output along one direction."""

    value: Vector
    bar: Vector
    step: Vector  # where each output was best resolved
    kinked: Mask  # whose left and right slopes differ
    rounded: bool = False  # whether some outputs were seen to move in stairs


class _Rung(NamedTuple):
    step: float
    value: Vector
    bar: Vector
    kink: Vector  # half the gap between the left and the right slope
    steady: Mask  # whether that is as at the rung below, which noise and curvature never are
    soaring: Mask  # whether the slope grows as the step shrinks, as it does on a jump


@dataclass(frozen=True)
class Surface:
    """A function near one point. `f` gives NaN where it is not defined."""

    f: Callable[[Vector], Vector]
    x: Vector
    y: Vector
    epsilon: float = FLOAT64  # the precision that f works in

    @property
    def is_wide(self) -> bool:
        return self.epsilon == FLOAT64

    @cached_property
    def noise(self) -> Vector:
        """Each output's rounding error. A small output is often a difference of typical ones."""
        noise = np.abs(self.y)
        noise += noise.sum() / (4 * noise.size or 1)
        noise *= self.epsilon / 2
        return noise

    def at(self, direction: Vector, step: float) -> Vector:
        point = direction * step
        point += self.x
        return self.f(point)

    def secant(self, direction: Vector, step: float) -> Vector:
        return (self.at(direction, step) - self.at(direction, -step)) / (2 * step)

    def unrefined(self, secant: Vector, step: float) -> Slope:
        """One central difference as a slope, with rounding as the only error that is known."""
        shape = secant.shape
        return Slope(secant, self.noise / step, np.broadcast_to(step, shape), np.zeros(shape, bool))

    def ladder(self) -> list[float]:
        """Every step worth trying, finest first. Powers of two, so that taking one is exact."""
        finest = math.floor(math.log2(self.epsilon) * 2 / 3)
        longest = round(math.log2(_LONGEST_STEP))
        exponents = range(longest, min(finest, longest - 3) - 1, -3 if self.is_wide else -1)
        return [2.0**exponent for exponent in reversed(exponents)]

    def slope(self, direction: Vector, steps: Sequence[float] | None = None) -> Slope:
        """The best rung of a ladder of steps, for each output.

        Going up, a longer step is trusted only if it agrees with what the finer ones found.
        """
        size, steps = self.y.size, steps or self.ladder()
        fine = steps[min(_FINE_RUNGS, len(steps) - 3)]
        best, coarse = _unknown(size), _unknown(size)
        was_steady = np.zeros(size, bool)
        rungs = self._rungs(direction, steps)
        finest = list(islice(rungs, 2))
        climbing = ~np.logical_and.reduce([rung.soaring for rung in finest])
        for rung in chain(finest, rungs):
            agreeing = np.abs(rung.value - best.value) <= rung.bar + best.bar
            _keep_sharper(best, rung, climbing & agreeing)
            _keep_sharper(coarse, rung, climbing & (rung.value != 0) & (rung.step > fine))
            # In few bits, two rungs in a row can agree by chance.
            kinked = rung.steady if self.is_wide else rung.steady & was_steady
            on_kink = climbing & kinked & (best.bar > rung.kink)  # Else it is only nearby.
            best.kinked[on_kink] = True
            best.bar[on_kink] = _KINK_MARGIN * rung.kink[on_kink]
            climbing, was_steady = climbing & ~kinked, rung.steady
        # Rounding can feign a slope at the finest steps, mostly zero, that longer ones belie.
        belied = np.abs(coarse.value - best.value) > coarse.bar + best.bar
        feigned = ~best.kinked & (coarse.bar < np.inf) & ((best.value == 0) | (best.step <= fine))
        if not (feigned & belied & (coarse.bar < np.abs(coarse.value) * _SHARP_ENOUGH)).any():
            return best
        for kept, new in zip(best[:3], coarse[:3], strict=True):
            np.copyto(kept, new, where=feigned)
        return best._replace(rounded=True)

    def _rungs(self, direction: Vector, steps: Sequence[float]) -> Iterator[_Rung]:
        """Richardson extrapolation. The scatter of finer rungs is noise that longer ones share."""
        ratio, scatter = steps[1] / steps[0], np.zeros(self.y.size)
        odd, even = self._differences(direction, steps[0])
        finer: tuple[Vector, Vector] | None = None
        for step in steps[:-1]:
            next_odd, next_even = self._differences(direction, step * ratio)
            value = odd + (odd - next_odd) / (ratio**2 - 1)
            bend = even + (even - next_even) / (ratio - 1)  # Curvature cancels; a kink stays.
            if finer is not None:
                change, kink, floor = np.abs(value - finer[0]), np.abs(bend), self.noise / step
                scatter = np.fmax(scatter, np.where(change < np.inf, change * step / ratio, 0))
                bar = 2 * (change + kink + floor) + 4 * scatter / step
                steady = (np.abs(bend - finer[1]) < kink / 32) & (kink > 16 * floor)
                soaring = (finer[0] / value > ratio**0.4) & (np.abs(value) > 1024 * floor)
                yield _Rung(step, value, bar, kink, steady, soaring)
            finer, odd, even = (value, bend), next_odd, next_even

    def _differences(self, direction: Vector, step: float) -> tuple[Vector, Vector]:
        """The mean of the two one-sided slopes, and half the gap between them."""
        ahead, behind = self.at(direction, step) - self.y, self.at(direction, -step) - self.y
        return (ahead - behind) / (2 * step), (ahead + behind) / (2 * step)


def _unknown(size: int) -> Slope:
    return Slope(np.zeros(size), np.full(size, np.inf), np.ones(size), np.zeros(size, bool))


def _keep_sharper(slope: Slope, rung: _Rung, where: Mask) -> None:
    sharper = where & (rung.bar < slope.bar)
    for kept, new in ((slope.value, rung.value), (slope.bar, rung.bar), (slope.step, rung.step)):
        np.copyto(kept, new, where=sharper)


def around(step: float) -> list[float]:
    """A short ladder, for when a good step is already known."""
    return [step / 64, step / 8, step, step * 8]


def random_direction(rng: np.random.Generator, scale: Vector) -> Vector:
    """Both signs, and never near zero, so that no coordinate goes unprobed."""
    # Random bits under a fixed exponent: between 1/2 and 1 in size, at a fraction of the cost.
    bits = rng.bit_generator.random_raw((scale.size + 1) // 2).view(np.uint32)[: scale.size]
    bits &= np.uint32(0x807FFFFF)
    bits |= np.uint32(0x3F000000)
    return shortened(scale * bits.view(np.float32))


def shortened(direction: Vector) -> Vector:
    """Cut to 16 bits in place, so that adding a step along it to the point does not round."""
    direction.view(np.int64)[...] &= -1 << 37
    return direction


def norm(vector: Vector) -> float:
    total = dot(vector, vector)
    if 1e-280 < total < 1e280 or not vector.size:
        return math.sqrt(total)
    largest = float(np.abs(vector).max())  # The squares left the range of float64.
    return largest * norm(vector / largest) if 0 < largest < math.inf else largest


def dot(a: Vector, b: Vector) -> float:
    """Not through BLAS, whose threads spin against the framework's."""
    return float(np.einsum("i,i", a, b))
