"""One round of verification: measuring along a direction until it is right, wrong or hopeless."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from gradharness.oracle.claim import Claim, Gap
from gradharness.oracle.coordinates import Coordinates, Vector
from gradharness.oracle.locate import only, slopes_add_up, stair_width, worst_coordinate
from gradharness.oracle.surface import FLOAT32, around, dot, norm, random_direction

SHARP = 1e-7  # Agreement this close, relative to the slope's terms, needs no error bar.
COARSEST = 1e-3  # With a wider error bar than this, agreement is not a pass.
NEGLIGIBLE = 1e-11  # Beside the largest entry, an error this small is float64's own rounding.
_SHORTEST_GLANCE, LONGEST_GLANCE = 2.0**-22, 2.0**-14
_PLAIN = 100  # An error of this many error bars needs no better measurement.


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


@dataclass(frozen=True)
class Round:
    """The verdict on one set of coordinates."""

    claim: Claim
    space: Coordinates
    rng: np.random.Generator
    negligible: float = 0.0  # not zero in a round for small entries

    def judge(self, scale: Vector) -> Verdict:
        verdicts: list[Verdict] = []
        for direction in self._directions(scale):
            verdict = self._along(direction, scale)
            if verdict.claim is not self.claim:
                return verdict
            if verdict.answer == "wrong" or self._is_enough(verdict):
                return verdict
            if verdict.answer == "kink" and all(other.answer != "right" for other in verdicts):
                return verdict
            verdicts.append(verdict)
        return min(verdicts, key=lambda v: (v.answer != "right", v.resolution))

    def _is_enough(self, verdict: Verdict) -> bool:
        """Whether another direction could add nothing: it is resolved sharply, or f is flat."""
        gap = verdict.gap
        if self.negligible:
            return math.isfinite(gap.bar)
        return verdict.answer == "right" and not 10 * SHARP * gap.size < gap.bar < gap.size

    def _directions(self, scale: Vector) -> Iterator[Vector]:
        """Further ones are drawn only while none has settled the matter."""
        yield random_direction(self.rng, scale)
        # For values near a pole, and for small values that are added to large ones.
        for least in (0.0, 1.0):
            yield random_direction(self.rng, self.space.scale(least) * (scale > 0))

    def _along(self, direction: Vector, scale: Vector) -> Verdict:
        may_be_narrow = self.claim.surface.is_wide and not self.negligible
        for gap in self._gaps(direction):
            unsettled = self._is_suspect(gap) or not self._is_resolved(gap)
            if unsettled and gap.slope.rounded and may_be_narrow:
                return self._in_fewer_bits(FLOAT32).judge(scale)
            suspicion = self._investigate(direction, gap, scale) if self._is_suspect(gap) else None
            if not (suspicion and suspicion.answer == "unsure" and suspicion.claim is self.claim):
                break
        if suspicion is None and 10 * SHARP * gap.size < gap.bar < gap.size and not self.negligible:
            # Errors of one sign, as from a constant factor, add up along the gradient's own signs.
            uphill = np.copysign(direction, self.claim.gradient)
            coherent = self.claim.gap(uphill, self.claim.surface.slope(uphill))
            coherent = coherent._replace(size=max(coherent.size, abs(coherent.found)))
            if self._is_suspect(coherent):
                suspicion = self._investigate(uphill, coherent, scale)
        if suspicion is not None:
            return suspicion
        if self._is_resolved(gap):
            return Verdict("right", self.claim, direction, gap)
        return Verdict("kink" if gap.kinked else "unsure", self.claim, direction, gap)

    def _gaps(self, direction: Vector) -> Iterator[Gap]:
        """Measurements that may settle it, cheapest first: from two evaluations to the ladder."""
        claim = self.claim
        if claim.surface.is_wide:
            glance = self._glance(direction)
            if self._is_sharp(glance):
                yield glance
            elif glance.error > _PLAIN * glance.bar:
                change = abs(claim.measured(direction, 8 * glance.step) - glance.right)
                if glance.error > _PLAIN * change:
                    yield glance._replace(bar=2 * (glance.bar + change))
            gap = claim.gap(direction, claim.surface.slope(direction, around(glance.step)))
            if self._is_sharp(gap) or gap.error > _PLAIN * gap.bar:
                yield gap
        yield claim.gap(direction, claim.surface.slope(direction))

    def _glance(self, direction: Vector) -> Gap:
        """One central difference, at a step just long enough to rise above rounding."""
        claim, surface = self.claim, self.claim.surface
        terms = claim.gradient * direction
        found, size, noise = float(terms.sum()), norm(terms), norm(claim.noise)
        wanted = min(noise / size * 50 / SHARP, 1) if size else LONGEST_GLANCE
        step = min(max(2.0 ** math.frexp(wanted)[1], _SHORTEST_GLANCE), LONGEST_GLANCE)
        ahead, behind = surface.at(direction, step), surface.at(direction, -step)
        slope = surface.unrefined((ahead - behind) / (2 * step), step)
        right = dot(claim.cotangent, slope.value)
        if self.negligible:  # Outputs that never moved add no noise.
            return Gap(right, found, norm(claim.noise[ahead != behind]) / step, size, step, slope)
        # A central difference can agree with a subgradient; the bend gives the kink away.
        bend = right + dot(claim.cotangent, behind - surface.y) / step
        straight = abs(bend) <= 64 * step * size + 8 * noise / step
        return Gap(right, found, noise / step if straight else math.inf, size, step, slope)

    def _is_sharp(self, gap: Gap) -> bool:
        if self.negligible:  # The small entries are checked as far as rounding lets them be.
            return gap.error <= SHARP * gap.size + 2 * gap.bar + self.negligible < math.inf
        return gap.error + gap.bar <= SHARP * gap.size

    def _is_resolved(self, gap: Gap) -> bool:
        if gap.bar <= min(max(COARSEST, self.claim.rtol / 8), 10 * COARSEST) * gap.size:
            return not gap.kinked or gap.bar <= 100 * SHARP * gap.size
        # Where f is flat there is no slope to compare with, only the limit of float64.
        flat = NEGLIGIBLE * min(max(norm(self.claim.cotangent * self.claim.surface.y), 1), 1e4)
        return self.claim.surface.is_wide and not gap.kinked and gap.bar <= flat

    def _is_suspect(self, gap: Gap) -> bool:
        if gap.size <= NEGLIGIBLE * norm(self.claim.cotangent) and not gap.slope.value.any():
            return False  # f is constant, and the gradient is what is left of terms that cancel.
        return not self._is_sharp(gap) and gap.error > gap.bar + SHARP * gap.size + self.negligible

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
        doubt = Verdict("unsure", claim, direction, gap._replace(bar=gap.error))
        if not confirmed and single.error + single.bar < gap.error / np.count_nonzero(direction):
            return doubt  # Were the whole error real, its largest share would be plain to see.
        width = self._stairs(unit, single)
        if width is None and not confirmed and not self._recurs(direction, gap):
            return doubt
        if width is None:
            return Verdict("wrong", claim, direction, gap, coordinate, alone)
        if self.negligible or not 2 * surface.epsilon < width < 1 / 8:
            return doubt
        return self._in_fewer_bits(2 * width).judge(scale)

    def _recurs(self, direction: Vector, gap: Gap) -> bool:
        """An error that no single coordinate confirms must show again along a similar direction."""
        similar = np.copysign(random_direction(self.rng, np.abs(direction)), direction)
        again = self.claim.gap(similar, self.claim.surface.slope(similar))
        return all(one.error > max(4 * one.bar, gap.error / 4) for one in (gap, again))

    def _in_fewer_bits(self, epsilon: float) -> Self:
        claim = self.claim
        surface, rtol = replace(claim.surface, epsilon=epsilon), max(claim.rtol, 4 * epsilon)
        return replace(self, claim=replace(claim, surface=surface, rtol=rtol, rounding=rtol))

    def _single(self, unit: Vector, gap: Gap) -> Gap:
        claim, surface = self.claim, self.claim.surface
        if surface.is_wide and gap.step < 2**-8:
            single = claim.gap(unit, surface.slope(unit, around(8 * gap.step)))
            if single.right and single.error > 16 * single.bar:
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
