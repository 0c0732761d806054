"""`gradient`: the reverse-mode gradient against `expect` and against finite differences."""

from collections.abc import Iterator
from dataclasses import replace

from gradharness.checks.errors import as_finding
from gradharness.checks.shared.agreement import compare_gradients, own_outputs
from gradharness.checks.shared.blame import blame_rule
from gradharness.checks.shared.examination import Examination, examine
from gradharness.checks.shared.expectation import against_expectation
from gradharness.checks.shared.nearby import nearby
from gradharness.checks.shared.reference import differences, reference, taken_as_symmetric
from gradharness.checks.shared.runs import (
    differentiated,
    further_kinds,
    gradients_fit,
    inexact_outputs,
    pulled,
    same_shapes,
    shared,
    values,
)
from gradharness.cotangents import ONES, Kind
from gradharness.observe import Observation, RunFailed
from gradharness.results import Finding, Remark
from gradharness.trial import Trial


@shared
def gradient(trial: Trial) -> list[Finding | Remark]:
    return [blame_rule(trial, r) if isinstance(r, Finding) else r for r in _gradient(trial)]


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
    elif not same_shapes(reference(trial).outputs, own_outputs(trial)):
        yield Remark("gradient", "inconclusive", "the reference returns other shapes than f")
    else:
        yield from _against_differences(trial, moving)


def _misshapen(trial: Trial) -> Remark:
    status = "inconclusive" if "shape" in trial.problem.policy.skip else "skipped"
    return Remark("gradient", status, "a gradient does not have its input's shape")  # type: ignore[arg-type]


def _of_nothing(trial: Trial) -> list[Finding | Remark]:
    """With no element in the outputs, every gradient is zero."""
    if not differentiated(trial):
        return [Remark("gradient", "not_applicable", "the inputs have no elements")]
    return [
        trial.finding("gradient", "backward", f"the output is empty, yet {path} has a gradient")
        for path, found in values(trial.observation.gradients).items()
        if found.any()
    ]


def _against_expectation(trial: Trial) -> Iterator[Finding]:
    run, subject = pulled(trial, ONES), trial.problem.subject
    return against_expectation(
        trial,
        "gradient",
        "backward",
        "the gradient of",
        values(run.gradients),
        trial.problem.policy.expect.grad,
        lambda found, right: compare_gradients(trial, found, right, subject, run.cotangents),
    )


def _against_differences(trial: Trial, moving: frozenset[str]) -> Iterator[Finding | Remark]:
    for path in taken_as_symmetric(trial):
        reason = f"f reads one triangle of {path}, so it was checked as a symmetric matrix"
        yield Remark("gradient", "note", reason)
    here = _with_every_cotangent(trial, moving)
    if here.doubt and trial.problem.policy.drawn:
        yield Remark("gradient", "inconclusive", here.doubt)
        return
    if here.doubt and not here.final and (neighbour := nearby(trial)):
        beside = _with_every_cotangent(neighbour, moving)
        if not beside.doubt:
            preface = "f is not smooth at the input" if here.kink else "f is not resolved there"
            for found in beside.findings:
                yield replace(
                    found, message=f"{found.message}\n({preface}: this is just beside it)"
                )
            if not beside.findings:
                status = "note" if here.kink else "inconclusive"
                reason = f"{here.doubt}; the gradient is right just beside it"
                yield Remark("gradient", status, reason)  # type: ignore[arg-type]
            return
    yield from here.findings
    yield from (Remark("gradient", "note", note) for note in here.notes)
    if here.doubt:
        yield Remark("gradient", "inconclusive", here.doubt)


def _with_every_cotangent(trial: Trial, moving: frozenset[str]) -> Examination:
    def looks_right(run: Observation) -> bool:
        return differences(trial, moving).agrees(run.cotangents, values(run.gradients))

    if trial.problem.policy.drawn and looks_right(trial.observation):
        first = Examination()
    else:
        first = examine(trial, trial.observation, moving)
    if first.findings or first.doubt:
        return first
    for kind in further_kinds(trial):
        try:
            run = pulled(trial, kind)
        except RunFailed as failure:
            return _under(kind, [as_finding("gradient", failure, trial)])
        if not gradients_fit(trial, run):
            message = "a gradient does not have its input's shape"
            return _under(kind, [trial.finding("gradient", "backward", message)])
        if not looks_right(run) and (found := examine(trial, run, moving).findings):
            return _under(kind, found)
    return first


def _under(kind: Kind, found: list[Finding]) -> Examination:
    preface = f"right for a random cotangent, but not for {kind.name}"
    return Examination([replace(one, message=f"{preface}:\n{one.message}") for one in found])
