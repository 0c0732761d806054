"""Forward-mode runs of a trial's function."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradharness.checks.shared.agreement import standard_for
from gradharness.checks.shared.derived import renamed, tangents_of, unless_unsupported
from gradharness.checks.shared.reference import differences, reference
from gradharness.checks.shared.runs import (
    own_outputs,
    shared,
    values,
)
from gradharness.core.dtypes import is_inexact
from gradharness.core.leaves import Leaf
from gradharness.oracle.comparison import compare
from gradharness.oracle.coordinates import mirrored
from gradharness.oracle.rounding import Mismatch, Values
from gradharness.oracle.surface import random_direction
from gradharness.run.observe import Fetched, evaluate
from gradharness.run.problem import Function
from gradharness.run.trial import Trial


def tangents_for(trial: Trial, paths: frozenset[str]) -> list[Leaf]:
    """For each differentiated leaf: random within its domain if it is in `paths`, else zero."""
    probe = differences(trial, paths)
    space, rng = probe.space, np.random.default_rng([trial.problem.policy.seed, 7])
    direction = random_direction(rng, probe.scale)
    moves = {leaf.path: mirrored(leaf, space.part(direction, leaf)) for leaf in space.moving}
    return [
        replace(leaf, layout="contiguous").holding(moves.get(leaf.path, np.zeros(leaf.value.shape)))
        for leaf in trial.problem.leaves
        if leaf.grad
    ]


def push(trial: Trial, given: Sequence[Leaf], only: str | None = None) -> dict[str, Fetched]:
    """The outputs' tangents. `given` holds the inputs, then the tangents of all or `only` one."""
    function, seed = _pushforward(trial, only), trial.problem.policy.seed
    with unless_unsupported(function, given, seed):
        pushed = evaluate(function, given, seed)
    pairs = zip(trial.observation.outputs, pushed, strict=True)
    return {y.path: replace(t, path=y.path) for y, t in pairs if is_inexact(y.info.dtype)}


@shared
def _pushforward(trial: Trial, only: str | None) -> Function:
    subject = trial.problem.subject
    leaves = [replace(x, grad=x.grad and only in (None, x.path)) for x in trial.problem.leaves]
    return Function(trial.backend, lambda a: tangents_of(subject, leaves, a)[1], subject.site)


def tangents_apart(
    trial: Trial, tangents: Sequence[Leaf], own: Values, right: Values
) -> list[Mismatch]:
    """Where two results for the same tangents differ by more than rounding."""

    def computation(given: Sequence[Leaf]) -> Values:
        return values(push(trial, given))

    finite = {path: np.isfinite(y) for path, y in own_outputs(trial).items() if path in own}
    own, right = ({p: np.where(finite[p], t[p], 0) for p in finite} for t in (own, right))
    given = [*trial.problem.leaves, *renamed(tangents, "tangent", grad=True)]
    forward = reference(trial).comparison
    standard = standard_for(trial, given, computation, computation, own, forward)
    return compare(own, right, replace(standard, right_in_float64=lambda: True)).mismatches
