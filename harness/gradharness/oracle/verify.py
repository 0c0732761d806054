"""Verifying a whole gradient by finite differences along a few random directions.

One direction tests every coordinate at once, but a small entry can hide behind the large ones. So
each further round takes only the entries that the round before was too coarse for, and then only
the leaves that no round has resolved.
"""

import math
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from gradharness.oracle.coordinates import (
    Coordinates,
    Vector,
    dot,
    norm,
    only,
    random_direction,
    sum_and_norm,
)
from gradharness.oracle.locate import (
    is_whole_valued,
    rounding_width,
    slopes_add_up,
    worst_coordinate,
)
from gradharness.oracle.slopes import Claim, Gap, steps_around
from gradharness.oracle.thresholds import (
    FLOAT32,
    FLOAT64_RTOL,
    NEGLIGIBLE,
    SHORT_STEP_RTOL,
    SMALLEST_FAULT,
    WIDEST_ERROR_BAR,
)

_ROUNDS = 4
_MOST_LEAVES_APART = 8  # On a kink, so few leaves are also verified one by one.
_MOST_LEAVES_GIVEN_UP = 3  # By then there can be no pass, and each further one costs as much.
_SHORTEST_QUICK_STEP, _LONGEST_QUICK_STEP, _LONG_STEP = 2.0**-22, 2.0**-14, 2.0**-7
_OVER_STAIRS = 2.0**-12  # a step that crosses many of float32's roundings
_SHORTER = 16  # the ratio of one step to the next, among kinks
_OBVIOUS = 100  # An error of this many error bars needs no better measurement.


@dataclass(frozen=True)
class Verdict:
    answer: Literal["right", "wrong", "kink", "unsure"]
    claim: Claim  # with the epsilon that f turned out to have
    direction: Vector
    gap: Gap
    coordinate: int | None = None  # a wrong one
    alone: bool = False  # whether that coordinate accounts for the whole error
    unresolved: tuple[str, ...] = ()  # the leaves that a "right" does not hold for

    @property
    def resolution(self) -> float:
        """The error bar relative to the slope's terms."""
        gap = self.gap
        return gap.error_bar / gap.size if gap.size > gap.error_bar else 1.0


def verify(
    claim: Claim,
    space: Coordinates,
    scale: Vector,
    rng: np.random.Generator,
    vanishing: Callable[[Collection[str]], Collection[str]] | None = None,
) -> Verdict:
    """Judge the claim on the coordinates whose `scale` is not zero.

    With `vanishing`, which picks the leaves whose gradient is only rounding, each other leaf must
    be resolved by itself.
    """
    first = _Round(claim, space, rng, wary=vanishing is not None).judge(scale)
    if first.answer == "kink":
        return next(_faults_despite_kink(first.claim, space, scale, rng), first)
    if first.answer != "right":
        return first
    leaves = _OpenLeaves(space, scale)
    leaves.close_those_resolved_by(first)
    later = _Round(first.claim, space, rng, longest=first.gap.step if first.gap.shortened else None)
    for verdict in _small_entries(first, later, scale):
        if verdict.answer == "wrong":
            return verdict
        leaves.close_those_resolved_by(verdict)
    if vanishing is None or len(space.spans) == 1:
        return first
    wrong = (v for v in _small_leaves(later, leaves, vanishing) if v.answer == "wrong")
    return next(wrong, None) or replace(first, unresolved=tuple(leaves.paths))


def _small_entries(first: Verdict, later: "_Round", scale: Vector) -> Iterator[Verdict]:
    claim = first.claim
    negligible = max(NEGLIGIBLE, claim.rounding) * float(_weights(claim, scale).max())
    # A single output is as noisy along any direction; several are not, as some stay still.
    floor = norm(claim.noise) * 10 / _LONGEST_QUICK_STEP if claim.noise.size == 1 else 0.0
    verdict, before = first, math.inf
    for _ in range(_ROUNDS - 1):
        resolved = verdict.gap.error + verdict.gap.error_bar
        if not 0 < max(negligible, floor) < resolved < before / 10:
            return
        part = np.where(_weights(claim, scale) < resolved / SMALLEST_FAULT, scale, 0)
        # Among kinks a longer step is no help, so only a much smaller part resolves more.
        too_large = (
            first.gap.shortened and sum_and_norm(claim.gradient, part)[1] > verdict.gap.size / 4
        )
        if too_large or not part.any():
            return
        verdict, before = replace(later, negligible=negligible).judge(part), resolved
        yield verdict


def _weights(claim: Claim, direction: Vector) -> Vector:
    """Return the size of each term of the slope. Callers do not keep it, to save memory."""
    weights = claim.gradient * direction
    return np.abs(weights, out=weights)


