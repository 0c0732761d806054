"""From a direction along which a gradient is wrong to one coordinate, and what f is like there."""

import numpy as np
import numpy.typing as npt

from gradharness.oracle.claim import Claim, Gap
from gradharness.oracle.coordinates import Vector
from gradharness.oracle.surface import BFLOAT16, dot, norm, random_direction, shortened

_WORTH_GUESSING = 64
_HALVINGS = 9
_PARTS = 8


def only(direction: Vector, coordinates: npt.ArrayLike | slice) -> Vector:
    chosen = coordinates if isinstance(coordinates, slice) else np.asarray(coordinates)
    part = np.zeros(direction.size)
    part[chosen] = direction[chosen]
    return part


def worst_coordinate(claim: Claim, direction: Vector, gap: Gap) -> tuple[int, bool]:
    """The coordinate that most of the error leads to, and whether it accounts for all of it."""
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
            if (
                abs(claim.residual(only(direction, [largest]), gap.step))
                > share * gap.error / 8
                > 0
            ):
                return largest, False
        first, second = np.array_split(suspects, 2)
        part = claim.residual(only(direction, first), gap.step)
        suspects, residual = max((first, part), (second, residual - part), key=lambda p: abs(p[1]))
    return int(suspects[0]), abs(residual - whole) < abs(whole) / 100


def _guess(
    claim: Claim, direction: Vector, suspects: npt.NDArray[np.intp], residual: float, gap: Gap
) -> npt.NDArray[np.intp]:
    """If one suspect is at fault, weighting each by its position scales the error by that one's."""
    weighted = np.zeros(direction.size)
    weighted[suspects] = direction[suspects] * np.linspace(0, 1, suspects.size)
    position = np.nan_to_num(claim.residual(weighted, gap.step) / residual).clip(0, 1)
    centre = round(position * (suspects.size - 1))
    reach = int(suspects.size * min(gap.bar / gap.error, 1 / 4))
    return suspects[max(centre - reach, 0) : centre + reach + 1]


def stair_width(claim: Claim, direction: Vector, gap: Gap) -> float | None:
    """The width of the stairs, if f climbs in stairs no wider than bfloat16's along `direction`.

    That is what rounding inside f looks like. On one stair the slope is sharp, but is not f's.
    """
    longer = (claim.measured(direction, step) for step in (BFLOAT16, BFLOAT16 / 32))
    if all(abs(slope - gap.right) < gap.error / 4 for slope in longer):
        return None
    ahead = _jump(claim, direction, gap.right, gap)
    behind = ahead and _jump(claim, -direction, -gap.right, gap)
    width = max(ahead, behind) / gap.error if ahead and behind else None
    return width if width and width <= 4 * BFLOAT16 else None  # Else the jumps are f's own.


def _jump(claim: Claim, direction: Vector, slope: float, gap: Gap) -> float | None:
    """The height of a discontinuity close by that could hide an error as large as the gap's."""
    surface = claim.surface

    def unexplained(step: float) -> float:
        return dot(claim.cotangent, surface.at(direction, step) - surface.y) - slope * step

    noise = 8 * norm(claim.noise)
    steps = (1.1 * BFLOAT16 / 8**rung for rung in reversed(range(9)))
    for high in (step for step in steps if step > 2**_HALVINGS * surface.epsilon):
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
    """Whether f is differentiable among the values tied with this one.

    The median of three equal values has no kink along any line, and yet has no gradient.
    """
    x = claim.surface.x
    tied = np.flatnonzero((np.abs(x) == abs(x[coordinate])) & (scale > 0))
    if tied.size < 2:
        return True
    direction = shortened(np.abs(random_direction(rng, scale)) * np.where(x < 0, -1, 1))
    parts = np.array_split(rng.permutation(tied), min(tied.size, _PARTS))
    apart = sum(claim.measured(only(direction, part), gap.step) for part in parts)
    together = claim.measured(only(direction, tied), gap.step)
    return abs(together - apart) < gap.error / 16 + 16 * gap.bar


def is_smooth(claim: Claim, scale: Vector, rng: np.random.Generator) -> bool:
    """Whether f has slopes along the coordinates in `scale`, and they add up as a gradient's do."""
    one, other = random_direction(rng, scale), random_direction(rng, scale)
    slopes = []
    for direction in (one, other, one + other):
        slope = claim.surface.slope(direction)
        yardstick = np.abs(slope.value) + claim.surface.noise / claim.surface.epsilon
        if slope.kinked.any() or not (slope.bar <= 1e-4 * yardstick + 1e-9).all():
            return False
        slopes.append(slope)
    excess = np.abs(slopes[0].value + slopes[1].value - slopes[2].value)
    return bool((excess <= sum(4 * slope.bar + 1e-7 * abs(slope.value) for slope in slopes)).all())
