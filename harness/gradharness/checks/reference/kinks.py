"""Judging a gradient on a kink, where zero or any value between the two sides is right."""

from collections.abc import Callable, Collection

import numpy as np

from gradharness.checks.reference.choice import Reference
from gradharness.checks.reference.nearby_points import nearby_distance
from gradharness.core.results import Finding
from gradharness.oracle.coordinates import Coordinates, Stream, Vector, only
from gradharness.oracle.survey import is_cheap
from gradharness.oracle.thresholds import KINK_STEEPNESS, WIDEST_ERROR_BAR, rounding_rtol
from gradharness.oracle.wording import element
from gradharness.run.cotangents import ONES
from gradharness.run.observe import RunFailed, values
from gradharness.run.trial import Trial

_ELEMENTS_TRIED_ALONE = 3
_TINY_STEPS = [2.0**-exponent for exponent in range(40, 100, 8)]


def fault_on_kink(reference: Reference, moving: Collection[str]) -> Finding | None:
    """Compare the gradient with the subject's own on both sides, which must have been verified."""
    trial = reference.trial
    space = Coordinates(reference.with_domains(trial.problem.leaves), moving)
    try:
        fault = _fault(trial, space, nearby_distance(reference))
    except RunFailed:
        return None
    if fault is None or _is_smooth_when_magnified(reference, moving, fault[0]):
        return None
    leaf, index = space.element(fault[0])
    message = f"for a cotangent of ones, the gradient of {element(leaf.path, index)} is {fault[1]}"
    return trial.finding("gradient", "backward", message, leaf=leaf.path)


def _is_smooth_when_magnified(reference: Reference, moving: Collection[str], at: int) -> bool:
    """Return whether a tiny step confirms the gradient, as it does beside an epsilon of 1e-12."""
    differences, run = reference.differences(moving), reference.trial.run_with(ONES)
    claim = differences.claim(run.cotangents, values(run.gradients), 0)
    if differences.space.point[at] or not claim.gradient[at]:
        return False  # Only at zero does float64 hold such a step.
    direction = only(np.ones_like(claim.gradient), [at])
    slopes = np.array([claim.measured(direction, step) for step in _TINY_STEPS])
    return bool((np.abs(slopes / claim.gradient[at] - 1) < WIDEST_ERROR_BAR).any())


def _fault(trial: Trial, space: Coordinates, distance: float) -> tuple[int, str] | None:
    """Return a coordinate whose gradient lies outside its sides, and the end of the message."""
    run = trial.run_with(ONES)  # It weighs all outputs alike.

    def gradient_after(move: Vector) -> Vector:
        leaves = space.leaves_at(space.within_bounds(space.point + move))
        return space.covector(values(trial.run(run.cotangents, leaves=leaves).gradients))

    move = (distance * space.scale(0)) * np.linspace(1 / 2, 1, space.point.size)
    signs = Stream.KINK_SIDES.generator(trial.policy.seed).choice([-1, 1], move.size)
    moves = np.array([s * move for s in (1, -1, signs, -signs)])
    here, sides = space.covector(values(run.gradients)), np.array([*map(gradient_after, moves)])
    largest = np.abs(space.covector(values(trial.observation.gradients))).max()
    rounding, limit = 16 * rounding_rtol(trial.epsilon) * largest, np.abs(sides).max()
    if np.abs(here).max() > KINK_STEEPNESS * limit + rounding:
        at = int(np.abs(here).argmax())
        return at, (
            f"{here[at]:.6g} on a kink, but no more than {limit:.6g} in size on either side of it"
        )

    excess = np.maximum(here - sides.max(0, initial=0), sides.min(0, initial=0) - here)
    for at in map(int, np.argsort(-excess)[: _ELEMENTS_TRIED_ALONE if is_cheap(move) else 1]):
        if not excess[at] > rounding:
            break
        left, right, error_bar = _one_sided(gradient_after, move, at)
        margin = rounding + 4 * error_bar + abs(right - left) / 64
        # Where other elements share the kink it has more than two sides, and not all were seen.
        apart = np.abs(sides[:, at] - np.where(moves[:, at] > 0, right, left)).max()
        beyond = max(here[at] - max(left, right, 0), min(left, right, 0) - here[at])
        if 8 * (apart + error_bar) < abs(right - left) and min(beyond, excess[at]) > margin:
            return at, f"{here[at]:.6g} on a kink, but {left:.6g} and {right:.6g} on its two sides"
    return None


def _one_sided(
    gradient_after: Callable[[Vector], Vector], move: Vector, at: int
) -> tuple[float, float, float]:
    """Return the slopes to the left and right of one coordinate, and their error bar.

    Curvature widens the error bar, and so does a kink that other coordinates share.
    """
    far_left, left, right, far_right = (
        gradient_after(step * only(move, [at])) for step in (-1, -1 / 2, 1 / 2, 1)
    )
    in_others = np.abs(np.delete(right - left, at)).max(initial=0)
    error_bar = max(abs(far_left - left)[at], abs(far_right - right)[at], in_others)
    return float(left[at]), float(right[at]), float(error_bar)
