"""What an item tells the controller. It rides on pytest's reports, so no disk need be shared."""

import json
from dataclasses import dataclass

import pytest

from gradharness.core.results import CaseInfo, Environment, Result
from gradharness.report.storage import from_plain, to_plain
from gradharness.report.text import explain, headline

_MESSAGE, _PROBLEM, _OUTCOME = "grad_message", "grad_problem", "grad_outcome"


@dataclass(frozen=True)
class Autopsy:
    """What the controller needs in order to tell why a worker died."""

    stack_file: str  # both paths as on the worker's machine
    case_file: str
    timeout: float
    awaited: str | None = None  # the pattern of a cause of death that catches the item's bug


@dataclass(frozen=True)
class Message:
    """On a set-up report, it holds only should the worker die before the item has ended."""

    result: Result
    case: CaseInfo
    environment: Environment | None = None  # in each worker's first message
    autopsy: Autopsy | None = None


def attach(report: pytest.TestReport, message: Message) -> None:
    setattr(report, _MESSAGE, json.dumps(to_plain(message)))


def receive(report: pytest.TestReport) -> Message | None:
    text = getattr(report, _MESSAGE, None)
    return None if text is None else from_plain(Message, json.loads(text))


def attach_problem(report: pytest.TestReport, problem: str) -> None:
    setattr(report, _PROBLEM, _printable(problem))


def receive_problem(report: pytest.TestReport) -> str | None:
    return getattr(report, _PROBLEM, None)


def shown_outcome(report: pytest.TestReport) -> str | None:
    return getattr(report, _OUTCOME, None)


def show(report: pytest.TestReport, result: Result, case: CaseInfo) -> None:
    """Make pytest's own report say what the result says."""
    setattr(report, _OUTCOME, result.outcome)
    if result.outcome == "passed":
        report.outcome, report.longrepr = "passed", None
    elif result.outcome in ("failed", "fixed"):
        report.outcome, report.longrepr = "failed", _printable(explain(result))
    else:
        reason = headline(result) if result.outcome == "inconclusive" else result.reason or ""
        report.outcome, report.longrepr = "skipped", (case.file, case.line, _printable(reason))
        if result.outcome == "known":
            report.wasxfail = _printable(reason)


def properties(result: Result) -> list[tuple[str, object]]:
    """The result as `--junitxml` carries it."""
    findings = [
        (f"finding.{f.check}", _printable(f"{f.file}:{f.line}: {f.phase} pass: {f.message}"))
        for f in result.findings
    ]
    return [("device", result.device), ("outcome", result.outcome), *findings]


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
