"""Choosing what a trial is held to: the forward pass in float64 if possible, else the next best."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gradharness.checks.reference.compare import compare_outputs
from gradharness.checks.reference.domains import implied_domains, with_domains
from gradharness.checks.reference.finite_differences import FiniteDifferences
from gradharness.checks.reference.precision import (
    Precision,
    epsilon_follows_dtype,
    float64_is_garbage,
)
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.names import Domain
from gradharness.oracle.comparison import Comparison, same_shapes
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
        return with_domains(leaves, self.domains)

    @cached_property
    def domains(self) -> Mapping[str, Domain]:
        """The matrices that f turns out to be meant for, where the user has given no `domain`."""
        return implied_domains(self.trial, self.function, self.leaves, self.outputs)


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
