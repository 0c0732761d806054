"""Verifying a whole gradient by finite differences along a few random directions.

One direction tests every coordinate at once, but a small entry can hide behind the large ones. So
each further round takes only the entries that the round before was too coarse for.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from gradharness.oracle.coordinates import Coordinates, Vector, dot, norm, only, random_direction
from gradharness.oracle.locate import rounding_width, slopes_add_up, worst_coordinate
from gradharness.oracle.slopes import Claim, Gap, steps_around
from gradharness.oracle.thresholds import (
    FLOAT32,
    FLOAT64_RTOL,
    NEGLIGIBLE,
    SMALLEST_FAULT,
    WIDEST_ERROR_BAR,
)

_ROUNDS = 4
_MOST_LEAVES_APART = 8  # On a kink, so few leaves are also verified one by one.
_SHORTEST_QUICK_STEP, _LONGEST_QUICK_STEP = 2.0**-22, 2.0**-14
_OBVIOUS = 100  # An error of this many error bars needs no better measurement.


@dataclass(frozen=True)
class Verdict:
    answer: Literal["right", "wrong", "kink", "unsure"]
    claim: Claim  # with the epsilon that f turned out to have
    direction: Vector
    gap: Gap
    coordinate: int | None = None  # a wrong one
    alone: bool = False  # whether that coordinate accounts for the whole error

    @property
    def resolution(self) -> float:
        """The error bar relative to the slope's terms."""
        gap = self.gap
        return gap.error_bar / gap.size if gap.size > gap.error_bar else 1.0


def verify(claim: Claim, space: Coordinates, scale: Vector, rng: np.random.Generator) -> Verdict:
    """Judge the claim on the coordinates whose `scale` is not zero."""
    first = _Round(claim, space, rng).judge(scale)
    if first.answer == "kink":
        return next(_faults_despite_kink(first.claim, space, scale, rng), first)
    if first.answer != "right":
        return first
    weights = np.abs(claim.gradient) * scale
    negligible = max(NEGLIGIBLE, first.claim.rounding) * float(weights.max())
    later = _Round(first.claim, space, rng, negligible)
    verdict, before = first, math.inf
    for _ in range(_ROUNDS - 1):
        resolved = verdict.gap.error + verdict.gap.error_bar
        # A single output is as noisy along any direction; several are not, as some stay still.
        floor = norm(claim.noise) * 10 / _LONGEST_QUICK_STEP if claim.noise.size == 1 else 0.0
        if not 0 < max(negligible, floor) < resolved < before / 10:
            break
        if not scale[small := np.flatnonzero(weights < resolved / SMALLEST_FAULT)].any():
            break
        verdict, before = later.judge(only(scale, small)), resolved
        if verdict.answer == "wrong":
            return verdict
    return first


def _faults_despite_kink(
    claim: Claim, space: Coordinates, scale: Vector, rng: np.random.Generator
) -> Iterator[Verdict]:
    """Yield what is wrong along the directions that a kink at zeros or ties leaves smooth."""
    x, round_ = claim.f.x, _Round(claim, space, rng)
    values, group, counts = np.unique(np.abs(x), return_inverse=True, return_counts=True)
    zero, tied = x == 0, (counts[group] > 1) & (x != 0)
    parts = [scale * chosen for chosen in (~zero & ~tied, zero, tied)]
    if len(space.spans) <= _MOST_LEAVES_APART:
        parts = [only(part, span) for part in parts for span in space.spans.values()]
    for part in parts:
        if part.any() and not np.array_equal(part, scale):
            verdict = round_.judge(part)
            if verdict.answer == "wrong":
                yield verdict
    if tied.any():
        # Equal values that move together stay equal, so their shares must add up to the whole.
        moves = np.sign(x) * random_direction(rng, values)[group]
        gap = claim.gap(together := np.where(tied & (scale > 0), moves, 0))
        allowed = 4 * gap.error_bar + max(claim.rtol, WIDEST_ERROR_BAR) * gap.size
        if not gap.kinked and gap.error > allowed:
            yield Verdict("wrong", claim, together, gap)


def _is_coarse(gap: Gap) -> bool:
    """Return whether there is a slope, but one resolved less well than float64 could."""
    return 10 * FLOAT64_RTOL * gap.size < gap.error_bar < gap.size


