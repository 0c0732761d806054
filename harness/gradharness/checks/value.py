"""`value`: the forward pass against the reference, and against `expect`."""

from collections.abc import Iterator

import numpy as np

from gradharness.checks.shared.agreement import compare_outputs, findings
from gradharness.checks.shared.expectation import against_expectation
from gradharness.checks.shared.reference import WAY_OUT, reference
from gradharness.checks.shared.runs import is_wide, own_outputs, same_shapes
from gradharness.oracle.rounding import Arrays, Mismatch
from gradharness.results import Finding, Remark
from gradharness.trial import Trial


def value(trial: Trial) -> Iterator[Finding | Remark]:
    problem, own = trial.problem, own_outputs(trial)
    expected = problem.policy.expect.value
    yield from against_expectation(
        trial,
        "value",
        "forward",
        "the value of",
        own,
        expected,
        lambda found, right: compare_outputs(trial, found, right, literal=True),
    )
    if own.keys() <= expected.keys():
        return
    basis = reference(trial)
    if basis.at_fault:
        yield Remark("value", "inconclusive", f"{basis.caveat}")
    elif not same_shapes(basis.outputs, own):
        message = f"f returns {_shapes(own)}, but the reference returns {_shapes(basis.outputs)}"
        yield trial.finding("value", "forward", message)
    elif basis.comparison is None:
        reason = f"{basis.caveat}, so there is nothing to compare the value with; {WAY_OUT}"
        yield Remark("value", "note" if expected else "not_applicable", reason)
    elif wrong := [m for m in basis.comparison.mismatches if m.path not in expected]:
        if problem.policy.drawn and all(map(_is_at_a_pole, wrong)):
            yield Remark("value", "inconclusive", "f is not finite at this draw")
        else:
            itself = problem.reference is problem.subject
            source = "f in float64 gives" if itself else "the reference gives"
            yield from findings(trial, "value", "forward", wrong, "the value of", source)
    elif problem.reference is problem.subject and is_wide(problem.leaves) and not expected:
        yield Remark("value", "not_applicable", "f in float64 is its own reference")


def _is_at_a_pole(mismatch: Mismatch) -> bool:
    """Rounding decides there between a huge number, either infinity and NaN."""
    right, wrong = mismatch.right, mismatch.excess > 1
    unsettled = ~np.isfinite(right) | (mismatch.allowed > np.abs(right) / 4) & (right != 0)
    return bool((unsettled & ~(np.isfinite(mismatch.found) & np.isfinite(right)))[wrong].all())


def _shapes(arrays: Arrays) -> str:
    return ", ".join(f"{path} of shape {list(array.shape)}" for path, array in arrays.items())
