"""`value`: the forward pass against `expect`, the reference, and itself undifferentiated."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gradharness.checks.derivatives.expectation import against_expectation
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.reference.choice import GIVE_A_REFERENCE
from gradharness.checks.reference.compare import compare_outputs, digits_lost, findings
from gradharness.checks.reference.precision import Precision
from gradharness.checks.variants import check_variants
from gradharness.core.results import Finding, Remark, Report
from gradharness.oracle.comparison import Mismatch, same_shapes
from gradharness.oracle.rounding import Values


def value(trial: NumericTrial) -> Iterator[Report]:
    problem, judged = trial.problem, trial
    if problem.value_reference:
        plain = replace(problem, reference=problem.value_reference, value_reference=None)
        judged = NumericTrial(plain, guarded=False)
    reports = list(_against_the_truth(judged))
    yield from reports
    if not any(isinstance(report, Finding) for report in reports):
        yield from check_variants("value", trial, in_addition=True)


def _against_the_truth(trial: NumericTrial) -> Iterator[Report]:
    own, expected = trial.outputs, trial.policy.expect.value
    compare = partial(compare_outputs, trial, Precision.declared(trial), against="literal")
    yield from against_expectation(trial, "value", own, expected, compare)
    if own.keys() <= expected.keys():
        return
    reference, is_own = trial.reference, trial.problem.reference is trial.problem.subject
    if reference.at_fault:
        yield Remark("value", "inconclusive", f"{reference.caveat}")
    elif not same_shapes(reference.outputs, own):
        shapes = _shapes(own), _shapes(reference.outputs)
        message = f"f returns {shapes[0]}, but the reference returns {shapes[1]}"
        yield trial.finding("value", "forward", message)
    elif reference.comparison is None:
        reason = f"so there is nothing to compare the value with; {GIVE_A_REFERENCE}"
        yield Remark(
            "value", "note" if expected else "not_applicable", f"{reference.caveat}, {reason}"
        )
    elif wrong := [m for m in reference.comparison.mismatches if m.path not in expected]:
        if trial.policy.excuse_singular_points and all(map(_is_at_a_pole, wrong)):
            yield Remark("value", "inconclusive", "f is not finite at this draw")
        else:
            source = "f in float64 gives" if is_own else "the reference gives"
            yield from findings(trial, "value", "forward", wrong, "the value of", source)
    elif reference.comparison.digits_lost:
        yield Remark("value", "inconclusive", digits_lost("value", reference.comparison))
    elif is_own and trial.is_float64 and not expected:
        yield Remark("value", "not_applicable", "f in float64 is its own reference")


def _is_at_a_pole(mismatch: Mismatch) -> bool:
    """Return whether rounding alone decides between a huge number, an infinity and NaN here."""
    right, wrong = mismatch.right, mismatch.excess > 1
    unsettled = ~np.isfinite(right) | (mismatch.allowed > np.abs(right) / 4) & (right != 0)
    return bool((unsettled & ~(np.isfinite(mismatch.found) & np.isfinite(right)))[wrong].all())


def _shapes(arrays: Values) -> str:
    return ", ".join(f"{path} of shape {list(array.shape)}" for path, array in arrays.items())
