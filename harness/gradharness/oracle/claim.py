"""A gradient that is claimed for a surface, and how far it is from a measured slope."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gradharness.oracle.coordinates import Vector
from gradharness.oracle.surface import Slope, Surface, dot, norm


class Gap(NamedTuple):
    """The slope of `<cotangent, f>` along one direction, measured and claimed."""

    right: float
    found: float
    bar: float  # the error bar of `right`
    size: float  # of the terms that `found` is the sum of
    step: float  # one at which a plain central difference is good
    slope: Slope  # of each output
    kinked: bool = False

    @property
    def error(self) -> float:
        return abs(self.right - self.found)


@dataclass(frozen=True)
class Claim:
    surface: Surface
    cotangent: Vector
    gradient: Vector
    rtol: float  # an error smaller than this is no fault
    atol: float = 0.0
    rounding: float = 0.0  # the gradient's own error, relative to its largest entry

    @cached_property
    def noise(self) -> Vector:
        return self.cotangent * self.surface.noise

    def with_gradient(self, gradient: Vector) -> Self:
        return replace(self, gradient=gradient)

    def gap(self, direction: Vector, slope: Slope) -> Gap:
        used = self.cotangent != 0
        bars = np.where(used, self.cotangent * slope.bar, 0)
        bar, terms = norm(bars), self.gradient * direction
        step = float(slope.step[np.abs(self.cotangent * slope.value).argmax()])
        return Gap(
            right=dot(self.cotangent, slope.value),
            found=float(terms.sum()),
            bar=bar,
            size=norm(terms),
            step=step / (8 if self.surface.is_wide else 2),
            slope=slope,
            kinked=norm(bars[slope.kinked]) > bar / 2,
        )

    def measured(self, direction: Vector, step: float) -> float:
        """The slope by one central difference."""
        change = self.surface.at(direction, step) - self.surface.at(direction, -step)
        return dot(self.cotangent, change) / (2 * step)

    def residual(self, direction: Vector, step: float) -> float:
        return self.measured(direction, step) - dot(self.gradient, direction)
