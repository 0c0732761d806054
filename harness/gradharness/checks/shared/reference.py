"""What a trial is held to: the forward pass in float64 if that can be had, else the next best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradharness.checks.shared.agreement import compare_outputs, is_random
from gradharness.checks.shared.differences import Differences
from gradharness.checks.shared.runs import (
    differentiated,
    identical,
    is_wide,
    outputs_of,
    own_outputs,
    precision,
    same_shapes,
    shared,
    values,
    widened,
)
from gradharness.checks.shared.wide import wide_leaves, wide_outputs, wide_pull_back
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.oracle.comparison import Comparison, within
from gradharness.oracle.rounding import Values, magnitude, ulps
from gradharness.run.observe import RunFailed
from gradharness.run.problem import Function
from gradharness.run.trial import Trial

WAY_OUT = "give a `reference`, a plain function with the same arguments that runs in float64"


@dataclass(frozen=True)
class Reference:
    function: Function
    leaves: Sequence[Leaf]
    outputs: Values
    comparison: Comparison | None  # with the subject's outputs; None if that would mean nothing
    caveat: str | None = None  # why this is not the problem's own reference in float64
    at_fault: bool = False  # whether the user's `reference` is the reason


@shared
def reference(trial: Trial) -> Reference:
    subject, given, own = trial.problem.subject, trial.problem.reference, own_outputs(trial)
    try:
        outputs = wide_outputs(trial, given)
    except (RunFailed, Unsupported) as failure:
        cause = str(failure).strip().splitlines()[0][:200]
        if given is subject:
            return _own_precision(trial, f"f does not run in float64 ({cause})")
        return replace(_without_reference(trial, f"the reference raised {cause}"), at_fault=True)
    if not same_shapes(outputs, own):
        if is_random(trial):
            return _without_reference(trial, "f draws other random numbers in float64")
        return Reference(given, wide_leaves(trial), outputs, None)
    comparison = compare_outputs(trial, own, outputs, true=True)
    candidate = Reference(given, wide_leaves(trial), outputs, comparison)
    if not comparison.mismatches:
        return candidate
    if is_random(trial):
        return _without_reference(trial, "f draws other random numbers than the float64 run")
    if given is subject and not is_wide(trial.problem.leaves) and _is_garbage(trial, candidate):
        return _own_precision(trial, "f gives nonsense in float64, as a kernel for one dtype does")
    if given is subject and _has_epsilon_of_dtype(trial):
        return _own_precision(trial, "f has an epsilon that follows the dtype, and matters here")
    return candidate


def _has_epsilon_of_dtype(trial: Trial) -> bool:
    """As `rms_norm` has. It makes f another function in float64, but only for small inputs."""
    problem, moving = trial.problem, differentiated(trial)
    small = [leaf for leaf in moving if magnitude(leaf.value).mean() < 0.1 and not leaf.bounds]
    if not small or not all(np.isfinite(y).all() for y in own_outputs(trial).values()):
        return False
    larger = [x.holding(x.value * 1024) if x in small else x for x in problem.leaves]
    try:
        own, wide = (outputs_of(trial, problem.subject, x) for x in (larger, widened(larger)))
    except RunFailed:
        return False
    return same_shapes(own, wide) and within(own, wide, 4 * ulps(precision(trial)))


def _own_precision(trial: Trial, caveat: str) -> Reference:
    return Reference(trial.problem.subject, trial.problem.leaves, own_outputs(trial), None, caveat)


def _without_reference(trial: Trial, caveat: str) -> Reference:
    """The subject in float64 can at least be held to itself."""
    subject = trial.problem.subject
    try:
        outputs = wide_outputs(trial, subject)
    except (RunFailed, Unsupported):
        return _own_precision(trial, caveat)
    if not same_shapes(outputs, own_outputs(trial)):
        return _own_precision(trial, caveat)
    candidate = Reference(subject, wide_leaves(trial), outputs, None, caveat)
    return _own_precision(trial, caveat) if _is_garbage(trial, candidate) else candidate


def _is_garbage(trial: Trial, wide: Reference) -> bool:
    """A kernel that takes float64 memory for float32 has a gradient that fits nothing."""
    own = own_outputs(trial)
    if is_wide(trial.problem.leaves) or not all(np.isfinite(y).all() for y in own.values()):
        return False
    try:
        run = wide_pull_back(trial, wide.function, trial.observation)
    except RunFailed:
        return True
    moving = {leaf.path for leaf in differentiated(trial)}
    gradients = values(run.gradients)
    if not same_shapes(gradients, values(trial.observation.gradients)):
        return True
    probe = Differences(trial, wide.function, wide.leaves, wide.outputs, moving)
    verdict = probe.verify(run.cotangents, gradients, 1e-3)
    return verdict is None or verdict.answer in ("wrong", "unsure") or not verdict.gap.size


@shared
def differences(trial: Trial, moving: frozenset[str]) -> Differences:
    basis, symmetric = reference(trial), taken_as_symmetric(trial)
    leaves = [replace(x, domain="symmetric") if x.path in symmetric else x for x in basis.leaves]
    return Differences(trial, basis.function, leaves, basis.outputs, moving)


@shared
def taken_as_symmetric(trial: Trial) -> list[str]:
    """The matrices of which f reads one triangle, while their gradient is spread over both.

    `cholesky` and `eigh` do that: they are functions of symmetric matrices.
    """
    return list(_read_by_one_triangle(trial, reference(trial)))


def _read_by_one_triangle(trial: Trial, basis: Reference) -> Iterator[str]:
    gradients = values(trial.observation.gradients)
    for leaf in basis.leaves:
        if leaf.domain or not leaf.grad or not _is_symmetric(leaf.value):
            continue
        if not _is_symmetric(gradient := gradients[leaf.path]) or not np.tril(gradient, -1).any():
            continue
        for triangle in (np.tril, np.triu):
            halved = [x.holding(triangle(x.value)) if x is leaf else x for x in basis.leaves]
            shifted = leaf.holding(
                triangle(leaf.value) + ~triangle(np.ones(leaf.value.shape, bool))
            )
            try:
                if all(
                    identical(outputs_of(trial, basis.function, leaves), basis.outputs)
                    for leaves in (halved, [shifted if x is leaf else x for x in basis.leaves])
                ):
                    yield leaf.path
                    break
            except RunFailed:
                continue


def _is_symmetric(matrix: np.typing.NDArray[np.inexact]) -> bool:
    if matrix.ndim < 2 or not matrix.size or not matrix.shape[-1] == matrix.shape[-2] > 1:
        return False

    def close(one: np.typing.NDArray[np.inexact], other: np.typing.NDArray[np.inexact]) -> bool:
        return bool(np.abs(one - other.conj()).max() <= 1e-4 * magnitude(one).max())

    return close(matrix[..., 0, :], matrix[..., :, 0]) and close(matrix, matrix.mT)
