"""Other inputs for the same problem: just beside the given one, or clearly different from it."""

from collections.abc import Collection, Iterator
from contextlib import nullcontext, suppress

import numpy as np

from gradharness.checks.reference.choice import Reference
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.hooking.launches import Launches, launching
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


def away_from_initial_values(reference: Reference) -> Iterator[list[Leaf]]:
    """Yield the leaves with those moved that are all ones or all zeros: vectors, then matrices.

    Outside a model such a matrix is more often a mask, which hides everything once it has moved.
    """

    def is_initial(leaf: Leaf) -> bool:
        return not leaf.domain and (not leaf.value.any() or bool((leaf.value == 1).all()))

    trial = reference.trial
    initial = list(filter(is_initial, trial.differentiated))
    vectors = {leaf.path for leaf in initial if leaf.value.ndim <= 1}
    matrices = {x.path for x in initial if trial.modules or trial.is_model} - vectors
    for moving in filter(None, (vectors, matrices)):
        yield _moved(reference, 1 / 4, outward=False, moving=moving)


def dissimilar_example(reference: Reference) -> Trial:
    """Return another example whose masks, maxima and indices lie elsewhere, if f is defined there.

    Reversing every axis keeps ranges, the sums of rows, and a matrix positive definite.
    """
    other = another_example(reference, 1)
    flipped = [
        leaf.holding(np.flip(leaf.value).copy()) if leaf.grad and not leaf.domain else leaf
        for leaf in other.problem.leaves
    ]
    every_leaf = [_with_other_constants(leaf, reference.trial) for leaf in flipped]
    for leaves in (every_leaf, flipped):
        if (found := _if_defined(reference.trial, leaves)) and same_shapes(
            found.outputs, other.outputs
        ):
            return found
    return other


def larger_examples(trial: Trial) -> Iterator[Trial]:
    """Yield the example twice as long in its first axis, and in its last, where f accepts that.

    It is enlarged, not cut, so that every index stays in range. Each argument that has the same
    size there is enlarged with it, or else the first alone.
    """
    leaves, recorder = trial.problem.leaves, trial.recorder
    first = next((leaf for leaf in leaves if leaf.grad and leaf.value.ndim), None)
    # Nothing holds compiled code to its arrays' bounds, and a mesh needs sizes that it divides.
    unchecked = recorder.compiled_rules or trial.backend.device == "cuda"
    if first is None or unchecked or trial.problem.ranks or any(x.sharding for x in leaves):
        return
    for axis in (0,) if recorder.kernels or first.value.ndim == 1 else (0, -1):
        size = first.value.shape[axis]
        alike = [x for x in leaves if x.value.ndim and x.value.shape[axis] == size]
        for chosen in [alike, [first]] if len(alike) > 1 and not recorder.kernels else [alike]:
            doubled = [
                x.holding(np.concatenate([x.value] * 2, axis)) if x in chosen else x for x in leaves
            ]
            if larger := _if_defined(trial, doubled):
                yield larger
                break


def _if_defined(trial: Trial, leaves: list[Leaf]) -> Trial | None:
    has_kernels = bool(trial.recorder.kernels)
    with suppress(RunFailed, Unsupported):
        # A kernel takes any sizes and indices, and reads past its arrays if they do not fit.
        with launching(Launches(check_memory=True)) if has_kernels else nullcontext() as launches:
            other = trial.at(leaves, 1)
        if launches and launches.faults:
            return None
        other = trial.at(leaves, 1) if has_kernels else other
        if all_finite(other.outputs) and all_finite(values(other.observation.gradients)):
            return other if other.gradients_fit(other.observation) else None
    return None


def _with_other_constants(leaf: Leaf, trial: Trial) -> Leaf:
    """Rearrange an array that is not differentiated, in a way that keeps an index valid."""
    value = leaf.value
    if leaf.grad or leaf.state or leaf.domain or not value.size:
        return leaf
    if value.dtype.kind not in "iu":
        return leaf.holding(np.flip(value).copy())
    if value.ndim == 1 and (value[1:] >= value[:-1]).all():  # Offsets must stay in order.
        return leaf.holding(value[0] + (value[-1] - value[::-1]))
    # Each column may have its own range, and on a GPU a bad index ends the process.
    if value.ndim and not trial.recorder.compiled_rules and trial.backend.device != "cuda":
        return leaf.holding(np.flip(value, int(np.argmax(value.shape))).copy())
    return leaf


def _moved(
    reference: Reference, distance: float, *, outward: bool, moving: Collection[str] = ()
) -> list[Leaf]:
    """Move each element by up to `distance` of its size: either way, or only towards zero."""
    trial = reference.trial
    moving = moving or {leaf.path for leaf in trial.differentiated}
    space = Coordinates(reference.with_domains(trial.problem.leaves), moving)
    rng = Stream.NEARBY_POINT.generator(trial.policy.seed)
    # The moves differ widely in size, so that tied values part even in a narrow dtype.
    move = random_direction(rng, space.scale(0)) * rng.uniform(0.25, 1, space.point.size)
    if not outward:  # A zero moves upwards.
        move = np.copysign(move, np.where(space.point > 0, -1, 1))
    return space.leaves_at(space.within_bounds(space.point + distance * move))
