"""The same problem at a point close by, where the input's zeros and ties are gone."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from gradharness.checks.shared.reference import reference, taken_as_symmetric
from gradharness.checks.shared.runs import (
    differentiated,
    gradients_fit,
    is_wide,
    own_outputs,
    precision,
    same_shapes,
    shared,
    unwatched,
)
from gradharness.core.leaves import Leaf
from gradharness.oracle.coordinates import Coordinates
from gradharness.oracle.surface import random_direction
from gradharness.run.observe import RunFailed
from gradharness.run.trial import Trial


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


@shared
def another(trial: Trial, number: int, only: str | None) -> Trial:
    """Other values, for all leaves or `only` one, so that examples that get mixed up show."""
    problem = trial.problem
    pairs = zip(problem.leaves, moved(trial, number / 8, outward=False), strict=True)
    leaves = [new if only in (None, old.path) else old for old, new in pairs]
    try:
        other = unwatched(replace(problem, leaves=leaves), number)
        if same_shapes(own_outputs(other), own_outputs(trial)):
            return other
    except RunFailed:
        pass  # f is not defined there, and the cotangent alone has to differ.
    return unwatched(problem, number)


@shared
def unlike(trial: Trial) -> Trial:
    """Another example whose masks and maxima lie elsewhere too, if f is defined there.

    Reversing every axis keeps ranges, the sums of rows, and a matrix positive definite.
    """
    other = another(trial, 1, None)
    leaves = [
        leaf.holding(np.flip(leaf.value).copy()) if leaf.grad and not leaf.domain else leaf
        for leaf in other.problem.leaves
    ]
    with suppress(RunFailed):
        flipped = unwatched(replace(other.problem, leaves=leaves), 1)
        if same_shapes(own_outputs(flipped), own_outputs(other)) and _is_finite(flipped):
            return flipped
    return other


def _is_finite(trial: Trial) -> bool:
    run = trial.observation
    return all(np.isfinite(array.value).all() for array in (*run.outputs, *run.gradients.values()))


def distance_beside(trial: Trial) -> float:
    """Far enough for the steps of finite differences to fit in, and for the dtype to tell."""
    least = 2.0**-10 if is_wide(reference(trial).leaves) else 2.0**-4
    return min(max(least, 64 * precision(trial)), 1 / 4)


@shared
def nearby(trial: Trial) -> Trial | None:
    """None if f is not defined around the input."""
    distance = distance_beside(trial)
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
