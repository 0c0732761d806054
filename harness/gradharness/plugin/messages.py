"""What an item sends to the controller. It travels on pytest's reports, so no disk is shared."""

import json
from dataclasses import dataclass

import pytest

from gradharness.core.results import CaseInfo, Environment, Result
from gradharness.report.folder import printable
from gradharness.report.storage import from_plain, to_plain
from gradharness.report.text import explain, headline
from gradharness.report.verdict import fails_run
from gradharness.suite.accepted.ratchet import Evidence


@dataclass(frozen=True)
class CrashInfo:
    """What the controller needs in order to explain a worker's crash."""

    stack_file: str  # both paths as on the worker's machine
    case_file: str
    timeout: float
    expected_error: str | None  # a crash whose message matches this catches the item's bug


@dataclass(frozen=True)
class Message:
    """An item's result. The one sent at set-up is a placeholder, used if the worker crashes."""

    result: Result
    case: CaseInfo
    evidence: Evidence | None = None  # if the project has accepted findings
    environment: Environment | None = None  # in each worker's first message
    crash_info: CrashInfo | None = None


def attach(report: pytest.TestReport, message: Message) -> None:
    vars(report)["grad_message"] = json.dumps(to_plain(message))


def receive(report: pytest.TestReport) -> Message | None:
    text = vars(report).get("grad_message")
    return None if text is None else from_plain(Message, json.loads(text))


def attach_calls(report: pytest.TestReport | pytest.CollectReport, calls: list[Message]) -> None:
    """Attach the results of the calls of `check` and its kin that a Python test made."""
    if calls:
        vars(report)["grad_calls"] = json.dumps(to_plain(calls))


def receive_calls(report: pytest.TestReport | pytest.CollectReport) -> list[Message]:
    return [from_plain(Message, one) for one in json.loads(vars(report).get("grad_calls", "[]"))]


def attach_problem(report: pytest.TestReport, problem: str) -> None:
    """Attach a failure that has no result, such as a broken case file."""
    vars(report)["grad_problem"] = printable(problem)


def receive_problem(report: pytest.TestReport) -> str | None:
    return vars(report).get("grad_problem")


def set_outcome(report: pytest.TestReport, result: Result, case: CaseInfo) -> None:
    """Give pytest's report the outcome and the text of the result."""
    vars(report)["grad_outcome"] = result.outcome
    if result.outcome == "passed":
        report.outcome, report.longrepr = "passed", None
    elif fails_run(result):
        report.outcome, report.longrepr = "failed", printable(explain(result))
    else:
        reason = headline(result) if result.outcome == "inconclusive" else result.reason or ""
        report.outcome, report.longrepr = "skipped", (case.file, case.line, printable(reason))
        if result.outcome == "known":
            report.wasxfail = printable(reason)


def outcome_of(report: pytest.TestReport) -> str | None:
    return vars(report).get("grad_outcome")


def junit_properties(result: Result) -> list[tuple[str, object]]:
    findings = [
        (f"finding.{f.check}", printable(f"{f.file}:{f.line}: {f.phase} pass: {f.message}"))
        for f in result.findings
    ]
    return [("device", result.device), ("outcome", result.outcome), *findings]
