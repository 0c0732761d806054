"""Turning an exception into a finding, and pointing a finding at the rule that caused it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gradharness.backends.distributed import RanksDisagree
from gradharness.core.dependencies import related_in_traceback
from gradharness.core.findings import fault_of, finding, located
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


def blame_rule(trial: Trial, found: Finding) -> Finding:
    """Move a finding to the hand-written rule that ran. If several ran, list them instead."""
    sites, site = trial.recorder.rule_sites, trial.problem.subject.site
    if (found.file, found.line) != (site or (None, None)):
        return found  # It has a line of its own, where something was raised.
    if (compiled := trial.recorder.compiled_rules) or len(sites) > 1:
        rules = [*compiled, *(f"{Path(site.file).name}:{site.line}" for site in sites)]
        suspects = f"hand-written rules that ran: {', '.join(rules[:8])}"
        return replace(found, message=f"{found.message}\n{suspects}")
    return located(found, sites[0]) if sites else found
