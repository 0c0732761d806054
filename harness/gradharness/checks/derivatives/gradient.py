"""`gradient`: the reverse-mode gradient against `expect` and against finite differences."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np

from gradharness.checks.derivatives.expectation import against_expectation
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.reference.compare import compare_gradients
from gradharness.checks.reference.domains import structure_of
from gradharness.checks.reference.examine import MISSHAPEN, examine
from gradharness.checks.reference.precision import Precision
from gradharness.checks.variants import check_variants
from gradharness.core.errors import Unsupported
from gradharness.core.results import Finding, LeafVerdict, Remark, Report
from gradharness.oracle.comparison import Comparison, all_finite, same_shapes
from gradharness.oracle.rounding import Values
from gradharness.run.cotangents import ONES
from gradharness.run.observe import RunFailed, values
from gradharness.run.trial import Trial


def gradient(trial: NumericTrial) -> Iterator[Report]:
    reports = list(_against_the_truth(trial))
    yield from reports
    if all(isinstance(report, Remark) and report.status == "note" for report in reports):
        yield from check_variants("gradient", trial, in_addition=True)


def verdict_by_leaf(trial: NumericTrial, said: Sequence[Report] | None) -> dict[str, LeafVerdict]:
    """Return what the reports of this check mean for each leaf."""
    statuses = {r.status if isinstance(r, Remark) else "failed" for r in said or ()} - {"note"}
    if said is None or "gradient" in trial.policy.skip:
        return {}
    paths = [leaf.path for leaf in trial.differentiated]
    wrong, right = {r.leaf for r in said if isinstance(r, Finding)}, set[str]()
    with suppress(RunFailed, Unsupported):
        gradients = values(trial.observation.gradients)
        verified = trial.gradient_verdict.verified if statuses else paths
        right = {path for path in verified if np.isfinite(gradients[path]).all()}
    return {p: "wrong" if p in wrong else "right" if p in right else "unverified" for p in paths}


def _against_the_truth(trial: NumericTrial) -> Iterator[Report]:
    if not trial.gradients_fit(trial.observation):
        reported = "shape" not in trial.policy.skip
        yield Remark("gradient", "skipped" if reported else "inconclusive", MISSHAPEN)
        return
    if expected := trial.policy.expect.grad:
        differences = list(_against_expectation(trial))
        yield from differences or _with_other_cotangents(trial)
    if not trial.inexact_outputs:
        reason = "f returns no floating-point array, so it has no gradient to check"
        yield Remark("gradient", "inconclusive", reason)
    elif not trial.has_elements:
        yield from [] if expected else _with_no_elements(trial)
    elif any(leaf.path not in expected for leaf in trial.differentiated):
        for path, domain in trial.reference.domains.items():
            reason = f"f takes {path} to be {domain}, so it was checked within that domain"
            yield Remark("gradient", "note", reason)
        verdict = trial.gradient_verdict
        if verdict.findings and (sampler := trial.draws.implicit):
            reason = (
                f"the gradient of {sampler} is right only on average over its draws, which finite "
                "differences cannot confirm: give f the sample as an argument"
            )
            yield Remark("gradient", "inconclusive", reason)
            return
        yield from verdict.findings or trial.findings_once_trained
        yield from trial.stops.reports()
        yield from (Remark("gradient", "note", note) for note in verdict.notes)
        wrong = {found.leaf for found in verdict.findings if not trial.ran_rules}
        yield from (Remark("gradient", "note", hint) for hint in _hints(trial, wrong))
        if verdict.doubt:
            suspects = {x.path for x in trial.differentiated if verdict.doubt.cause == "jump"}
            reason = "; ".join([verdict.doubt.message, *_hints(trial, suspects)])
            yield Remark("gradient", "inconclusive", reason)


def _hints(trial: NumericTrial, suspects: Collection[str | None]) -> Iterator[str]:
    """Yield what the user may have left unsaid about these leaves."""
    if trial.is_model or trial.policy.quick or trial.policy.one_cotangent:
        return  # Its leaves are weights, or of our own making.
    leaves = trial.reference.with_domains(trial.differentiated)
    for leaf in (x for x in leaves if x.path in suspects):
        is_whole = leaf.value.size > 1 and np.array_equal(leaf.value, np.round(leaf.value))
        if is_whole and len(leaves) > 1:
            yield f"if {leaf.path} is a label or a mask, leave it out with `wrt`"
        elif domain := structure_of(leaf):
            yield f"if f is meant only for {leaf.path} that is {domain}, say so with `domain`"


def _with_no_elements(trial: Trial) -> list[Report]:
    """Check that every gradient is zero, though that says nothing of the rule."""
    found: list[Report] = [
        trial.finding("gradient", "backward", f"the output is empty, yet {path} has a gradient")
        for path, gradient in values(trial.observation.gradients).items()
        if gradient.any()
    ]
    empty = "outputs" if trial.differentiated else "inputs"
    return found or [Remark("gradient", "not_applicable", f"the {empty} have no elements")]


def _against_expectation(trial: Trial) -> Iterator[Report]:
    run = trial.run_with(ONES, eager=True)  # A compiler may hide the fault that the user would get.
    found, expected = values(run.gradients), dict(trial.policy.expect.grad)
    not_finite = [path for path in expected if path in found and not np.isfinite(found[path]).all()]
    for path in not_finite if not_finite and _fails_finite(trial) else ():
        yield Remark("gradient", "skipped", f"the gradient of {path} is not finite")
        del expected[path]

    def compare(found: Values, right: Values) -> Comparison:
        precision, subject = Precision.declared(trial), trial.problem.subject
        return compare_gradients(trial, precision, found, right, run.cotangents, subject, "literal")

    yield from against_expectation(trial, "gradient", found, expected, compare)


def _with_other_cotangents(trial: NumericTrial) -> Sequence[Finding]:
    """Examine each leaf for which `expect` states the true derivative, and no surrogate of it."""
    reference, ones = trial.reference, trial.run_with(ONES, eager=True)
    if not trial.has_elements or not same_shapes(reference.outputs, trial.outputs):
        return []
    true = [
        leaf.path
        for leaf in trial.differentiated
        if leaf.path in trial.policy.expect.grad
        and not (differences := reference.differences({leaf.path})).is_flat
        and differences.looks_right(ones.cotangents, values(ones.gradients))
    ]
    # A rule that clips on purpose is the true derivative for small cotangents only.
    return [] if "linearity" in trial.policy.skip else examine(reference, true).findings


def _fails_finite(trial: Trial) -> bool:
    """Return whether `finite` reports this trial, so that a NaN need not be reported twice."""
    if "finite" in trial.policy.skip or not all_finite(trial.outputs):
        return False
    return not all(all_finite(values(run.gradients)) for _, run in trial.runs_by_cotangent())
