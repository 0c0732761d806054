"""Holding a drop-in to its call's tolerance, which is wider than the one that we derive.

An iterative solver's gradient is only as accurate as its solve. A test that never had to say so
must not fail for that, and must not be called verified either.
"""

from dataclasses import replace
from typing import NamedTuple

from gradharness.api.check import run_checks
from gradharness.core.names import CheckName
from gradharness.core.results import Remark, Result
from gradharness.oracle.thresholds import Tolerance
from gradharness.report.verdict import failed_checks
from gradharness.run.problem import Problem

_COMPARED: set[CheckName] = {
    "value",
    "finite",
    "gradient",
    "linearity",
    "forward_mode",
    "second_order",
}


class Accuracy(NamedTuple):
    tolerance: Tolerance
    is_stated: bool  # by the test, and not the original's default


def run_to(accuracy: Accuracy, problem: Problem) -> Result:
    """Run the checks. An error within the tolerance is a note if that is stated, else a doubt."""
    # The search for a culprit is costly, and waits until a finding stands.
    result = run_checks(problem.without_culprit_search())
    if not (suspect := _COMPARED.intersection(failed_checks(result))):
        return result
    policy = replace(problem.policy, tolerance=accuracy.tolerance, loose_tolerance=True)
    again = run_checks(replace(problem, policy=policy), suspect)
    checks, remarks = result.checks.copy(), list(result.remarks)
    findings = [found for found in result.findings if found.check not in suspect]
    findings += [found for found in again.findings if found.check in suspect]
    for check in sorted(suspect.difference(failed_checks(again))):
        first = next(found for found in result.findings if found.check == check)
        is_within = again.checks.get(check) == "passed"
        verb = "is" if is_within else "may be"
        message = f"{first.message.splitlines()[0]}, which {verb} within the call's tolerance"
        is_right = is_within and accuracy.is_stated
        remarks.append(Remark(check, "note" if is_right else "inconclusive", message))
        checks[check] = "passed" if is_right else "inconclusive"
    doubts = "; ".join(remark.message for remark in remarks if remark.status == "inconclusive")
    return replace(
        result,
        outcome="failed" if findings else "inconclusive" if doubts else "passed",
        reason=doubts or None,
        checks=checks,
        findings=findings,
        remarks=remarks,
    )
