"""Other inputs for the same problem: just beside the given one, or clearly different from it."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from gradharness.checks.reference.choice import Reference
from gradharness.core.leaves import Leaf
from gradharness.oracle.comparison import all_finite, same_shapes
from gradharness.oracle.coordinates import Coordinates, Stream, random_direction
from gradharness.run.observe import RunFailed, values
from gradharness.run.trial import Trial, in_float64


def nearby_distance(reference: Reference) -> float:
    """Return a relative distance that the dtype resolves, with room for finite differences."""
    least = 2.0**-10 if in_float64(reference.leaves) else 2.0**-4
    return min(max(least, 64 * reference.trial.epsilon), 1 / 4)


def nearby_leaves(reference: Reference) -> Iterator[list[Leaf]]:
    """Yield a point just beside the input, then one that is likelier to be in f's domain."""
    for outward in (True, False):
        yield _moved(reference, nearby_distance(reference), outward=outward)


def another_example(reference: Reference, number: int, only: str | None = None) -> Trial:
    """Return a trial with another cotangent, and other values in all leaves or in `only` one."""
    trial, leaves = reference.trial, reference.trial.problem.leaves
    pairs = zip(leaves, _moved(reference, number / 8, outward=False), strict=True)
    with suppress(RunFailed):
        other = trial.at([new if only in (None, old.path) else old for old, new in pairs], number)
        if same_shapes(other.outputs, trial.outputs):
            return other
    return trial.at(leaves, number)  # f is not defined there, so only the cotangent differs.


def dissimilar_example(reference: Reference) -> Trial:
    """Return another example whose masks and maxima lie elsewhere too, if f is defined there.

    Reversing every axis keeps ranges, the sums of rows, and a matrix positive definite.
    """
    other = another_example(reference, 1)
    leaves = [
        leaf.holding(np.flip(leaf.value).copy()) if leaf.grad and not leaf.domain else leaf
        for leaf in other.problem.leaves
    ]
    with suppress(RunFailed):
        flipped = other.at(leaves, 1)
        finite = all_finite(flipped.outputs) and all_finite(values(flipped.observation.gradients))
        if finite and same_shapes(flipped.outputs, other.outputs):
            return flipped
    return other


def _moved(reference: Reference, distance: float, *, outward: bool) -> list[Leaf]:
    """Move each element by up to `distance` of its size: either way, or only towards zero."""
    trial = reference.trial
    moving = {leaf.path for leaf in trial.differentiated}
    space = Coordinates(reference.with_domains(trial.problem.leaves), moving)
    rng = Stream.NEARBY_POINT.generator(trial.policy.seed)
    # The moves differ widely in size, so that tied values part even in a narrow dtype.
    move = random_direction(rng, space.scale(0)) * rng.uniform(0.25, 1, space.point.size)
    if not outward:  # A zero moves upwards.
        move = np.copysign(move, np.where(space.point > 0, -1, 1))
    return space.leaves_at(space.within_bounds(space.point + distance * move))
