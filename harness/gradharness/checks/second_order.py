"""`second_order`: a first derivative is a function too, and gets the same checks.

With `forward_mode` on as well, each of the two modes is nested in each.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gradharness.backends.protocol import Arrays
from gradharness.checks.errors import as_finding
from gradharness.checks.finite import finite
from gradharness.checks.forward_mode import forward_mode
from gradharness.checks.gradient import gradient
from gradharness.checks.mutation import rule_writes_in
from gradharness.checks.shared.blame import blame_rule
from gradharness.checks.shared.derived import gradients_of, renamed, tangents_of, unless_unsupported
from gradharness.checks.shared.nearby import in_their_domains
from gradharness.checks.shared.pushing import tangents_for
from gradharness.checks.shared.runs import (
    differentiated,
    further_kinds,
    inexact_outputs,
    tries_rules,
    unwatched,
)
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.results import Finding, Remark
from gradharness.run.observe import RunFailed
from gradharness.run.problem import Expectation, Function, Problem
from gradharness.run.trial import Trial


def second_order(trial: Trial) -> Iterator[Finding | Remark]:
    if not differentiated(trial) or not any(y.value.size for y in inexact_outputs(trial)):
        yield Remark("second_order", "not_applicable", "there is no element to differentiate")
        return
    both_modes = "forward_mode" in trial.problem.policy.checks
    inner = {"reverse": _gradient} | ({"forward": _tangent} if both_modes else {})
    outer = {"reverse": _in_reverse} | ({"forward": forward_mode} if both_modes else {})
    missing = []
    for inner_mode, derive in inner.items():
        for outer_mode, check in outer.items():
            nesting = f"{outer_mode} over {inner_mode}"
            try:
                derived = _tried(derive(trial))
                reports = list(check(derived))
                if inner_mode == outer_mode == "reverse":
                    reports += _against_second_rules(trial, derived)
            except Unsupported as limit:
                missing.append(f"{nesting}: {limit}")
                continue
            except RunFailed as failure:
                reports = [as_finding("second_order", failure, trial)]
            for report in reports:
                said = replace(report, check="second_order", message=f"{nesting}: {report.message}")
                yield blame_rule(trial, said) if isinstance(said, Finding) else said
    none_ran = len(missing) == len(inner) * len(outer)
    for reason in missing:
        yield Remark("second_order", "not_applicable" if none_ran else "note", reason)


def _tried(derived: Problem) -> Trial:
    with unless_unsupported(derived.subject, derived.leaves, derived.policy.seed):
        return unwatched(derived)


def _in_reverse(derived: Trial) -> list[Finding | Remark]:
    further_kinds(derived).clear()  # The rules have met them at first order.
    return finite(derived) or gradient(derived)


def _against_second_rules(trial: Trial, derived: Trial) -> list[Finding]:
    """A rule may call a function with a rule of its own, which runs only now."""
    if not tries_rules(trial):
        return []
    reports = [
        *Trial.of(derived.problem).recorder.rule_reports,
        *rule_writes_in(trial, derived.observation),
    ]
    known, skipped = trial.recorder.rule_reports, trial.problem.policy.skip
    found = (r for r in reports if isinstance(r, Finding) and r.check not in skipped)
    return [report for report in dict.fromkeys(found) if report not in known]


def _gradient(trial: Trial) -> Problem:
    leaves, seeds = trial.problem.leaves, trial.observation.cotangents

    def call(arrays: Arrays) -> dict[str, object]:
        _, gradients = gradients_of(trial.problem.subject, leaves, seeds, arrays)
        return dict(zip(trial.observation.gradients, gradients, strict=True))

    return _derived(trial, call, renamed(list(seeds.values()), "cotangent", grad=True))


def _tangent(trial: Trial) -> Problem:
    def call(arrays: Arrays) -> Arrays:
        return tangents_of(trial.problem.subject, trial.problem.leaves, arrays)[1]

    tangents = tangents_for(trial, frozenset(leaf.path for leaf in differentiated(trial)))
    return _derived(trial, call, renamed(tangents, "tangent", grad=False))


def _derived(trial: Trial, call: Callable[[Arrays], object], extra: Sequence[Leaf]) -> Problem:
    """Finite differences of the first derivative, which the other checks have verified."""
    problem = trial.problem
    derivative = Function(trial.backend, call, problem.subject.site)
    policy = replace(problem.policy, expect=Expectation(), skip={})
    return Problem(derivative, derivative, [*in_their_domains(trial), *extra], policy)
