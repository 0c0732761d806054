"""Holding a whole gradient to finite differences along a few random directions.

One direction tests every coordinate at once, but a small entry can hide behind the large ones. So
each round goes on to the entries that the one before was too coarse for.
"""

import math
from collections.abc import Iterator

import numpy as np

from gradharness.oracle.claim import Claim
from gradharness.oracle.coordinates import Coordinates, Vector
from gradharness.oracle.locate import only
from gradharness.oracle.rounds import COARSEST, LONGEST_GLANCE, NEGLIGIBLE, Round, Verdict
from gradharness.oracle.surface import norm, random_direction

_SMALLEST_FAULT = 1e-3  # The rounds go on until an entry that is off by this much would show.
_ROUNDS = 4
_LEAVES_TRIED_ALONE = 8


def verify(claim: Claim, space: Coordinates, scale: Vector, rng: np.random.Generator) -> Verdict:
    """Judge the coordinates whose `scale` is not zero."""
    first = Round(claim, space, rng).judge(scale)
    if first.answer == "kink":
        return next(_faults_despite_kink(first.claim, space, scale, rng), first)
    if first.answer != "right":
        return first
    weights = np.abs(claim.gradient) * scale
    negligible = max(NEGLIGIBLE, first.claim.rounding) * float(weights.max())
    later = Round(first.claim, space, rng, negligible)
    verdict, before = first, math.inf
    for _ in range(_ROUNDS - 1):
        resolved = verdict.gap.error + verdict.gap.bar
        # A single output is as noisy along any direction; several are not, as some stay still.
        floor = norm(claim.noise) * 10 / LONGEST_GLANCE if claim.noise.size == 1 else 0.0
        if not 0 < max(negligible, floor) < resolved < before / 10:
            break
        if not scale[small := np.flatnonzero(weights < resolved / _SMALLEST_FAULT)].any():
            break
        verdict, before = later.judge(only(scale, small)), resolved
        if verdict.answer == "wrong":
            return verdict
    return first


def _faults_despite_kink(
    claim: Claim, space: Coordinates, scale: Vector, rng: np.random.Generator
) -> Iterator[Verdict]:
    """A kink at some zeros or ties leaves the other coordinates, and some directions, smooth."""
    x, round_ = claim.surface.x, Round(claim, space, rng)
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
