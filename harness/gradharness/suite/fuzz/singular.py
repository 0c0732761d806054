"""Points at which a function has no derivative to get right.

Zeros and ties make a matrix singular, say. Then `solve` may raise, or return whatever rounding
makes of a division by zero, and neither is a fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gradharness.core.dtypes import HostArray
from gradharness.core.leaves import Leaf
from gradharness.run.observe import RunFailed, evaluate
from gradharness.run.problem import Problem

_NUDGE, _JUMP = 1e-10, 1e-3  # both relative


def is_singular(problem: Problem, ordinary: Callable[[], Problem]) -> bool:
    """Whether the reference fails or jumps here. `ordinary` has the same sizes and plain values."""
    here = _values(problem, _wide(problem))
    if here is None:
        # What is no better at ordinary values is a fault of the code at these sizes.
        other = ordinary()
        return _values(other, _wide(other)) is not None
    rng = np.random.default_rng(0)
    near = _values(problem, [_nudged(leaf, rng) for leaf in _wide(problem)])
    if near is None or near.shape != here.shape:
        return True
    return bool((np.abs(near - here) > _JUMP * (1 + np.abs(here).max(initial=0))).any())


def _wide(problem: Problem) -> list[Leaf]:
    return [replace(leaf.widened(), layout="contiguous") for leaf in problem.leaves]


def _nudged(leaf: Leaf, rng: np.random.Generator) -> Leaf:
    if not leaf.grad:
        return leaf
    noise = rng.uniform(_NUDGE / 2, _NUDGE, leaf.value.shape)
    if leaf.domain:  # It keeps its zeros and its symmetry.
        return leaf.holding(leaf.value * (1 - noise - noise.mT))
    return leaf.holding(np.where(leaf.value == 0, noise, leaf.value * (1 - noise)))


def _values(problem: Problem, leaves: Sequence[Leaf]) -> HostArray | None:
    """All that the reference gives; None if it raises, or if any of it is not finite."""
    try:
        outputs = evaluate(problem.reference, leaves, problem.policy.seed)
    except RunFailed:
        return None
    values = np.concatenate([output.value.ravel() + 0.0 for output in outputs])
    return values if np.isfinite(values).all() else None