@dataclass(frozen=True)
class _Round:
    """Measurements on one set of coordinates, until they give a verdict."""

    claim: Claim
    space: Coordinates
    rng: np.random.Generator
    negligible: float = 0.0  # an error to ignore; zero except in a round for small entries

    def judge(self, scale: Vector) -> Verdict:
        verdicts: list[Verdict] = []
        for direction in self._directions(scale):
            verdict = self._along(direction, scale)
            if verdict.claim is not self.claim:  # The round was redone at another epsilon.
                return verdict
            if verdict.answer == "wrong" or self._is_enough(verdict):
                return verdict
            if verdict.answer == "kink" and all(other.answer != "right" for other in verdicts):
                return verdict
            verdicts.append(verdict)
        return min(verdicts, key=lambda v: (v.answer != "right", v.resolution))

    def _is_enough(self, verdict: Verdict) -> bool:
        """Return whether another direction could add nothing."""
        if self.negligible:
            return math.isfinite(verdict.gap.error_bar)
        return verdict.answer == "right" and not _is_coarse(verdict.gap)

    def _directions(self, scale: Vector) -> Iterator[Vector]:
        yield random_direction(self.rng, scale)
        # Other scales suit values near a pole, and small values that are added to large ones.
        for least in (0.0, 1.0):
            yield random_direction(self.rng, self.space.scale(least) * (scale > 0))

    def _along(self, direction: Vector, scale: Vector) -> Verdict:
        may_be_narrow = self.claim.f.is_float64 and not self.negligible
        for gap in self._gaps(direction):
            unsettled = self._is_suspect(gap) or not self._is_resolved(gap)
            if unsettled and gap.slope.rounded and may_be_narrow:
                return self._at_epsilon(FLOAT32).judge(scale)
            verdict = self._investigate(direction, gap, scale) if self._is_suspect(gap) else None
            if not (verdict and verdict.answer == "unsure" and verdict.claim is self.claim):
                break
        if verdict is None and _is_coarse(gap) and not self.negligible:
            # Errors of one sign, as from a constant factor, add up along the gradient's own signs.
            uphill = np.copysign(direction, self.claim.gradient)
            summed = self.claim.gap(uphill)
            summed = summed._replace(size=max(summed.size, abs(summed.found)))
            if self._is_suspect(summed):
                verdict = self._investigate(uphill, summed, scale)
        if verdict is not None:
            return verdict
        if self._is_resolved(gap):
            return Verdict("right", self.claim, direction, gap)
        return Verdict("kink" if gap.kinked else "unsure", self.claim, direction, gap)

    def _gaps(self, direction: Vector) -> Iterator[Gap]:
        """Yield the measurements that may settle a direction, cheapest first."""
        claim = self.claim
        if claim.f.is_float64:
            quick = self._quick_gap(direction)
            if self._agrees(quick):
                yield quick
            elif quick.error > _OBVIOUS * quick.error_bar:
                change = abs(claim.measured(direction, 8 * quick.step) - quick.right)
                if quick.error > _OBVIOUS * change:
                    yield quick._replace(error_bar=2 * (quick.error_bar + change))
            gap = claim.gap(direction, steps_around(quick.step))
            if self._agrees(gap) or gap.error > _OBVIOUS * gap.error_bar:
                yield gap
        yield claim.gap(direction)

    def _quick_gap(self, direction: Vector) -> Gap:
        """Take one central difference, at a step just long enough to rise above rounding."""
        claim, f = self.claim, self.claim.f
        terms = claim.gradient * direction
        found, size, noise = float(terms.sum()), norm(terms), norm(claim.noise)
        wanted = min(noise / size * 50 / FLOAT64_RTOL, 1) if size else _LONGEST_QUICK_STEP
        step = min(max(2.0 ** math.frexp(wanted)[1], _SHORTEST_QUICK_STEP), _LONGEST_QUICK_STEP)
        ahead, behind = f.at(direction, step), f.at(direction, -step)
        slope = f.as_slope((ahead - behind) / (2 * step), step)
        right = dot(claim.cotangent, slope.value)
        if self.negligible:  # Outputs that never moved add no noise.
            return Gap(right, found, norm(claim.noise[ahead != behind]) / step, size, step, slope)
        # A central difference can agree with a subgradient, so compare a one-sided slope too.
        bend = right + dot(claim.cotangent, behind - f.y) / step
        straight = abs(bend) <= 64 * step * size + 8 * noise / step
        return Gap(right, found, noise / step if straight else math.inf, size, step, slope)

    def _agrees(self, gap: Gap) -> bool:
        tolerated = FLOAT64_RTOL * gap.size
        if self.negligible:  # The small entries are checked as far as rounding lets them be.
            return gap.error <= tolerated + 2 * gap.error_bar + self.negligible < math.inf
        return gap.error + gap.error_bar <= tolerated

    def _is_resolved(self, gap: Gap) -> bool:
        widest = min(max(WIDEST_ERROR_BAR, self.claim.rtol / 8), 10 * WIDEST_ERROR_BAR)
        if gap.error_bar <= widest * gap.size:
            return not gap.kinked or gap.error_bar <= 100 * FLOAT64_RTOL * gap.size
        # Where f is flat there is no slope to compare with, only the limit of float64.
        flat = NEGLIGIBLE * min(max(norm(self.claim.cotangent * self.claim.f.y), 1), 1e4)
        return self.claim.f.is_float64 and not gap.kinked and gap.error_bar <= flat

    def _is_suspect(self, gap: Gap) -> bool:
        if gap.size <= NEGLIGIBLE * norm(self.claim.cotangent) and not gap.slope.value.any():
            return False  # f is constant, and the gradient is what is left of terms that cancel.
        allowed = gap.error_bar + FLOAT64_RTOL * gap.size + self.negligible
        return not self._agrees(gap) and gap.error > allowed

    def _investigate(self, direction: Vector, gap: Gap, scale: Vector) -> Verdict | None:
        """Decide whether an error is a fault, a kink or rounding. None: it is within tolerance."""
        claim = self.claim
        coordinate, alone = worst_coordinate(claim, direction, gap)
        unit = only(direction, [coordinate])
        single = self._gap_of_one_coordinate(unit, gap)
        largest = max(float(np.abs(claim.gradient * direction).max()), abs(single.right))
        tolerated = claim.atol * abs(unit[coordinate]) + claim.rtol * largest
        confirmed = single.error > single.error_bar + tolerated + self.negligible
        spread = claim.atol * norm(direction) + claim.rtol * gap.size
        if not confirmed and gap.error <= 2 * gap.error_bar + 4 * spread + self.negligible:
            return None
        if single.kinked or not slopes_add_up(claim, coordinate, scale, single, self.rng):
            return Verdict("kink", claim, direction, gap._replace(kinked=True))
        unsure = Verdict("unsure", claim, direction, gap._replace(error_bar=gap.error))
        mean_share = gap.error / np.count_nonzero(direction)
        if not confirmed and single.error + single.error_bar < mean_share:
            return unsure  # If the error were real, the worst coordinate would hold its share.
        width = self._rounding_width(unit, single)
        if width is None and not confirmed and not self._recurs(direction, gap):
            return unsure
        if width is None:
            return Verdict("wrong", claim, direction, gap, coordinate, alone)
        if self.negligible or not 2 * claim.f.epsilon < width < 1 / 8:
            return unsure
        return self._at_epsilon(2 * width).judge(scale)

    def _recurs(self, direction: Vector, gap: Gap) -> bool:
        """Return whether the error shows again along another direction with the same signs."""
        similar = np.copysign(random_direction(self.rng, np.abs(direction)), direction)
        again = self.claim.gap(similar)
        return all(one.error > max(4 * one.error_bar, gap.error / 4) for one in (gap, again))

    def _at_epsilon(self, epsilon: float) -> Self:
        f, rtol = replace(self.claim.f, epsilon=epsilon), max(self.claim.rtol, 4 * epsilon)
        return replace(self, claim=replace(self.claim, f=f, rtol=rtol, rounding=rtol))

    def _gap_of_one_coordinate(self, unit: Vector, gap: Gap) -> Gap:
        if self.claim.f.is_float64 and gap.step < 2**-8:
            single = self.claim.gap(unit, steps_around(8 * gap.step))
            if single.right and single.error > 16 * single.error_bar:
                return single
        return self.claim.gap(unit)

    def _rounding_width(self, unit: Vector, single: Gap) -> float | None:
        """Look for rounding of the coordinate itself, then of its sum with something near 1."""
        length = float(np.abs(unit).max())
        size = float(np.abs(self.claim.f.x[unit != 0]).max())
        for reach in sorted({max(size, length), max(size, length, 1.0)}):
            factor = 2.0 ** math.ceil(math.log2(reach / length))
            stretched = single._replace(right=single.right * factor, found=single.found * factor)
            if single.error and (width := rounding_width(self.claim, unit * factor, stretched)):
                return width * factor
        return None
