"""`device`, `shape`, `dtype` and `structure`: a gradient must mirror its input."""

from collections.abc import Iterator

from gradharness.checks.errors import raised
from gradharness.core.names import CheckName
from gradharness.core.results import Finding, Remark
from gradharness.hooking.cotangent_match import mismatches
from gradharness.run.trial import Trial


def device(trial: Trial) -> Iterator[Finding | Remark]:
    if trial.backend.device == "cpu":
        yield Remark("device", "not_applicable", "everything is on the host")
        return
    yield from raised("device", trial)
    yield from preserved("device", trial)


def preserved(check: CheckName, trial: Trial) -> Iterator[Finding | Remark]:
    from_rules = _rule_reports(check, trial)
    yield from from_rules
    observation = trial.observation
    if any(isinstance(report, Finding) for report in from_rules):
        return  # The gradient would only repeat what the rule did to it.
    for path, gradient in observation.gradients.items():
        expected, site = observation.inputs[path], trial.problem.subject.site
        reports = mismatches(f"the gradient of {path}", path, expected, gradient.info, site)
        yield from (report for report in reports if report.check == check)


def structure(trial: Trial) -> Iterator[Finding | Remark]:
    """The harness itself arranges gradients by leaf, so only a rule can get the structure wrong."""
    yield from _rule_reports("structure", trial)
    _ = trial.observation  # A run that stopped early has not shown every rule.


def _rule_reports(check: CheckName, trial: Trial) -> list[Finding | Remark]:
    reports = trial.recorder.rule_reports
    return list(dict.fromkeys(report for report in reports if report.check == check))
