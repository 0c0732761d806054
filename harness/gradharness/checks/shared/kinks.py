"""On a kink any gradient between its sides will do, and so will zero. Others will not."""

from collections.abc import Callable, Collection

import numpy as np

from gradharness.checks.shared.nearby import distance_beside, in_their_domains
from gradharness.checks.shared.runs import precision, pull_back, pulled, values
from gradharness.core.results import Finding
from gradharness.oracle.coordinates import Coordinates, Vector
from gradharness.oracle.locate import only
from gradharness.oracle.rounding import ulps
from gradharness.oracle.wording import element
from gradharness.run.cotangents import ONES
from gradharness.run.observe import RunFailed
from gradharness.run.trial import Trial

_ELEMENTS_TRIED_ALONE = 3


def beyond_its_sides(trial: Trial, moving: Collection[str]) -> Finding | None:
    """The sides are the subject's own gradients, so they must have been verified beforehand."""
    space = Coordinates(in_their_domains(trial), moving)
    try:
        fault = _fault(trial, space)
    except RunFailed:
        return None
    if fault is None:
        return None
    leaf, index = space.element(fault[0])
    message = f"for a cotangent of ones, the gradient of {element(leaf.path, index)} is {fault[1]}"
    return trial.finding("gradient", "backward", message, leaf=leaf.path)


def _fault(trial: Trial, space: Coordinates) -> tuple[int, str] | None:
    run = pulled(trial, ONES)  # It weighs all outputs alike.

    def gradient_after(move: Vector) -> Vector:
        leaves = space.leaves_at(space.clipped(space.point + move))
        side = pull_back(trial, trial.problem.subject, leaves, run.cotangents)
        return space.covector(values(side.gradients))

    move = (distance_beside(trial) * space.scale(0)) * np.linspace(1 / 2, 1, space.point.size)
    signs = np.random.default_rng([trial.problem.policy.seed, 8]).choice([-1, 1], move.size)
    moves = np.array([s * move for s in (1, -1, signs, -signs)])
    here, sides = space.covector(values(run.gradients)), np.array([*map(gradient_after, moves)])
    largest = np.abs(space.covector(values(trial.observation.gradients))).max()
    rounding, limit = 16 * ulps(precision(trial)) * largest, np.abs(sides).max()
    if np.abs(here).max() > 2 * limit + rounding:
        at = int(np.abs(here).argmax())
        return at, (
            f"{here[at]:.6g} on a kink, but no more than {limit:.6g} in size on either side of it"
        )
    excess = np.maximum(here - sides.max(0, initial=0), sides.min(0, initial=0) - here)
    for at in map(int, np.argsort(-excess)[:_ELEMENTS_TRIED_ALONE]):
        if not excess[at] > rounding:
            break
        left, right, blur = _one_sided(gradient_after, move, at)
        margin = rounding + 4 * blur + abs(right - left) / 64
        # Where other elements share the kink it has more than two sides, and not all were seen.
        apart = np.abs(sides[:, at] - np.where(moves[:, at] > 0, right, left)).max()
        beyond = max(here[at] - max(left, right, 0), min(left, right, 0) - here[at])
        if 8 * (apart + blur) < abs(right - left) and min(beyond, excess[at]) > margin:
            return at, f"{here[at]:.6g} on a kink, but {left:.6g} and {right:.6g} on its two sides"
    return None


def _one_sided(
    gradient_after: Callable[[Vector], Vector], move: Vector, at: int
) -> tuple[float, float, float]:
    """The slopes to the left and right of one coordinate, and how far they are in doubt.

    Curvature blurs them, and so does a kink that other coordinates feel too.
    """
    far_left, left, right, far_right = (
        gradient_after(step * only(move, [at])) for step in (-1, -1 / 2, 1 / 2, 1)
    )
    felt = np.abs(np.delete(right - left, at)).max(initial=0)
    blur = max(abs(far_left - left)[at], abs(far_right - right)[at], felt)
    return float(left[at]), float(right[at]), float(blur)
