"""Finding the arguments that f takes for symmetric or triangular matrices, and for nothing else.

Off that domain the gradient is a convention, as with `cholesky`, or f refuses to run.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from gradharness.checks.reference.finite_differences import FiniteDifferences
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.names import Domain
from gradharness.oracle.comparison import identical, same_shapes
from gradharness.oracle.coordinates import is_symmetric
from gradharness.oracle.rounding import Values
from gradharness.oracle.thresholds import SHORT_STEP_RTOL, WIDENED_RTOL
from gradharness.run.observe import RunFailed, values
from gradharness.run.problem import Function
from gradharness.run.trial import Trial, in_float64


def structure_of(leaf: Leaf) -> Domain | None:
    """Return the domain that a square matrix with none stated happens to lie in."""
    matrix = leaf.value
    is_square = matrix.ndim > 1 and 1 < matrix.shape[-1] == matrix.shape[-2]
    if leaf.domain or not (leaf.grad and is_square and matrix.size):
        return None
    if is_symmetric(matrix, conjugate=True):
        return "symmetric"
    # The corner alone rules out most matrices.
    if not matrix[..., :1, -1:].any() and not np.triu(matrix, 1).any():
        return "lower"
    return "upper" if not matrix[..., -1:, :1].any() and not np.tril(matrix, -1).any() else None


def with_domains(leaves: Sequence[Leaf], domains: Mapping[str, Domain]) -> list[Leaf]:
    return [replace(x, domain=domains[x.path]) if x.path in domains else x for x in leaves]


def implied_domains(
    trial: Trial, function: Function, leaves: Sequence[Leaf], outputs: Values
) -> Mapping[str, Domain]:
    found = {x.path: domain for x in leaves if (domain := structure_of(x))}
    symmetric = [x for x in leaves if found.get(x.path) == "symmetric"]
    certain: dict[str, Domain] = {
        x.path: "symmetric"
        for x in symmetric
        if _is_spread(trial, x) and _reads_one_triangle(trial, function, leaves, x)
    }
    usable = trial.has_elements and trial.gradients_fit(trial.observation)
    # A rule that lacks a transpose can be right on symmetric matrices too.
    if found == certain or trial.ran_rules or not (usable and in_float64(leaves)):
        return certain

    def error(domains: Mapping[str, Domain]) -> float:
        run = trial.observation
        within = with_domains(leaves, domains)
        gradients = values(trial.float64_run(function, run).gradients)
        differences = FiniteDifferences(trial, function, within, outputs, found)
        return differences.relative_error(run.cotangents, gradients)

    with suppress(RunFailed, Unsupported):
        if same_shapes(outputs, trial.outputs) and (free := error(certain)) > 10 * WIDENED_RTOL:
            # A wrong gradient can lie wholly in the other triangle, so there f must be undefined.
            domains = {p: d for p, d in found.items() if d == "symmetric" or free == math.inf}
            if domains != certain and error(domains) < min(free / 16, SHORT_STEP_RTOL):
                return domains
    return certain


def _is_spread(trial: Trial, leaf: Leaf) -> bool:
    """Return whether the gradient is shared between both triangles."""
    gradient = trial.observation.gradients[leaf.path].value
    if not is_symmetric(gradient, conjugate=True):
        return False
    # At the identity that of `eigvalsh` is diagonal, and spreads only just beside it.
    return bool(np.tril(gradient, -1).any() or (gradient.any() and not trial.ran_rules))


def _reads_one_triangle(
    trial: Trial, function: Function, leaves: Sequence[Leaf], leaf: Leaf
) -> bool:
    # Not the first run's outputs: differentiated, `eigvalsh` rounds otherwise.
    plain = cache(lambda: trial.evaluate(function, leaves))

    def is_ignored(filling: int, read: np.typing.NDArray[np.bool_]) -> bool:
        other = leaf.holding(np.where(read, leaf.value, filling))
        filled = [other if x is leaf else x for x in leaves]
        return identical(trial.evaluate(function, filled), plain())

    for triangle in (np.tril, np.triu):
        read = triangle(np.ones(leaf.value.shape, bool))
        with suppress(RunFailed):
            if is_ignored(0, read) and is_ignored(1, read):
                return True
    return False
