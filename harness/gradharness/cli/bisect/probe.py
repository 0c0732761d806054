"""One step of a search: run a case on one backend in a subprocess, and judge its results."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from gradharness.core.names import BackendName, CheckName
from gradharness.core.results import Result
from gradharness.report.folder import RESULTS
from gradharness.report.storage import load_run
from gradharness.report.verdict import failed_checks
from gradharness.suite.settings import Settings

_HUNG = re.compile(
    r"^Timeout \(", re.MULTILINE
)  # what the watchdog prints as it ends a hung process
_DETAIL = 200  # characters


@dataclass(frozen=True)
class Judgement:
    state: Literal["passes", "fails", "skipped"]
    detail: str = ""
    checks: frozenset[str] = frozenset()  # those that failed; if none did, those that passed

    def __str__(self) -> str:
        return f"{self.state} ({self.detail})" if self.detail else self.state

    def compared_to(self, failure: "Judgement") -> "Judgement":
        """Return a skip if this passed or failed only other checks than those of `failure`."""
        if self.state == "skipped" or self.checks & failure.checks:
            return self
        if self.state == "fails":
            return Judgement("skipped", f"fails in another way: {self.detail}")
        return Judgement("skipped", f"{', '.join(sorted(failure.checks))} cannot be checked here")


@dataclass(frozen=True)
class Probe:
    file: Path
    case: str
    backend: BackendName
    settings: Settings
    check: CheckName | None = None  # the only one that counts

    def run(
        self, python: str, folder: Path, target: Mapping[str, object], import_path: str = ""
    ) -> Judgement:
        """Run the case. `target` holds the keyword arguments of `child.prepare`."""
        with tempfile.TemporaryDirectory(prefix="gradharness-probe-") as report:
            command = [
                *(python, "-P", "-m", "gradharness.cli.bisect.child", json.dumps(target)),
                *(str(self.file), f"--grad-case={self.case}", f"--grad-backend={self.backend}"),
                *(*self.settings.as_options(), f"--grad-report={report}"),
                *("-k", f"not [{self.backend}-bug-", "-n", "0", "-q"),
                # The project's options may name plugins and folders that are not there.
                *("-o", "addopts=", "-o", "grad_cases=", "-o", f"cache_dir={report}/cache"),
            ]
            done = subprocess.run(
                command,
                cwd=folder,
                env={**os.environ, "PYTHONPATH": import_path, "PYTEST_ADDOPTS": ""},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if Path(report, RESULTS).exists():
                run = load_run(report)
                ran = [result for result in run.results if result.outcome != "skipped"]
                if run.problems or not ran:
                    return _skipped("; ".join(run.problems or run.notices))
                return self._judge(ran)
        if done.returncode not in list(pytest.ExitCode) or _HUNG.search(done.stderr):
            return Judgement("fails", "error: crashed or hung", frozenset({"error"}))
        return _skipped((done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2])

    def _judge(self, results: list[Result]) -> Judgement:
        findings = [finding for result in results for finding in result.findings]
        if unrelated := next((found for found in findings if found.fault != "code"), None):
            return _skipped(_summary(unrelated.message))
        failed = {c for result in results for c in failed_checks(result) if self._counts(c)}
        if failed:
            messages = (f"{f.check}: {_summary(f.message)}" for f in findings if f.check in failed)
            return Judgement("fails", _brief(next(messages, ", ".join(failed))), frozenset(failed))
        statuses = {(c, s) for r in results for c, s in r.checks.items() if self._counts(c)}
        passed = frozenset(check for check, status in statuses if status == "passed")
        if not passed or any(status == "inconclusive" for _, status in statuses):
            reasons = (result.reason for result in results if result.reason)
            return _skipped(next(reasons, f"{self.check or 'the case'} was not checked"))
        return Judgement("passes", checks=passed)

    def _counts(self, check: CheckName) -> bool:
        return self.check in (None, check)


def _skipped(reason: str) -> Judgement:
    return Judgement("skipped", _brief(reason) or "the run gave no result")


def _summary(message: str) -> str:
    """Return the first line, and the exception that ends a traceback."""
    first, _, rest = message.partition("\n")
    raised = re.findall(r"^\w.*", rest, re.MULTILINE)[-1:] if "Traceback" in rest else []
    return " ".join([first, *raised])


def _brief(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _DETAIL else f"{line[:_DETAIL]}..."