class _OpenLeaves:
    """The leaves in which a small fault could still hide."""

    def __init__(self, space: Coordinates, scale: Vector) -> None:
        self._spans, self._scale = space.spans, scale
        self.paths = [path for path, span in space.spans.items() if scale[span].any()]

    def scale_of(self, paths: Collection[str]) -> Vector:
        part = np.zeros(self._scale.size, like=self._scale)
        for span in map(self._spans.__getitem__, paths):
            part[span] = self._scale[span]
        return part

    def close(self, paths: Collection[str]) -> None:
        self.paths = [path for path in self.paths if path not in paths]

    def close_those_resolved_by(self, verdict: Verdict) -> None:
        def share(span: slice) -> float:
            total, size = sum_and_norm(verdict.claim.gradient[span], verdict.direction[span])
            return min(size, 4 * abs(total))  # The sum may be small by chance.

        if verdict.answer == "right" and len(self._spans) > 1:
            least = (verdict.gap.error + verdict.gap.error_bar) / _widest_error_bar(verdict.claim)
            self.close({path for path in self.paths if share(self._spans[path]) > least})


def _small_leaves(
    later: "_Round", leaves: _OpenLeaves, vanishing: Callable[[Collection[str]], Collection[str]]
) -> Iterator[Verdict]:
    """Measure the open leaves apart from the others, in ever smaller groups."""
    claim, f = later.claim, later.claim.f
    zeros = vanishing(leaves.paths) if leaves.paths else ()
    # In float64 the rounds so far would have shown a slope. In fewer bits f has to stay still.
    if zeros and (
        f.is_float64
        or np.array_equal(f.at(random_direction(later.rng, leaves.scale_of(zeros)), 1 / 4), f.y)
    ):
        leaves.close(zeros)
    # A leaf with so little effect is often nearly linear, and can take one more, longer step.
    reach = 8 if f.is_float64 and not any(leaf.bounds for leaf in later.space.moving) else 1

    def measure(group: list[str], *, thorough: bool) -> Generator[Verdict, None, list[str]]:
        """Yield the verdict on a group, and return those of it that stay open."""
        scale = leaves.scale_of(group) * (reach if thorough else 1)
        negligible = max(NEGLIGIBLE, claim.rounding) * float(_weights(claim, scale).max())
        negligible, uphill = negligible or math.ulp(0), thorough and len(group) == 1
        round_ = replace(later, negligible=negligible, thorough=thorough, uphill=uphill)
        yield (verdict := round_.judge(scale))
        leaves.close_those_resolved_by(verdict)
        return [path for path in group if path in leaves.paths]

    groups, given_up = [[path for path in leaves.paths if path not in zeros]], 0
    long_steps_help = f.is_float64 and later.longest is None  # Among kinks they do not.
    while groups and given_up < _MOST_LEAVES_GIVEN_UP:
        if not (group := groups.pop()):
            continue
        left = yield from measure(group, thorough=False)
        if 2 * len(left) > len(group) and (long_steps_help or len(group) == 1):
            before, left = left, (yield from measure(left, thorough=True))
            long_steps_help &= left != before
        if len(group) > 1:
            half = len(left) // 2 if left == group else 0
            groups += [left[:half], left[half:]]
        else:
            given_up += len(left)


def _widest_error_bar(claim: Claim) -> float:
    return min(max(WIDEST_ERROR_BAR, claim.rtol / 8), 10 * WIDEST_ERROR_BAR)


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
        if not gap.kinked and gap.error > allowed + claim.atol * norm(together):
            yield Verdict("wrong", claim, together, gap)


def _is_coarse(gap: Gap) -> bool:
    """Return whether there is a slope, but one resolved less well than float64 could."""
    return 10 * FLOAT64_RTOL * gap.size < gap.error_bar < gap.size and not gap.shortened


