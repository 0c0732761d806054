"""Finite differences along a direction, with error bars, and a gradient's distance from them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple, Self

import numpy as np

from gradharness.oracle.coordinates import Mask, Vector, dot, moved, norm, sum_and_norm
from gradharness.oracle.thresholds import FLOAT64, KINK_MARGIN, WIDEST_ERROR_BAR

_LONGEST_STEP = 0.25
_TINY_STEPS = 4  # how many of the shortest steps may be lost to rounding inside f


class Slope(NamedTuple):
    """The derivative of every output along one direction."""

    value: Vector
    error_bar: Vector
    step: Vector  # at which each output was best resolved
    kinked: Mask  # the outputs whose left and right slopes differ
    rounded: bool = False  # whether f was seen to round some outputs to fewer bits


class _Estimate(NamedTuple):
    """The slope of every output at one step size."""

    step: float
    value: Vector
    error_bar: Vector
    kink: Vector  # half the gap between the left and the right slope
    steady: Mask  # whether `kink` is as at the step before, which noise and curvature never are
    diverging: Mask  # whether the slope grows as the step shrinks, as it does on a jump


@dataclass(frozen=True)
class LocalFunction:
    """A function of one real vector near the point `x`, where it gives `y`."""

    call: Callable[[Vector], Vector]  # gives NaN where the function is not defined
    x: Vector
    y: Vector
    epsilon: float = FLOAT64  # of the arithmetic that the function works in

    @property
    def is_float64(self) -> bool:
        return self.epsilon == FLOAT64

    @cached_property
    def noise(self) -> Vector:
        """Each output's rounding error. A small output is often a difference of typical ones."""
        noise = np.abs(self.y)
        noise += noise.sum() / (4 * noise.size or 1)
        noise *= self.epsilon / 2
        return noise

    def at(self, direction: Vector, step: float) -> Vector:
        return self.call(moved(self.x, direction, step))

    def central_difference(self, direction: Vector, step: float) -> Vector:
        return (self.at(direction, step) - self.at(direction, -step)) / (2 * step)

    def as_slope(self, difference: Vector, step: float) -> Slope:
        """Wrap one central difference. Its error bar covers rounding, but not curvature."""
        steps, kinked = np.broadcast_to(step, difference.shape), np.zeros(difference.shape, bool)
        return Slope(difference, self.noise / step, steps, kinked)

    def slope(self, direction: Vector, steps: Sequence[float] | None = None) -> Slope:
        """Estimate the slope at a range of step sizes, and keep the best for each output.

        A longer step is trusted only if it agrees with what the shorter ones found.
        """
        size, steps = self.y.size, steps or self._all_steps()
        tiny = steps[min(_TINY_STEPS, len(steps) - 3)]
        best, coarse = _unknown(size), _unknown(size)
        was_steady = np.zeros(size, bool)
        estimates = self._estimates(direction, steps)
        finest = list(islice(estimates, 2))
        active = ~np.logical_and.reduce([estimate.diverging for estimate in finest])
        for estimate in chain(finest, estimates):
            agreeing = np.abs(estimate.value - best.value) <= estimate.error_bar + best.error_bar
            _keep_better(best, estimate, active & agreeing)
            _keep_better(coarse, estimate, active & (estimate.value != 0) & (estimate.step > tiny))
            # In few bits, two steps in a row can agree by chance.
            kinked = estimate.steady if self.is_float64 else estimate.steady & was_steady
            on_kink = active & kinked & (best.error_bar > estimate.kink)  # Else it is only nearby.
            best.kinked[on_kink] = True
            best.error_bar[on_kink] = KINK_MARGIN * estimate.kink[on_kink]
            active, was_steady = active & ~kinked, estimate.steady
            if not active.any():
                break

        # Tiny steps can be lost to rounding and give a false slope, usually 0. If longer steps
        # clearly disagree, use them.
        disagree = np.abs(coarse.value - best.value) > coarse.error_bar + best.error_bar
        clearly = coarse.error_bar < np.abs(coarse.value) * WIDEST_ERROR_BAR
        doubtful = (
            ~best.kinked & (coarse.error_bar < np.inf) & ((best.value == 0) | (best.step <= tiny))
        )
        if not (doubtful & disagree & clearly).any():
            return best
        for kept, new in zip(best[:3], coarse[:3], strict=True):
            np.copyto(kept, new, where=doubtful)
        return best._replace(rounded=True)

    def _all_steps(self) -> list[float]:
        """Return every step worth trying, shortest first: powers of two, so that they are exact."""
        shortest = math.floor(math.log2(self.epsilon) * 2 / 3)
        longest = round(math.log2(_LONGEST_STEP))
        exponents = range(longest, min(shortest, longest - 3) - 1, -3 if self.is_float64 else -1)
        return [2.0**exponent for exponent in reversed(exponents)]

    def _estimates(self, direction: Vector, steps: Sequence[float]) -> Iterator[_Estimate]:
        """Yield a Richardson extrapolation for each step.

        The scatter between shorter steps measures the noise of f, which longer steps share.
        """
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
                error_bar = 2 * (change + kink + floor) + 4 * scatter / step
                steady = (np.abs(bend - finer[1]) < kink / 32) & (kink > 16 * floor)
                diverging = (finer[0] / value > ratio**0.4) & (np.abs(value) > 1024 * floor)
                yield _Estimate(step, value, error_bar, kink, steady, diverging)
            finer, odd, even = (value, bend), next_odd, next_even

    def _differences(self, direction: Vector, step: float) -> tuple[Vector, Vector]:
        """Return the mean of the two one-sided slopes, and half the gap between them."""
        ahead, behind = self.at(direction, step) - self.y, self.at(direction, -step) - self.y
        return (ahead - behind) / (2 * step), (ahead + behind) / (2 * step)


