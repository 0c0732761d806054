"""`value`: the forward pass against `expect`, the reference, and itself undifferentiated."""

from collections.abc import Iterator, Sequence

import numpy as np

from gradharness.checks.errors import raised_under
from gradharness.checks.repeatable import unrepeatable
from gradharness.checks.shared.agreement import compare_outputs, digits_lost, findings, is_random
from gradharness.checks.shared.expectation import against_expectation
from gradharness.checks.shared.reference import WAY_OUT, reference
from gradharness.checks.shared.runs import identical, is_wide, own_outputs, same_shapes, values
from gradharness.core.errors import Unsupported
from gradharness.core.results import Finding, Remark
from gradharness.oracle.rounding import Mismatch, Values
from gradharness.run.observe import Fetched, RunFailed, evaluate
from gradharness.run.trial import Trial


def value(trial: Trial) -> Iterator[Finding | Remark]:
    reports = list(_differentiated(trial))
    yield from reports
    if not trial.problem.policy.drawn and not any(isinstance(r, Finding) for r in reports):
        yield from _undifferentiated(trial)


def _undifferentiated(trial: Trial) -> Iterator[Finding | Remark]:
    """Under differentiation other code may run in f's place, such as a rule's own forward pass."""
    problem, own, how = trial.problem, own_outputs(trial), "when it is not differentiated,"
    try:
        run = evaluate(problem.subject, problem.leaves, problem.policy.seed, inference=True)
    except Unsupported as limit:
        yield Remark("value", "note", f"f was not run undifferentiated: {limit}")
        return
    except RunFailed as failure:
        yield raised_under("value", how, failure, trial)
        return
    # For inference f may return more, such as a cache.
    run = [output for output in run if output.path in own] or run
    plain, kinds, own_kinds = values(run), _kinds(run), _kinds(trial.observation.outputs)
    if kinds != own_kinds:
        message = f"{how} f returns {kinds}, but otherwise {own_kinds}"
        found = [trial.finding("value", "forward", message)]
    elif identical(plain, own):
        return
    else:
        wrong = compare_outputs(trial, plain, own).mismatches
        what, source = f"{how} the value of", "under differentiation it is"
        found = list(findings(trial, "value", "forward", wrong, what, source))
    if found and not is_random(trial) and not unrepeatable(trial):
        yield from found


def _kinds(outputs: Sequence[Fetched]) -> str:
    return ", ".join(sorted(f"{y.path} as {y.info.dtype}{list(y.info.shape)}" for y in outputs))


def _differentiated(trial: Trial) -> Iterator[Finding | Remark]:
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
    elif basis.comparison.lost:
        yield Remark("value", "inconclusive", digits_lost("value", basis.comparison))
    elif problem.reference is problem.subject and is_wide(problem.leaves) and not expected:
        yield Remark("value", "not_applicable", "f in float64 is its own reference")


def _is_at_a_pole(mismatch: Mismatch) -> bool:
    """Rounding decides there between a huge number, either infinity and NaN."""
    right, wrong = mismatch.right, mismatch.excess > 1
    unsettled = ~np.isfinite(right) | (mismatch.allowed > np.abs(right) / 4) & (right != 0)
    return bool((unsettled & ~(np.isfinite(mismatch.found) & np.isfinite(right)))[wrong].all())


def _shapes(arrays: Values) -> str:
    return ", ".join(f"{path} of shape {list(array.shape)}" for path, array in arrays.items())
