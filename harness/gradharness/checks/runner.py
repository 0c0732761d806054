"""The one runner: a `Problem` goes in, a `Result` comes out. It knows nothing of pytest."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gradharness.checks import CHECKS
from gradharness.checks.errors import as_finding
from gradharness.core.errors import Unsupported
from gradharness.core.names import CHECK_NAMES, OPT_IN, CheckName
from gradharness.core.results import ArrayInfo, Finding, LeafReport, Outcome, Remark, Result, Status
from gradharness.run.allowances import tally
from gradharness.run.observe import Observation, RunFailed
from gradharness.run.problem import Problem
from gradharness.run.trial import Trial


def run(problem: Problem, only: Collection[CheckName] = CHECK_NAMES) -> Result:
    """Run the problem's checks. `only` narrows them, though never so as to hide an `error`."""
    backend, policy = problem.subject.backend, problem.policy
    try:
        trial = Trial.of(problem)
    except Unsupported as limit:
        return Result(
            backend=backend.name, device=backend.device, outcome="skipped", reason=str(limit)
        )
    finished = isinstance(trial.outcome, Observation)
    reports = {
        name: _reports(name, trial)
        for name in CHECKS
        if (name in only or not finished) and (name in policy.checks or name not in OPT_IN)
    }
    checks = {name: _status(said) for name, said in reports.items()}
    everything = [report for said in reports.values() for report in said]
    remarks = [report for report in everything if isinstance(report, Remark)]
    return Result(
        backend=backend.name,
        device=backend.device,
        outcome=_outcome(checks.values(), finished),
        reason="; ".join(r.message for r in remarks if r.status == "inconclusive") or None,
        checks=checks,
        findings=[report for report in everything if isinstance(report, Finding)],
        remarks=remarks,
        leaves=_leaf_reports(trial),
        events=tally(trial.recorder.events),
        audit=trial.recorder.audit,
    )


def _reports(name: CheckName, trial: Trial) -> list[Finding | Remark]:
    if name in trial.problem.policy.skip:
        return [Remark(name, "skipped", trial.problem.policy.skip[name])]
    reports: list[Finding | Remark] = []
    try:
        reports.extend(CHECKS[name](trial))
    except Unsupported as limit:
        reports.append(Remark(name, "not_applicable", str(limit)))
    except RunFailed as failure:
        if failure is trial.outcome:
            reports.append(Remark(name, "skipped", f"the {failure.phase} pass did not finish"))
        else:
            reports.append(as_finding(name, failure, trial))
    if name == "gradient" and not trial.problem.policy.drawn:
        # Any other check may have nothing to do, but without this one nothing is verified.
        return [
            replace(r, status="inconclusive")
            if isinstance(r, Remark) and r.status == "not_applicable"
            else r
            for r in reports
        ]
    return reports


def _status(reports: Sequence[Finding | Remark]) -> Status:
    said = {report.status if isinstance(report, Remark) else "failed" for report in reports}
    gravest_first: tuple[Status, ...] = ("failed", "inconclusive", "skipped", "not_applicable")
    return next((status for status in gravest_first if status in said), "passed")


def _outcome(statuses: Collection[Status], finished: bool) -> Outcome:
    if "failed" in statuses or not finished:
        return "failed"
    return "inconclusive" if "inconclusive" in statuses else "passed"


def _leaf_reports(trial: Trial) -> list[LeafReport]:
    if isinstance(trial.outcome, RunFailed):
        devices = {"host": "cpu", "device": trial.backend.device}
        return [
            LeafReport(
                leaf.path, ArrayInfo(leaf.value.shape, leaf.dtype, devices[leaf.place]), None
            )
            for leaf in trial.problem.leaves
        ]
    gradients = trial.outcome.gradients
    return [
        LeafReport(path, info, gradients[path].info if path in gradients else None)
        for path, info in trial.outcome.inputs.items()
    ]