def _unknown(size: int) -> Slope:
    return Slope(np.zeros(size), np.full(size, np.inf), np.ones(size), np.zeros(size, bool))


def _keep_better(slope: Slope, estimate: _Estimate, where: Mask) -> None:
    better = where & (estimate.error_bar < slope.error_bar)
    np.copyto(slope.value, estimate.value, where=better)
    np.copyto(slope.error_bar, estimate.error_bar, where=better)
    np.copyto(slope.step, estimate.step, where=better)


def steps_around(step: float) -> list[float]:
    """Return a short range of steps, for when a good one is already known."""
    return [step / 64, step / 8, step, step * 8]


class Gap(NamedTuple):
    """The slope of `<cotangent, f>` along one direction, as measured and as the gradient has it."""

    right: float  # by finite differences
    found: float  # by the gradient
    error_bar: float  # of `right`
    size: float  # the norm of the terms that `found` is the sum of
    step: float  # one at which a plain central difference is good
    slope: Slope  # of each output
    kinked: bool = False
    shortened: bool = False  # whether longer steps cross kinks, so that nothing finer can be had

    @property
    def error(self) -> float:
        return abs(self.right - self.found)


@dataclass(frozen=True)
class Claim:
    """The claim that `gradient` is the gradient of `<cotangent, f>`."""

    f: LocalFunction
    cotangent: Vector
    gradient: Vector
    rtol: float  # an error smaller than this is no fault
    atol: float = 0.0
    rounding: float = 0.0  # the gradient's own error, relative to its largest entry

    @cached_property
    def noise(self) -> Vector:
        return self.cotangent * self.f.noise

    def with_gradient(self, gradient: Vector) -> Self:
        return replace(self, gradient=gradient)

    def gap(self, direction: Vector, steps: Sequence[float] | None = None) -> Gap:
        """Measure the slope along `direction`, and set the gradient's beside it."""
        slope = self.f.slope(direction, steps)
        error_bars = np.where(self.cotangent != 0, self.cotangent * slope.error_bar, 0)
        error_bar, (found, size) = norm(error_bars), sum_and_norm(self.gradient, direction)
        step = float(slope.step[np.abs(self.cotangent * slope.value).argmax()])
        return Gap(
            right=dot(self.cotangent, slope.value),
            found=found,
            error_bar=error_bar,
            size=size,
            step=step / (8 if self.f.is_float64 else 2),
            slope=slope,
            kinked=norm(error_bars[slope.kinked]) > error_bar / 2,
        )

    def measured(self, direction: Vector, step: float) -> float:
        """Return the slope by one central difference."""
        change = self.f.at(direction, step) - self.f.at(direction, -step)
        return dot(self.cotangent, change) / (2 * step)

    def residual(self, direction: Vector, step: float) -> float:
        return self.measured(direction, step) - dot(self.gradient, direction)
