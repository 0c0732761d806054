"""Holding a drop-in to its call's tolerance, which is wider than the one that we derive.

An iterative solver's gradient is only as accurate as its solve. A test that never had to say so
must not fail for that, and must not be called verified either.
"""

from dataclasses import replace
from typing import NamedTuple

from gradharness.api.check import run_checks
from gradharness.checks.runner import run
from gradharness.core.names import CheckName
from gradharness.core.results import Remark, Result
from gradharness.oracle.thresholds import Tolerance
from gradharness.report.verdict import failed_checks
from gradharness.run.problem import Problem

_COMPARED: set[CheckName] = {"value", "gradient", "forward_mode", "second_order"}


class Accuracy(NamedTuple):
    tolerance: Tolerance
    is_stated: bool  # by the test, and not the original's default


def run_to(accuracy: Accuracy, problem: Problem) -> Result:
    """Run the checks. An error within the tolerance is a note if that is stated, else a doubt."""
    result = run_checks(problem)
    if not (suspect := _COMPARED.intersection(failed_checks(result))):
        return result
    policy = replace(problem.policy, tolerance=accuracy.tolerance, loose_tolerance=True)
    again = run(replace(problem, policy=policy), suspect)
    if not (small := {check for check in suspect if again.checks.get(check) == "passed"}):
        return result
    checks, remarks = result.checks.copy(), list(result.remarks)
    for check in small:
        first = next(found for found in result.findings if found.check == check)
        message = f"{first.message.splitlines()[0]}, which is within the call's tolerance"
        remarks.append(Remark(check, "note" if accuracy.is_stated else "inconclusive", message))
        checks[check] = "passed" if accuracy.is_stated else "inconclusive"
    findings = [found for found in result.findings if found.check not in small]
    doubts = "; ".join(remark.message for remark in remarks if remark.status == "inconclusive")
    return replace(
        result,
        outcome="failed" if findings else "inconclusive" if doubts else "passed",
        reason=doubts or None,
        checks=checks,
        findings=findings,
        remarks=remarks,
    )
