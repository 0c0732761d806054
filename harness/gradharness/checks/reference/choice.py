"""Choosing what a trial is held to: the forward pass in float64 if possible, else the next best."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from gradharness.checks.reference.compare import compare_outputs
from gradharness.checks.reference.finite_differences import FiniteDifferences
from gradharness.checks.reference.precision import (
    Precision,
    epsilon_follows_dtype,
    float64_is_garbage,
)
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.oracle.comparison import Comparison, identical, same_shapes
from gradharness.oracle.coordinates import is_symmetric
from gradharness.oracle.rounding import Values
from gradharness.run.observe import RunFailed
from gradharness.run.problem import Function
from gradharness.run.trial import Trial

GIVE_A_REFERENCE = (
    "give a `reference`, a plain function with the same arguments that runs in float64"
)
_OTHER_NUMBERS = "f draws other random numbers than the float64 run"


@dataclass(frozen=True)
class Reference:
    """The function whose finite differences are the truth, its inputs, and its outputs there."""

    trial: Trial
    function: Function
    leaves: Sequence[Leaf]
    outputs: Values
    comparison: Comparison | None = None  # with the subject's outputs, if that means anything
    caveat: str | None = None  # why this is not the problem's own reference in float64
    at_fault: bool = False  # whether the user's `reference` is the reason
    held: Function | None = None  # the function with some stopped values held, to be differenced

    def differences(self, moving: Collection[str]) -> FiniteDifferences:
        leaves = self.with_domains(self.leaves)
        function = self.held or self.function
        return FiniteDifferences(self.trial, function, leaves, self.outputs, moving)

    def with_domains(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        return [replace(x, domain="symmetric") if x.path in self.symmetric else x for x in leaves]

    @cached_property
    def symmetric(self) -> Sequence[str]:
        """The matrices of which f reads one triangle, while their gradient is spread over both.

        `cholesky` and `eigh` do that: they are functions of symmetric matrices.
        """
        return [x.path for x in self.leaves if self._is_spread(x) and self._reads_one_triangle(x)]

    def _is_spread(self, leaf: Leaf) -> bool:
        if leaf.domain or not leaf.grad or not is_symmetric(leaf.value, conjugate=True):
            return False
        gradient = self.trial.observation.gradients[leaf.path].value
        return is_symmetric(gradient, conjugate=True) and bool(np.tril(gradient, -1).any())

    def _reads_one_triangle(self, leaf: Leaf) -> bool:
        def is_ignored(filling: int, read: np.typing.NDArray[np.bool_]) -> bool:
            other = leaf.holding(np.where(read, leaf.value, filling))
            leaves = [other if x is leaf else x for x in self.leaves]
            # Not `outputs`: differentiated, `eigvalsh` takes a routine that rounds otherwise.
            evaluate = partial(self.trial.evaluate, self.function)
            return identical(evaluate(leaves), evaluate(self.leaves))

        for triangle in (np.tril, np.triu):
            read = triangle(np.ones(leaf.value.shape, bool))
            with suppress(RunFailed):
                if is_ignored(0, read) and is_ignored(1, read):
                    return True
        return False


def choose_reference(trial: Trial) -> Reference:
    subject, given, own = trial.problem.subject, trial.problem.reference, trial.outputs
    try:
        outputs = trial.float64_outputs(given)
    except (RunFailed, Unsupported) as failure:
        cause = str(failure).strip().splitlines()[0][:200]
        if given is subject:
            return _subject_as_it_is(trial, f"f does not run in float64 ({cause})")
        return replace(_subject_in_float64(trial, f"the reference raised {cause}"), at_fault=True)
    if not same_shapes(outputs, own):
        if trial.may_draw_otherwise(elsewhere=True):
            return _subject_in_float64(trial, "f draws other random numbers in float64")
        return Reference(trial, given, trial.float64_leaves, outputs)
    if trial.problem.value_reference:  # The values differ by design.
        agreed = Comparison([], trial.epsilon, 0.0)
        return Reference(trial, given, trial.float64_leaves, outputs, agreed)
    if trial.drew_other_numbers(outputs):
        return _subject_in_float64(trial, _OTHER_NUMBERS)
    comparison = compare_outputs(trial, Precision.declared(trial), own, outputs, "verified")
    if comparison.mismatches:
        if trial.may_draw_otherwise(elsewhere=True):
            return _subject_in_float64(trial, _OTHER_NUMBERS)
        if given is subject and float64_is_garbage(trial, subject):
            caveat = "f gives nonsense in float64, as a kernel for one dtype does"
            return _subject_as_it_is(trial, caveat)
        if given is subject and epsilon_follows_dtype(trial):
            caveat = "f has an epsilon that follows the dtype, and matters here"
            return _subject_as_it_is(trial, caveat)
    return Reference(trial, given, trial.float64_leaves, outputs, comparison)


def _subject_as_it_is(trial: Trial, caveat: str) -> Reference:
    problem = trial.problem
    return Reference(trial, problem.subject, problem.leaves, trial.outputs, caveat=caveat)


def _subject_in_float64(trial: Trial, caveat: str) -> Reference:
    """Fall back on the subject in float64, which can at least be held to itself."""
    subject = trial.problem.subject
    # Only a hand-written kernel misreads float64, and asking costs a whole verification.
    if not trial.runs_in_float64(subject) or (
        trial.ran_rules and float64_is_garbage(trial, subject)
    ):
        return _subject_as_it_is(trial, caveat)
    outputs = trial.float64_outputs(subject)
    return Reference(trial, subject, trial.float64_leaves, outputs, caveat=caveat)