@dataclass(frozen=True)
class _Round:
    """Measurements on one set of coordinates, until they give a verdict."""

    claim: Claim
    space: Coordinates
    rng: np.random.Generator
    negligible: float = 0.0  # an error to ignore; zero except in a round for small entries
    longest: float | None = None  # the step beyond which kinks have been crossed
    wary: bool = False  # whether to confirm short steps by a long one
    thorough: bool = False  # whether to try a longer step, and then every one
    uphill: bool = False  # whether to go along the gradient's own signs, which add up curvature too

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
        direction = random_direction(self.rng, scale)
        yield np.copysign(direction, self.claim.gradient) if self.uphill else direction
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
        if claim.f.is_float64 and not self.thorough:
            quick, bend = self._quick_gap(direction)
            if self.wary and (long := self._over_stairs(direction)):
                yield long
            if self._agrees(quick):
                yield quick
            elif short := self._between_kinks(direction, quick, bend):
                yield short
            elif quick.error > _OBVIOUS * quick.error_bar:
                change = abs(claim.measured(direction, 8 * quick.step) - quick.right)
                if quick.error > _OBVIOUS * change:
                    yield quick._replace(error_bar=2 * (quick.error_bar + change))
            gap = claim.gap(direction, steps_around(quick.step))
            if self._agrees(gap) or gap.error > _OBVIOUS * gap.error_bar:
                yield gap
        elif claim.f.is_float64 and (step := self._step_above_noise(direction)):
            gap = self._quick_gap(direction, step)[0]
            if self._agrees(gap):
                yield gap
        yield claim.gap(direction)

    def _over_stairs(self, direction: Vector) -> Gap | None:
        """Return the measurement at long steps, if a part of f is lost to rounding at short ones.

        Short steps would agree with a gradient that leaves that part out.
        """
        gap, bend = self._quick_gap(direction, _OVER_STAIRS)
        if gap.error > max(8 * bend, WIDEST_ERROR_BAR * gap.size):
            gap = self.claim.gap(direction)
            return gap if gap.slope.rounded else None
        return None

    def _step_above_noise(self, direction: Vector) -> float | None:
        """Return a step at which a tiny slope stands well clear of the rounding, if any does."""
        size, noise = sum_and_norm(self.claim.gradient, direction)[1], norm(self.claim.noise)
        wanted = 16 * noise / WIDEST_ERROR_BAR
        return 2.0 ** math.frexp(wanted / size)[1] if 0 < wanted < size * _LONG_STEP else None

    def _quick_gap(self, direction: Vector, step: float | None = None) -> tuple[Gap, float]:
        """Take one central difference, by default at a step just long enough for the rounding.

        Also return how far the slope on one side is from it.
        """
        claim, f = self.claim, self.claim.f
        (found, size), noise = sum_and_norm(claim.gradient, direction), norm(claim.noise)
        wanted = min(noise / size * 50 / FLOAT64_RTOL, 1) if size else _LONGEST_QUICK_STEP
        wanted = min(max(2.0 ** math.frexp(wanted)[1], _SHORTEST_QUICK_STEP), _LONGEST_QUICK_STEP)
        step = step or self.longest or wanted
        ahead, behind = f.at(direction, step), f.at(direction, -step)
        slope = f.as_slope((ahead - behind) / (2 * step), step)
        right = dot(claim.cotangent, slope.value)
        bend = abs(right + dot(claim.cotangent, behind - f.y) / step)
        if self.negligible:  # Outputs that never moved add no noise.
            error_bar = norm(claim.noise[ahead != behind]) / step
        else:  # A central difference can agree with a subgradient, but then the sides differ.
            error_bar = noise / step if bend <= 64 * step * size + 8 * noise / step else math.inf
        return Gap(right, found, error_bar, size, step, slope), bend

    def _between_kinks(self, direction: Vector, gap: Gap, bend: float) -> Gap | None:
        """Shorten a step that has crossed some of many kinks, until the slope agrees or settles.

        Curvature bends f too, so only a slope that changes with the step is a sign of kinks.
        """
        noise, is_short, change = norm(self.claim.noise), self.longest is not None, math.inf
        while gap.error < _OBVIOUS * (bend + 4 * noise / gap.step):
            is_last = not 0 < 16 * _SHORTER * noise / gap.step < SHORT_STEP_RTOL * gap.size
            # Until the last step, one more tells whether an error is a kink's or is real.
            error_bar = 4 * noise / gap.step + (min(bend, change) if is_last else 0)
            if is_short and gap.error <= 4 * error_bar <= SHORT_STEP_RTOL * gap.size:
                factor = 4 * error_bar / (noise / gap.step or math.inf)
                slope = gap.slope._replace(error_bar=factor * gap.slope.error_bar)
                return gap._replace(error_bar=error_bar, slope=slope, shortened=True)
            if is_last:
                break
            shorter, bend = self._quick_gap(direction, gap.step / _SHORTER)
            change = abs(shorter.right - gap.right)
            if change < gap.error / 8 or (change < 4 * noise / shorter.step and not is_short):
                break  # The error is real, or the kink is at the point itself.
            is_short |= shorter.error < gap.error / 2
            gap = shorter
        return None

    def _agrees(self, gap: Gap) -> bool:
        if gap.shortened:
            return True
        tolerated = FLOAT64_RTOL * gap.size
        if self.negligible:  # The small entries are checked as far as rounding lets them be.
            return gap.error <= tolerated + 2 * gap.error_bar + self.negligible < math.inf
        return gap.error + gap.error_bar <= tolerated

    def _is_resolved(self, gap: Gap) -> bool:
        if gap.error_bar <= _widest_error_bar(self.claim) * gap.size:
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
        largest = max(float(_weights(claim, direction).max()), abs(single.right))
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
        if not claim.gradient.any() and is_whole_valued(claim.f, unit):
            return unsure  # Its stairs may be its own, however fine, and then zero is right.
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
