"""Narrowing an error down to one coordinate, and testing f for rounding and kinks there."""

import math

import numpy as np
import numpy.typing as npt

from gradharness.oracle.coordinates import Vector, dot, norm, only, random_direction, truncated
from gradharness.oracle.slopes import Claim, Gap, LocalFunction
from gradharness.oracle.thresholds import BFLOAT16, FLAT_ERROR_BAR, FLOAT64_RTOL, SMOOTH_ERROR_BAR

_WORTH_GUESSING = 64  # suspects; fewer are simply bisected
_HALVINGS = 9
_TIE_GROUPS = 8
_LARGEST_COUNT = 2.0**40  # Beyond this a float64 is too often whole by chance.


def worst_coordinate(claim: Claim, direction: Vector, gap: Gap) -> tuple[int, bool]:
    """Return the coordinate with most of the error, and whether it accounts for all of it."""
    whole = residual = gap.right - gap.found
    suspects = np.flatnonzero(direction)
    guessing, largest_tried = True, False
    while suspects.size > 1:
        if guessing and suspects.size > _WORTH_GUESSING:
            near = _guess(claim, direction, suspects, residual, gap)
            part = claim.residual(only(direction, near), gap.step)
            if guessing := abs(part - residual) < abs(residual) / 10:
                suspects, residual = near, part
            continue
        if suspects.size > _WORTH_GUESSING and not largest_tried:
            # An error that is spread over all elements is at its worst in the largest.
            largest_tried, largest = True, int(np.abs(claim.gradient * direction).argmax())
            share = abs(claim.gradient[largest] * direction[largest]) / (gap.size or np.inf)
            error = abs(claim.residual(only(direction, [largest]), gap.step))
            if error > share * gap.error / 8 > 0:
                return largest, False
        first, second = np.array_split(suspects, 2)
        part = claim.residual(only(direction, first), gap.step)
        suspects, residual = max((first, part), (second, residual - part), key=lambda p: abs(p[1]))
    return int(suspects[0]), abs(residual - whole) < abs(whole) / 100


def _guess(
    claim: Claim, direction: Vector, suspects: npt.NDArray[np.intp], residual: float, gap: Gap
) -> npt.NDArray[np.intp]:
    """Return the suspects near the wrong one, supposing that only one is wrong.

    Weighting each suspect by its position then scales the error by the wrong one's position.
    """
    weighted = np.zeros(direction.size, like=direction)
    weighted[suspects] = direction[suspects] * np.linspace(0, 1, suspects.size)
    position = np.nan_to_num(claim.residual(weighted, gap.step) / residual).clip(0, 1)
    centre = round(position * (suspects.size - 1))
    reach = int(suspects.size * min(gap.error_bar / gap.error, 1 / 4))
    return suspects[max(centre - reach, 0) : centre + reach + 1]


def rounding_width(claim: Claim, direction: Vector, gap: Gap) -> float | None:
    """Return the distance between jumps, if f is a staircase no coarser than bfloat16's.

    That is what rounding inside f looks like. Between two jumps, finite differences have a small
    error bar and yet the wrong slope.
    """
    longer = (claim.measured(direction, step) for step in (BFLOAT16, BFLOAT16 / 32))
    if all(abs(slope - gap.right) < gap.error / 4 for slope in longer):
        return None
    ahead = _jump(claim, direction, gap.right, gap)
    behind = ahead and _jump(claim, -direction, -gap.right, gap)
    width = max(ahead, behind) / gap.error if ahead and behind else None
    return width if width and width <= 4 * BFLOAT16 else None  # Else the jumps are f's own.


def is_whole_valued(f: LocalFunction, direction: Vector) -> bool:
    """Return whether the outputs that move are whole numbers, as those of a floor are."""
    there = f.at(direction, BFLOAT16 / math.pi)  # At a round step any product could be whole.
    moving = np.array([f.y, there])[:, there != f.y]
    return bool(moving.size and (moving % 1 == 0).all() and np.abs(moving).max() < _LARGEST_COUNT)


def _jump(claim: Claim, direction: Vector, slope: float, gap: Gap) -> float | None:
    """Return the height of a nearby discontinuity that could explain the gap, if there is one."""

    def unexplained(step: float) -> float:
        return dot(claim.cotangent, claim.f.at(direction, step) - claim.f.y) - slope * step

    noise = 8 * norm(claim.noise)
    steps = (1.1 * BFLOAT16 / 8**power for power in reversed(range(9)))
    for high in (step for step in steps if step > 2**_HALVINGS * claim.f.epsilon):
        if abs(total := unexplained(high)) > max(gap.error * high / 4, noise):
            break
    else:
        return None
    low, at_low, at_high = 0.0, 0.0, total
    for _ in range(_HALVINGS):
        at_middle = unexplained(middle := (low + high) / 2)
        if abs(at_middle - at_low) > abs(at_high - at_middle):
            high, at_high = middle, at_middle
        else:
            low, at_low = middle, at_middle
    height = abs(at_high - at_low)  # Of a continuous change, next to nothing is left by now.
    return height if height > max(abs(total) / 32, noise) else None


def slopes_add_up(
    claim: Claim, coordinate: int, scale: Vector, gap: Gap, rng: np.random.Generator
) -> bool:
    """Return whether f is differentiable among the values tied with this one.

    The median of three equal values has no kink along any line, and yet has no gradient.
    """
    x = claim.f.x
    tied = np.flatnonzero((np.abs(x) == abs(x[coordinate])) & (scale > 0))
    if tied.size < 2:
        return True
    direction = truncated(np.abs(random_direction(rng, scale)) * np.where(x < 0, -1, 1))
    parts = np.array_split(rng.permutation(np.asarray(tied)), min(tied.size, _TIE_GROUPS))
    apart = sum(claim.measured(only(direction, part), gap.step) for part in parts)
    together = claim.measured(only(direction, tied), gap.step)
    return abs(together - apart) < gap.error / 16 + 16 * gap.error_bar


def is_smooth(claim: Claim, scale: Vector, rng: np.random.Generator) -> bool:
    """Return whether f has slopes along the coordinates in `scale`, and they are additive."""
    one, other = random_direction(rng, scale), random_direction(rng, scale)
    slopes = []
    for direction in (one, other, one + other):
        slope = claim.f.slope(direction)
        size = np.abs(slope.value) + claim.f.noise / claim.f.epsilon
        if (
            slope.kinked.any()
            or not (slope.error_bar <= SMOOTH_ERROR_BAR * size + FLAT_ERROR_BAR).all()
        ):
            return False
        slopes.append(slope)
    excess = np.abs(slopes[0].value + slopes[1].value - slopes[2].value)
    allowed = sum(4 * slope.error_bar + FLOAT64_RTOL * abs(slope.value) for slope in slopes)
    return bool((excess <= allowed).all())
