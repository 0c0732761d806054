"""The checks that only judge what a guarded run recorded: its gradients' spaces, and its events."""

from collections.abc import Callable, Iterator
from functools import partial

from gradharness.checks.errors import raised
from gradharness.core.findings import introduced, unaudited
from gradharness.core.names import CheckName, GuardName
from gradharness.core.results import Finding, Remark, Report
from gradharness.hooking.cotangent_match import mismatches
from gradharness.run.allowances import judge
from gradharness.run.trial import Trial

_NO_DEVICE = "everything is on the host"


def gradient_space(check: CheckName, trial: Trial) -> Iterator[Report]:
    """Check that gradients, and what rules return, match their inputs in this one respect."""
    if check == "device" and trial.backend.device == "cpu":
        yield Remark(check, "not_applicable", _NO_DEVICE)
    else:
        yield from _in_every_use(partial(_outside_their_space, check), trial)


def guard_events(guard: GuardName, trial: Trial) -> Iterator[Report]:
    """Check one guard's events against its allowance."""
    if trial.backend.device == "cpu":
        yield Remark(guard, "not_applicable", _NO_DEVICE)
    else:
        yield from _in_every_use(partial(_over_allowance, guard), trial)


def _in_every_use(check: Callable[[Trial], Iterator[Report]], trial: Trial) -> Iterator[Report]:
    """Judge the first run. If it passes, judge those with a frozen input or an unused output."""
    failed = False
    for report in check(trial):
        failed |= isinstance(report, Finding)
        yield report
    trial.require_finished()  # Silence means nothing if the run stopped early.
    for label, partial_use in () if failed else trial.partial_uses.items():
        if found := [introduced(label, r) for r in check(partial_use) if isinstance(r, Finding)]:
            yield from found
            return


def _outside_their_space(check: CheckName, trial: Trial) -> Iterator[Report]:
    yield from raised(check, trial)
    from_rules = [r for r in dict.fromkeys(trial.recorder.rule_reports) if r.check == check]
    yield from from_rules
    if any(isinstance(report, Finding) for report in from_rules):
        return  # The gradient would only repeat what the rule did to it.
    run, site = trial.observation, trial.problem.subject.site
    for path, gradient in run.gradients.items():
        reports = mismatches(f"the gradient of {path}", path, run.inputs[path], gradient.info, site)
        yield from (report for report in reports if report.check == check)


def _over_allowance(guard: GuardName, trial: Trial) -> Iterator[Report]:
    yield from raised(guard, trial)
    if guard == "host_read" and trial.recorder.unaudited:
        yield unaudited(trial.recorder.unaudited)
    allowed = trial.policy.allow.get(guard, 0)
    yield from judge(trial.recorder.events, guard, allowed, trial.problem.subject.site)
