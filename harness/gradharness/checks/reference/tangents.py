"""Making tangents for forward mode, and comparing the tangents that come out."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from gradharness.checks.reference.choice import Reference
from gradharness.checks.reference.compare import derivative_standard, rounding_probe
from gradharness.checks.reference.precision import Precision
from gradharness.core.leaves import Leaf
from gradharness.oracle.comparison import Mismatch, compare
from gradharness.oracle.coordinates import Coordinates, Stream, mirrored, random_direction
from gradharness.oracle.rounding import Values
from gradharness.run.observe import values
from gradharness.run.trial import renamed


def random_tangents(reference: Reference, paths: Collection[str]) -> list[Leaf]:
    """Return a tangent for each differentiated leaf: random if it is in `paths`, else zero."""
    trial, space = reference.trial, Coordinates(reference.with_domains(reference.leaves), paths)
    direction = random_direction(Stream.TANGENT.generator(trial.policy.seed), space.scale())
    moves = {leaf.path: mirrored(leaf, space.part(direction, leaf)) for leaf in space.moving}
    return [
        replace(leaf, layout="contiguous").holding(moves.get(leaf.path, np.zeros(leaf.value.shape)))
        for leaf in trial.problem.leaves
        if leaf.grad
    ]


def compare_tangents(
    reference: Reference, precision: Precision, inputs: Sequence[Leaf], found: Values, right: Values
) -> list[Mismatch]:
    """Return where two results for the same input tangents differ by more than rounding."""
    trial = reference.trial

    def computation(given: Sequence[Leaf]) -> Values:
        return values(trial.jvp(given))

    finite = {path: np.isfinite(y) for path, y in trial.outputs.items() if path in found}
    found, right = ({p: np.where(finite[p], t[p], 0) for p in finite} for t in (found, right))
    given = [*trial.problem.leaves, *renamed(inputs, "tangent", grad=True)]
    probe = rounding_probe(trial, given, computation, computation, found)
    standard = derivative_standard(trial, precision, probe, reference.comparison)
    return compare(found, right, replace(standard, right_in_float64=lambda: True)).mismatches
