"""In the controlling process: gathering results, writing the report, and the run's verdict."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from gradharness.cases.discovery import is_case_file, shown_path
from gradharness.core.results import CaseInfo, Environment, Result, Run
from gradharness.plugin import messages, options, sharding
from gradharness.plugin.autopsy import post_mortem
from gradharness.plugin.messages import Message
from gradharness.report.baseline import compare
from gradharness.report.environment import describe_environment
from gradharness.report.journal import Journal
from gradharness.report.paths import with_shrunk_case_saved
from gradharness.report.publish import publish
from gradharness.report.storage import PAGE, load_run
from gradharness.report.verdict import verdict_of

_ENDS = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_SKIP_REASONS_SHOWN = 8


class Reporting:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._directory = options.report_dir(config)
        self._is_shard = config.option.grad_shard is not None
        self._baseline = _load_baseline(config)
        self._environment: Environment | None = None
        self._journal: Journal | None = None
        self._results: list[Result] = []
        self._cases: dict[str, CaseInfo] = {}
        self._problems: list[str] = []
        self._should_it_die: dict[str, Message] = {}
        self._other_tests_passed = False
        self._items_ended = 0
        self._run: Run | None = None

    def pytest_sessionstart(self) -> None:
        """Even a shard with no case writes a report, which tells a merge that it is not lost."""
        if self._is_shard and not self._config.option.collectonly:
            self._start_journal()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        """Before the first case can crash, and leave an earlier run's report to stand for it."""
        if self._journal is None and is_case_file(Path(nodeid.partition("::")[0])):
            self._start_journal()

    def _start_journal(self) -> None:
        try:
            self._journal = Journal(self._directory, self._own_environment)
        except OSError as error:
            cause = f"--grad-report: cannot write to {self._directory}: {error.strerror}"
            pytest.exit(cause, pytest.ExitCode.USAGE_ERROR)

    def pytest_runtest_logfinish(self) -> None:
        self._items_ended += 1

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        problem, message = messages.receive_problem(report), messages.receive(report)
        if self._is_shard and report.failed and message is None:
            problem = problem or f"{report.nodeid} failed"  # A merge answers for every test.
        if problem is not None:
            self._problems.append(problem)
            if self._journal is not None:
                self._journal.add_problem(problem)
        if message is None:
            self._other_tests_passed |= report.when == "call" and report.passed
            return
        self._environment = self._environment or message.environment
        if report.when == "setup" and not report.skipped:
            self._should_it_die[report.nodeid] = message
            return
        self._should_it_die.pop(report.nodeid, None)
        result = with_shrunk_case_saved(
            message.result, self._directory, self._config.invocation_params.dir
        )
        messages.show(report, result, message.case)
        self._results.append(result)
        self._cases[message.case.name] = message.case
        if self._journal is not None:
            self._journal.add(result, message.case)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        self._items_ended += 1
        if (message := self._should_it_die.get(crashitem)) is None:
            messages.attach_problem(report, f"{crashitem}: its worker died")
            return
        if message.autopsy is not None:
            result = post_mortem(message.result, message.case, message.autopsy, report.node)
            message = replace(message, result=result)
        report.when = "call"
        report.location = (message.case.file, message.case.line - 1, crashitem.partition("::")[2])
        messages.attach(report, message)
        messages.show(report, message.result, message.case)  # before pytest counts it as failed

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        sharding.learn_from(node)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> pytest.TestShortLogReport | None:
        outcome = messages.shown_outcome(report)
        if outcome != "inconclusive":
            return None
        return pytest.TestShortLogReport(outcome, "?", ("INCONCLUSIVE", {"yellow": True}))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not (self._results or self._problems or self._journal):
            return
        # xdist gives no sign of it when it stops for want of workers.
        finished = session.exitstatus in _ENDS and self._items_ended >= session.testscollected
        self._run = Run(
            # A worker's, if one has told it: the controller may be another machine.
            environment=self._environment or self._own_environment,
            results=sorted(self._results, key=lambda result: result.id),
            cases=dict(sorted(self._cases.items())),
            complete=finished and not (session.shouldfail or session.shouldstop),
            shards=sharding.shards(self._config),
            problems=self._problems,
            notices=_notices(self._results),
        )
        publish(self._run, self._directory, self._baseline)
        if self._journal is not None:
            self._journal.close()
        verdict = verdict_of(self._run)
        excused = verdict.state == "unverified" and self._other_tests_suffice()
        if session.exitstatus == pytest.ExitCode.OK and not excused:
            session.exitstatus = pytest.ExitCode(verdict.exit_code)

    def _other_tests_suffice(self) -> bool:
        """Cases that cannot run here do not fail a project's suite, unless they were asked for."""
        option = self._config.option
        asked_for = option.grad_backend or option.grad_device or option.grad_strict
        return self._other_tests_passed and not (asked_for and self._results)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if (run := self._run) is None:
            return
        verdict = verdict_of(run)
        ran = sorted({f"{r.backend} ({r.device})" for r in run.results if r.outcome != "skipped"})
        undecided = [
            f"inconclusive: {r.id}: {r.reason}" for r in run.results if r.outcome == "inconclusive"
        ]
        terminalreporter.section("gradharness")
        for line in [
            *([f"ran on {', '.join(ran)}"] if ran else []),
            *run.notices,
            *undecided,
            *(compare(run, self._baseline).lines() if self._baseline else []),
            f"report: {self._shown(self._directory / PAGE)}",
        ]:
            terminalreporter.line(line)
        passed = verdict.state == "passed"
        terminalreporter.line(str(verdict), bold=True, green=passed, red=not passed)

    @cached_property
    def _own_environment(self) -> Environment:
        return describe_environment(options.settings(self._config).seed)

    def _shown(self, path: Path) -> str:
        return shown_path(path, self._config.invocation_params.dir)


def _load_baseline(config: pytest.Config) -> Run | None:
    """At once, since this run may be about to replace that very file."""
    if config.option.grad_baseline is None:
        return None
    try:
        return load_run(config.invocation_params.dir / config.option.grad_baseline)
    except ValueError as error:
        raise pytest.UsageError(f"--grad-baseline: {error}") from None


def _notices(results: list[Result]) -> list[str]:
    """What a green run has not shown."""
    skipped = Counter(result.reason for result in results if result.outcome == "skipped")
    notices = [f"{n:,} skipped: {why}" for why, n in skipped.most_common(_SKIP_REASONS_SHOWN)]
    if len(skipped) > _SKIP_REASONS_SHOWN:
        notices.append(
            f"{len(skipped) - _SKIP_REASONS_SHOWN} more reasons to skip are in the report"
        )
    remarks = {r.message for result in results for r in result.remarks if r.topic == "unaudited"}
    return notices + sorted(remarks)
