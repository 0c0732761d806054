"""Holding a whole gradient to finite differences along a few random directions.

One direction tests every coordinate at once, but a small entry can hide behind the large ones. So
each round goes on to the entries that the one before was too coarse for.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gradharness.oracle.claim import Claim, Gap
from gradharness.oracle.coordinates import Coordinates, Vector
from gradharness.oracle.locate import only, slopes_add_up, stair_width, worst_coordinate
from gradharness.oracle.surface import around, dot, norm, random_direction

SHARP = 1e-7  # Agreement this close, relative to the slope's terms, needs no error bar.
COARSEST = 1e-3  # With a wider error bar than this, agreement is not a pass.
_NEGLIGIBLE = 1e-11  # Beside the largest entry, an error this small is float64's own rounding.
_SMALLEST_FAULT = 1e-3  # The rounds go on until an entry that is off by this much would show.
_ROUNDS = 4
_LEAVES_TRIED_ALONE = 8


@dataclass(frozen=True)
class Verdict:
    answer: Literal["right", "wrong", "kink", "unsure"]
    claim: Claim  # with the precision that f turned out to have
    direction: Vector
    gap: Gap
    coordinate: int | None = None  # a wrong one
    alone: bool = False  # whether it accounts for the whole error

    @property
    def resolution(self) -> float:
        return self.gap.bar / self.gap.size if self.gap.size > self.gap.bar else 1.0


def verify(claim: Claim, space: Coordinates, scale: Vector, rng: np.random.Generator) -> Verdict:
    """Judge the coordinates whose `scale` is not zero."""
    first = _Round(claim, space, rng).judge(scale)
    if first.answer == "kink":
        return next(_faults_despite_kink(first.claim, space, scale, rng), first)
    if first.answer != "right":
        return first
    weights = np.abs(claim.gradient) * scale
    negligible = max(_NEGLIGIBLE, claim.rounding) * float(weights.max())
    later = _Round(first.claim, space, rng, negligible)
    verdict, before = first, math.inf
    for _ in range(_ROUNDS - 1):
        resolved = verdict.gap.error + verdict.gap.bar
        small = np.flatnonzero(weights < resolved / _SMALLEST_FAULT)
        if not 0 < negligible < resolved < before / 10 or not scale[small].any():
            break
        verdict, before = later.judge(only(scale, small)), resolved
        if verdict.answer == "wrong":
            return verdict
    return first


def _faults_despite_kink(
    claim: Claim, space: Coordinates, scale: Vector, rng: np.random.Generator
) -> Iterator[Verdict]:
    """A kink at some zeros or ties leaves the other coordinates, and some directions, smooth."""
    x, round_ = claim.surface.x, _Round(claim, space, rng)
    values, group, counts = np.unique(np.abs(x), return_inverse=True, return_counts=True)
    zero, tied = x == 0, (counts[group] > 1) & (x != 0)
    parts = [scale * chosen for chosen in (~zero & ~tied, zero, tied)]
    if len(space.spans) <= _LEAVES_TRIED_ALONE:
        parts = [only(part, span) for part in parts for span in space.spans.values()]
    for part in parts:
        if part.any() and not np.array_equal(part, scale):
            verdict = round_.judge(part)
            if verdict.answer == "wrong":
                yield verdict
    if tied.any():
        # Equal values that move together stay equal, so their shares must add up to the whole.
        together = np.where(
            tied & (scale > 0), np.sign(x) * random_direction(rng, values)[group], 0
        )
        gap = claim.gap(together, claim.surface.slope(together))
        if not gap.kinked and gap.error > 4 * gap.bar + max(claim.rtol, COARSEST) * gap.size:
            yield Verdict("wrong", claim, together, gap)


@dataclass(frozen=True)
class _Round:
    claim: Claim
    space: Coordinates
    rng: np.random.Generator
    negligible: float = 0.0  # not zero in a round for small entries

    def judge(self, scale: Vector) -> Verdict:
        verdicts = []
        for direction in self._directions(scale):
            verdict = self._along(direction, scale)
            if verdict.claim is not self.claim:
                return verdict
            if verdict.answer in ("wrong", "kink") or self._is_sharp(verdict.gap):
                return verdict
            verdicts.append(verdict)
            if self.negligible and math.isfinite(verdict.gap.bar) and self.claim.surface.is_wide:
                break
        return min(verdicts, key=lambda v: (v.answer != "right", v.resolution))

    def _directions(self, scale: Vector) -> Iterator[Vector]:
        """Further ones are drawn only while none has settled the matter."""
        yield random_direction(self.rng, scale)
        # For values near a pole, and for small values that are added to large ones.
        for least in (0.0, 1.0):
            yield random_direction(self.rng, self.space.scale(least) * (scale > 0))

    def _along(self, direction: Vector, scale: Vector) -> Verdict:
        gap = self._gap(direction)
        if self._is_suspect(gap):
            if verdict := self._investigate(direction, gap, scale):
                return verdict
        elif self._is_resolved(gap) and not self._is_sharp(gap) and not self.negligible:
            # Errors of one sign, as from a constant factor, add up along the gradient's own signs.
            uphill = np.copysign(direction, self.claim.gradient)
            coherent = self._gap(uphill)
            coherent = coherent._replace(size=max(coherent.size, abs(coherent.found)))
            if self._is_suspect(coherent) and (found := self._investigate(uphill, coherent, scale)):
                return found
        if self._is_resolved(gap):
            return Verdict("right", self.claim, direction, gap)
        return Verdict("kink" if gap.kinked else "unsure", self.claim, direction, gap)

    def _gap(self, direction: Vector) -> Gap:
        """By the cheapest means that settles it: two evaluations, then eight, then the ladder."""
        claim = self.claim
        if claim.surface.is_wide:
            glance = self._glance(direction)
            if self._is_sharp(glance):
                return glance
            gap = claim.gap(direction, claim.surface.slope(direction, around(glance.step)))
            if self._is_sharp(gap) or gap.error > 100 * gap.bar:
                return gap
        return claim.gap(direction, claim.surface.slope(direction))

    def _glance(self, direction: Vector) -> Gap:
        """One central difference, at a step just long enough to rise above rounding."""
        claim, surface = self.claim, self.claim.surface
        terms = claim.gradient * direction
        found, size, noise = float(terms.sum()), norm(terms), norm(claim.noise)
        wanted = noise / (size * SHARP / 50) if size else 0.0
        step = 2.0 ** min(max(math.frexp(wanted)[1], -22), -14) if wanted else 2.0**-18
        ahead, behind = surface.at(direction, step), surface.at(direction, -step)
        change = ahead - behind
        if self.negligible:
            noise = norm(claim.noise[change != 0])  # Outputs that never moved add none.
        rise = dot(claim.cotangent, change)
        bend = rise + 2 * dot(claim.cotangent, np.subtract(behind, surface.y, out=change))
        # A central difference can agree with a subgradient; the bend gives the kink away.
        straight = abs(bend) / (2 * step) <= 64 * step * size + 8 * noise / step + self.negligible
        return Gap(rise / (2 * step), found, noise / step if straight else math.inf, size, step)

    def _is_sharp(self, gap: Gap) -> bool:
        if self.negligible:  # The small entries are checked as far as rounding lets them be.
            return gap.error <= SHARP * gap.size + 2 * gap.bar + self.negligible < math.inf
        return gap.error + gap.bar <= SHARP * gap.size

    def _is_resolved(self, gap: Gap) -> bool:
        if gap.bar <= max(COARSEST, self.claim.rtol / 8) * gap.size:
            return not gap.kinked or gap.bar <= 100 * SHARP * gap.size
        # Where f is flat there is no slope to compare with, only the limit of float64.
        flat = _NEGLIGIBLE * min(max(norm(self.claim.cotangent * self.claim.surface.y), 1), 1e4)
        return self.claim.surface.is_wide and not gap.kinked and gap.bar <= flat

    def _is_suspect(self, gap: Gap) -> bool:
        return gap.error > gap.bar + SHARP * gap.size + self.negligible

    def _investigate(self, direction: Vector, gap: Gap, scale: Vector) -> Verdict | None:
        """None if the error is within tolerance. A fault must survive every innocent reading."""
        claim, surface = self.claim, self.claim.surface
        coordinate, alone = worst_coordinate(claim, direction, gap)
        unit = only(direction, [coordinate])
        single = self._single(unit, gap)
        largest = float(np.abs(claim.gradient * direction).max())
        tolerated = claim.atol * abs(unit[coordinate]) + claim.rtol * max(
            largest, abs(single.right)
        )
        confirmed = single.error > single.bar + tolerated + self.negligible
        spread = claim.atol * norm(direction) + claim.rtol * gap.size
        if not confirmed and gap.error <= 2 * gap.bar + 4 * spread + self.negligible:
            return None
        if single.kinked or not slopes_add_up(claim, coordinate, scale, single, self.rng):
            return Verdict("kink", claim, direction, gap._replace(kinked=True))
        width = self._stairs(unit, single)
        if width is None:
            return Verdict("wrong", claim, direction, gap, coordinate, alone)
        if self.negligible or width <= 2 * surface.epsilon:
            return Verdict("unsure", claim, direction, gap._replace(bar=gap.error))
        narrow = replace(surface, epsilon=width)
        coarser = replace(
            claim, surface=narrow, rtol=max(claim.rtol, 4 * width), rounding=4 * width
        )
        return replace(self, claim=coarser).judge(scale)

    def _single(self, unit: Vector, gap: Gap) -> Gap:
        claim, surface = self.claim, self.claim.surface
        if surface.is_wide and gap.step < 2**-8:
            single = claim.gap(unit, surface.slope(unit, around(8 * gap.step)))
            if single.error > 16 * single.bar:
                return single
        return claim.gap(unit, surface.slope(unit))

    def _stairs(self, unit: Vector, single: Gap) -> float | None:
        """Stairs may come from rounding the value itself, or its sum with something near 1."""
        length = float(np.abs(unit).max())
        size = float(np.abs(self.claim.surface.x[unit != 0]).max())
        for reach in sorted({max(size, length), max(size, length, 1.0)}):
            factor = 2.0 ** math.ceil(math.log2(reach / length))
            stretched = single._replace(right=single.right * factor, found=single.found * factor)
            if single.error and (width := stair_width(self.claim, unit * factor, stretched)):
                return width * factor
        return None
