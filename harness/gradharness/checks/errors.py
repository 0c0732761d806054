"""Turning an exception into a finding."""

from collections.abc import Iterator

from gradharness.backends.distributed import RanksDisagree
from gradharness.core.dependencies import related_in_traceback
from gradharness.core.findings import fault_of, finding
from gradharness.core.names import CheckName
from gradharness.core.results import Finding
from gradharness.core.source_lines import raising_site
from gradharness.run.observe import RunFailed
from gradharness.run.trial import Trial

_MESSAGE_LIMIT = 2000


def raised(check: CheckName, trial: Trial) -> Iterator[Finding]:
    """Yield the exception of the first run, if there is one and it falls under `check`."""
    failure = trial.outcome
    if isinstance(failure, RunFailed) and _check_for(failure, trial) == check:
        yield as_finding(check, failure, trial)


def _check_for(failure: RunFailed, trial: Trial) -> CheckName | None:
    check: CheckName = "sharding" if isinstance(failure.error, RanksDisagree) else "error"
    if trial.backend.device != "cpu":
        check = trial.backend.classify(failure.error) or check
    # A rule's bad cotangent makes the engine raise; the finding against the rule says it better.
    explained = failure.phase == "backward" and any(
        isinstance(report, Finding) and report.check not in {"dtype", *trial.policy.skip}
        for report in trial.recorder.rule_reports
    )
    if explained and raising_site(failure.error) is None:
        return None
    # Skipping a check cannot excuse a run that never finished.
    return "error" if check in trial.policy.skip else check


def as_finding(check: CheckName, failure: RunFailed, trial: Trial) -> Finding:
    message = str(failure).strip()
    if len(message) > _MESSAGE_LIMIT:
        message = message[:_MESSAGE_LIMIT] + " ..."
    stated = failure.error.site if isinstance(failure.error, RanksDisagree) else None
    site = stated or raising_site(failure.error) or trial.problem.subject.site
    return finding(
        check,
        failure.phase,
        message,
        site,
        fault=fault_of(failure),
        exception=type(failure.error).__name__,
        related=related_in_traceback(raising_site(failure.error), failure.error),
    )
