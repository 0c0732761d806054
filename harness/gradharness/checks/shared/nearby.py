"""The same problem at a point close by, where the input's zeros and ties are gone."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gradharness.checks.shared.reference import reference, taken_as_symmetric
from gradharness.checks.shared.runs import (
    differentiated,
    gradients_fit,
    is_wide,
    own_outputs,
    precision,
    pull_back,
    pulled,
    same_shapes,
    shared,
    unwatched,
    values,
)
from gradharness.cotangents import ONES
from gradharness.leaves import Leaf
from gradharness.observe import RunFailed
from gradharness.oracle.coordinates import Coordinates
from gradharness.oracle.rounding import ulps
from gradharness.oracle.surface import random_direction
from gradharness.oracle.wording import element
from gradharness.results import Finding
from gradharness.trial import Trial


def in_their_domains(trial: Trial) -> list[Leaf]:
    symmetric = taken_as_symmetric(trial)
    return [
        replace(leaf, domain="symmetric") if leaf.path in symmetric else leaf
        for leaf in trial.problem.leaves
    ]


def moved(trial: Trial, distance: float, *, outward: bool = True) -> list[Leaf]:
    """Each element moved by up to `distance` of its size: either way, or only inwards."""
    space = Coordinates(in_their_domains(trial), {leaf.path for leaf in differentiated(trial)})
    rng = np.random.default_rng([trial.problem.policy.seed, 6])
    # Spread over all sizes of move, so that tied values part even in a narrow dtype.
    move = random_direction(rng, space.scale(0)) * rng.uniform(0.25, 1, space.point.size)
    if not outward:  # Off zero upwards, and from anywhere else towards zero.
        move = np.copysign(move, np.where(space.point > 0, -1, 1))
    return space.leaves_at(space.clipped(space.point + distance * move))


def _distance(trial: Trial) -> float:
    """Far enough for the steps of finite differences to fit in, and for the dtype to tell."""
    least = 2.0**-10 if is_wide(reference(trial).leaves) else 2.0**-4
    return min(max(least, 64 * precision(trial)), 1 / 4)


@shared
def nearby(trial: Trial) -> Trial | None:
    """None if f is not defined around the input."""
    distance = _distance(trial)
    finite = sum(np.isfinite(output).sum() for output in own_outputs(trial).values())
    for outward in (True, False):
        try:
            other = unwatched(
                replace(trial.problem, leaves=moved(trial, distance, outward=outward))
            )
        except RunFailed:
            continue
        outputs = own_outputs(other)
        if (
            sum(np.isfinite(output).sum() for output in outputs.values()) >= finite
            and gradients_fit(other, other.observation)
            and same_shapes(reference(other).outputs, outputs)
        ):
            return other
    return None


def steeper_than_its_sides(trial: Trial, moving: Collection[str]) -> Finding | None:
    """Any gradient between its sides will do on a kink, but none of them is twice as steep."""
    subject, leaves = trial.problem.subject, in_their_domains(trial)
    space = Coordinates(leaves, moving)
    move = (_distance(trial) * space.scale(0)) * np.linspace(1 / 2, 1, space.point.size)
    signs = np.random.default_rng([trial.problem.policy.seed, 8]).choice([-1, 1], move.size)
    points = [space.clipped(space.point + s * move) for s in (1, -1, signs, -signs)]
    try:
        run = pulled(trial, ONES)  # It weighs all outputs alike.
        sides = [pull_back(trial, subject, space.leaves_at(p), run.cotangents) for p in points]
    except RunFailed:
        return None
    limit = np.max([np.abs(space.covector(values(side.gradients))).max() for side in sides])
    here = space.covector(values(run.gradients))
    rounding = ulps(precision(trial)) * np.abs(space.covector(values(trial.observation.gradients)))
    if not np.abs(here).max() > 2 * limit + 16 * rounding.max():
        return None
    leaf, index = space.element(worst := int(np.abs(here).argmax()))
    message = (
        f"for a cotangent of ones, the gradient of {element(leaf.path, index)} is "
        f"{here[worst]:.6g} on a kink, but no more than {limit:.6g} in size on either side of it"
    )
    return trial.finding("gradient", "backward", message, leaf=leaf.path)
