"""`gradient`: the reverse-mode gradient against `expect` and against finite differences."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from gradharness.checks.errors import as_finding
from gradharness.checks.finite import finite
from gradharness.checks.shared.agreement import compare_gradients, findings
from gradharness.checks.shared.blame import blame_rule
from gradharness.checks.shared.diagnosis import diagnosed
from gradharness.checks.shared.examination import examine
from gradharness.checks.shared.expectation import against_expectation
from gradharness.checks.shared.kinks import beyond_its_sides
from gradharness.checks.shared.nearby import nearby
from gradharness.checks.shared.reference import differences, reference, taken_as_symmetric
from gradharness.checks.shared.runs import (
    differentiated,
    further_kinds,
    gradients_fit,
    inexact_outputs,
    own_outputs,
    pulled,
    same_shapes,
    shared,
    values,
)
from gradharness.checks.shared.uses import in_other_uses
from gradharness.checks.shared.verdicts import KINK, Examination
from gradharness.core.results import Finding, Remark
from gradharness.oracle.comparison import Comparison
from gradharness.oracle.rounding import Mismatch, Values
from gradharness.run.cotangents import CONSTANT, ONES, Kind, constant
from gradharness.run.observe import Observation, RunFailed, observe
from gradharness.run.trial import Trial

_MISSHAPEN = "a gradient does not have its input's shape"


@shared
def gradient(trial: Trial) -> list[Finding | Remark]:
    reports = list(_gradient(trial))
    if all(isinstance(r, Remark) and r.status == "note" for r in reports):
        reports += in_other_uses(trial)
    return [blame_rule(trial, r) if isinstance(r, Finding) else r for r in reports]


def _gradient(trial: Trial) -> Iterator[Finding | Remark]:
    if not gradients_fit(trial, trial.observation):
        yield _misshapen(trial)
        return
    expected = trial.problem.policy.expect.grad
    if expected:
        yield from _against_expectation(trial)
    moving = frozenset(leaf.path for leaf in differentiated(trial)).difference(expected)
    if not inexact_outputs(trial):
        reason = "f returns no floating-point array, so it has no gradient to check"
        yield Remark("gradient", "inconclusive", reason)
    elif not moving or not any(output.value.size for output in inexact_outputs(trial)):
        yield from [] if expected else _of_nothing(trial)
    elif not any(np.isfinite(output.value).any() for output in inexact_outputs(trial)):
        yield Remark("gradient", "inconclusive", "the value of f is not finite")
    elif not same_shapes(reference(trial).outputs, own_outputs(trial)):
        yield Remark("gradient", "inconclusive", "the reference returns other shapes than f")
    else:
        yield from _against_differences(trial, moving)


def _misshapen(trial: Trial) -> Remark:
    unreported = "shape" in trial.problem.policy.skip
    return Remark("gradient", "inconclusive" if unreported else "skipped", _MISSHAPEN)


def _of_nothing(trial: Trial) -> list[Finding | Remark]:
    """With no element in the outputs, every gradient is zero."""
    if not differentiated(trial):
        return [Remark("gradient", "not_applicable", "the inputs have no elements")]
    return [
        trial.finding("gradient", "backward", f"the output is empty, yet {path} has a gradient")
        for path, found in values(trial.observation.gradients).items()
        if found.any()
    ] or [Remark("gradient", "not_applicable", "the outputs have no elements")]


def _against_expectation(trial: Trial) -> Iterator[Finding | Remark]:
    problem = trial.problem
    # Not staged: a compiler may happen to mend what the user would get.
    subject, seed = problem.subject, problem.policy.seed
    run = observe(subject, problem.leaves, ONES.make, seed, run_as=subject, writes=False)
    found, expected = values(run.gradients), dict(problem.policy.expect.grad)
    if "finite" not in problem.policy.skip and any(isinstance(r, Finding) for r in finite(trial)):
        for path in [p for p in expected if p in found and not np.isfinite(found[p]).all()]:
            yield Remark("gradient", "skipped", f"the gradient of {path} is not finite")
            del expected[path]

    def compare(found: Values, right: Values) -> Comparison:
        return compare_gradients(trial, found, right, run.cotangents, subject, literal=True)

    what = "the gradient of"
    wrong = list(against_expectation(trial, "gradient", "backward", what, found, expected, compare))
    yield from wrong or _in_proportion(trial, run, expected)


def _in_proportion(
    trial: Trial, ones: Observation, paths: Collection[str]
) -> Iterator[Finding | Remark]:
    """`expect` speaks of a cotangent of ones, at which a rule that ignores its own looks right.

    A rule may clip its cotangent on purpose, so only the sign has to carry over.
    """
    problem, subject = trial.problem, trial.problem.subject

    def departures(factor: float) -> list[Mismatch]:
        make, seed = constant(factor), problem.policy.seed
        run = observe(subject, problem.leaves, make, seed, run_as=subject, writes=False)
        found = {path: run.gradients[path].value for path in paths}
        right = {path: factor * ones.gradients[path].value for path in paths}
        if not same_shapes(found, right):
            return []  # That is for `shape` to report.
        return compare_gradients(trial, found, right, run.cotangents, subject).mismatches

    if not (unscaled := departures(-2)):
        return
    if wrong := departures(-1):
        what = "right for a cotangent of ones, but for minus ones the gradient of"
        yield from findings(trial, "gradient", "backward", wrong, what, "`expect` implies")
    else:
        reason = f"the gradient of {unscaled[0].path} is not in proportion to the cotangent"
        yield Remark("gradient", "note", reason)


def _against_differences(trial: Trial, moving: frozenset[str]) -> Iterator[Finding | Remark]:
    for path in taken_as_symmetric(trial):
        reason = f"f reads one triangle of {path}, so it was checked as a symmetric matrix"
        yield Remark("gradient", "note", reason)
    verdict = _with_every_cotangent(trial, moving)
    if verdict.doubt and not (verdict.final or verdict.findings or trial.problem.policy.drawn):
        verdict = _just_beside(trial, moving, verdict) or verdict
    yield from verdict.findings
    yield from (Remark("gradient", "note", note) for note in verdict.notes)
    if verdict.doubt:
        yield Remark("gradient", "inconclusive", verdict.doubt)


def _just_beside(trial: Trial, moving: frozenset[str], here: Examination) -> Examination | None:
    neighbour = nearby(trial)
    if neighbour is None or (beside := _with_every_cotangent(neighbour, moving)).doubt:
        return None
    if beside.findings:
        where = "\n(just beside the input, where finite differences settle)"
        return Examination([replace(f, message=f.message + where) for f in beside.findings])
    if not here.kink:
        return Examination(doubt=f"{here.doubt} (just beside the input the gradient is right)")
    if here.doubt == KINK and (beyond := beyond_its_sides(trial, moving)):
        return Examination([beyond])
    return Examination(notes=[f"{here.doubt}; the gradient is right just beside it", *beside.notes])


def _with_every_cotangent(trial: Trial, moving: frozenset[str]) -> Examination:
    def looks_right(run: Observation) -> bool:
        return differences(trial, moving).agrees(run.cotangents, values(run.gradients))

    if trial.problem.policy.drawn and looks_right(trial.observation):
        first = Examination()
    else:
        first = examine(trial, trial.observation, moving)
    if first.findings:
        return Examination(diagnosed(trial, differences(trial, moving), first.findings))
    if first.kink or first.final:
        return first
    for kind in further_kinds(trial):
        try:
            run = pulled(trial, kind)
        except RunFailed as failure:
            return _under(kind, [as_finding("gradient", failure, trial)])
        if not gradients_fit(trial, run):
            return _under(kind, [trial.finding("gradient", "backward", _MISSHAPEN)])
        if looks_right(run):
            continue
        if (further := examine(trial, run, moving)).findings:
            return _under(kind, further.findings)
        if kind == CONSTANT and further.final:  # It is what a summed loss sends back.
            first = replace(further, doubt=f"for {kind.name}, {further.doubt}")
    return first


def _under(kind: Kind, found: list[Finding]) -> Examination:
    preface = f"right for a random cotangent, but not for {kind.name}"
    return Examination([replace(one, message=f"{preface}:\n{one.message}") for one in found])
