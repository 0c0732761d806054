"""`error`, and the exceptions that belong to another check."""

from collections.abc import Iterator

from gradharness.core.findings import fault_of, finding, introduced
from gradharness.core.names import CheckName
from gradharness.core.results import Finding
from gradharness.core.source_lines import raising_site
from gradharness.run.observe import RunFailed
from gradharness.run.trial import Trial

_MESSAGE_LIMIT = 2000


def error(trial: Trial) -> Iterator[Finding]:
    return raised("error", trial)


def raised(check: CheckName, trial: Trial) -> Iterator[Finding]:
    """What the guarded run raised, if it falls under `check`."""
    failure = trial.outcome
    if isinstance(failure, RunFailed) and _check_for(failure, trial) == check:
        yield as_finding(check, failure, trial)


def _check_for(failure: RunFailed, trial: Trial) -> CheckName | None:
    if trial.backend.device != "cpu" and (refusal := trial.backend.classify(failure.error)):
        check: CheckName = refusal
    else:
        check = "error"
    # A rule's bad cotangent makes the engine raise; the finding against the rule says it better.
    explained = failure.phase == "backward" and any(
        isinstance(report, Finding)
        and report.check != "dtype"
        and report.check not in trial.problem.policy.skip
        for report in trial.recorder.rule_reports
    )
    if explained and raising_site(failure.error) is None:
        return None
    # Skipping a check cannot excuse a run that never finished.
    return "error" if check in trial.problem.policy.skip else check


def as_finding(check: CheckName, failure: RunFailed, trial: Trial) -> Finding:
    message = str(failure).strip()
    if len(message) > _MESSAGE_LIMIT:
        message = message[:_MESSAGE_LIMIT] + " ..."
    site = raising_site(failure.error) or trial.problem.subject.site
    return finding(check, failure.phase, message, site, fault=fault_of(failure))


def raised_under(check: CheckName, how: str, failure: RunFailed, trial: Trial) -> Finding:
    """What a further run raised. `how` says what was different about it, and ends in a comma."""
    return introduced(f"{how} the {failure.phase} pass raises", as_finding(check, failure, trial))
