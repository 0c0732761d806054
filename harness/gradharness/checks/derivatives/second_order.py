"""`second_order`: a first derivative is a function too, and gets the first-order checks.

With `forward_mode` on as well, each of the two modes is nested in each.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from gradharness.backends.protocol import Arrays
from gradharness.checks.derivatives.finite import finite
from gradharness.checks.derivatives.forward_mode import forward_mode
from gradharness.checks.derivatives.gradient import gradient
from gradharness.checks.errors import as_finding
from gradharness.checks.guarded.mutation import rule_writes_in
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.reference.tangents import random_tangents
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.results import Finding, Remark, Report
from gradharness.run.derivatives import gradients_of, tangents_of
from gradharness.run.observe import RunFailed
from gradharness.run.problem import Expectation, Function, Problem
from gradharness.run.trial import Trial, renamed


def second_order(trial: NumericTrial) -> Iterator[Report]:
    if not trial.has_elements:
        yield Remark("second_order", "not_applicable", "there is no element to differentiate")
        return
    if trial.policy.excuse_singular_points and _is_on_a_kink(trial):
        yield Remark("second_order", "inconclusive", "f has no first derivative at this draw")
        return
    modes = ["reverse", "forward"] if "forward_mode" in trial.policy.checks else ["reverse"]
    for inner, outer in product(modes, modes):
        try:
            reports = _nested(trial, inner, outer)
        except Unsupported as limit:
            reports = [Remark("second_order", "not_applicable", str(limit))]
        except RunFailed as failure:
            reports = [as_finding("second_order", failure, trial)]
        for report in reports:
            message = f"{outer} over {inner}: {report.message}"
            yield replace(report, check="second_order", message=message)


def _is_on_a_kink(trial: NumericTrial) -> bool:
    doubt = None if "gradient" in trial.policy.skip else trial.gradient_verdict.doubt
    return doubt is not None and doubt.cause in ("kink", "jump")


def _nested(trial: NumericTrial, inner: str, outer: str) -> list[Report]:
    derived = _gradient_trial(trial) if inner == "reverse" else _tangent_trial(trial)
    if outer == "forward":
        return [*forward_mode(derived), *derived.stops.reports()]
    reports = list(finite(derived)) or list(gradient(derived))
    return [*reports, *_against_second_rules(trial, derived)] if inner == "reverse" else reports


def _against_second_rules(trial: Trial, derived: Trial) -> list[Finding]:
    """Return the findings against rules that a backward rule calls, and that run only now."""
    if not trial.tries_rules:
        return []
    reports = [
        *Trial(derived.problem).recorder.rule_reports,
        *rule_writes_in(trial, derived.observation),
    ]
    found = (r for r in reports if isinstance(r, Finding) and r.check not in trial.policy.skip)
    return [report for report in dict.fromkeys(found) if report not in trial.recorder.rule_reports]


def _gradient_trial(trial: NumericTrial) -> NumericTrial:
    problem, cotangents = trial.problem, trial.observation.cotangents

    def call(arrays: Arrays) -> dict[str, object]:
        _, gradients = gradients_of(problem.subject, problem.leaves, cotangents, arrays)
        return dict(zip(trial.observation.gradients, gradients, strict=True))

    return _trial_of(trial, call, renamed(cotangents.values(), "cotangent", grad=True))


def _tangent_trial(trial: NumericTrial) -> NumericTrial:
    def call(arrays: Arrays) -> Arrays:
        return tangents_of(trial.problem.subject, trial.problem.leaves, arrays)

    tangents = random_tangents(trial.reference, {leaf.path for leaf in trial.differentiated})
    return _trial_of(trial, call, renamed(tangents, "tangent", grad=False))


def _trial_of(
    trial: NumericTrial, call: Callable[[Arrays], object], extra: Sequence[Leaf]
) -> NumericTrial:
    """Return a trial of a first derivative. It is its own reference: other checks verify it."""
    derivative = Function(trial.backend, call, trial.problem.subject.site)
    leaves = [*trial.reference.with_domains(trial.problem.leaves), *extra]
    # The rules have met the other cotangents at first order.
    policy = replace(trial.policy, expect=Expectation(), skip={}, one_cotangent=True)
    with trial.retrying_eagerly(derivative, leaves):
        return NumericTrial(Problem(derivative, derivative, leaves, policy), guarded=False)
