"""Gathering the items' results, writing the report, and setting the exit code."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from gradharness.cases.discovery import is_case_file, shown_path
from gradharness.core.results import CaseInfo, Environment, Result, Run, Shard
from gradharness.plugin import messages, options
from gradharness.plugin.accepting import Ledger
from gradharness.plugin.collection import SHARD_DIGEST
from gradharness.plugin.crash_report import crash_result
from gradharness.plugin.messages import Message
from gradharness.report.baseline import compare
from gradharness.report.environment import describe_environment
from gradharness.report.folder import PAGE, ReportFolder
from gradharness.report.lines import by_line
from gradharness.report.storage import load_run
from gradharness.report.verdict import fails_run, verdict_of
from gradharness.report.writer import ReportWriter
from gradharness.suite.settings import Settings

_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_SKIP_REASONS_SHOWN = 8
_STATUS_OF_A_SKIP: dict[str | None, pytest.TestShortLogReport] = {
    "inconclusive": pytest.TestShortLogReport(
        "inconclusive", "?", ("INCONCLUSIVE", {"yellow": True})
    ),
    # No letter: a missing backend skips every case, and the summary counts them by reason.
    "skipped": pytest.TestShortLogReport("skipped", "", "SKIPPED"),
}
_UNDECIDED_SHOWN = 20
_LINES_SHOWN = 10


class Controller:
    """The hooks of xdist's controller, or of the only process if there are no workers."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._folder = ReportFolder(options.report_dir(config, config.option))
        self._baseline = _load_baseline(config)
        self._writer: ReportWriter | None = None  # None until there is something to report
        self._refusal: str | None = None  # why the calls of Python tests have no report
        self._ledger, self._accepted = Ledger(config), list[str]()
        self._environment: Environment | None = None
        self._results: list[Result] = []
        self._calls: dict[str, Result] = {}  # by id: a rerun or another worker may repeat one
        self._cases: dict[str, CaseInfo] = {}
        self._problems: list[str] = []
        self._placeholders: dict[str, Message] = {}  # of the items that are running
        self._unfinished: set[str] | None = None  # None until the tests have been collected
        self._rerun: set[str] = set()
        self._other_tests_passed = False
        self._run: Run | None = None
        config.add_cleanup(self._folder.release)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if options.expects_report(self._config, self._config.option):
            self._folder.hide_report()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:  # It may hide cases.
            self._add_problem(f"{report.nodeid or '.'} could not be collected")
        self._add_calls(messages.receive_calls(report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if not self._config.pluginmanager.has_plugin("dsession"):  # xdist's controller
            self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        """Start the report, or put the last one back if no case was selected."""
        if self._unfinished is not None:
            return
        self._unfinished = set(ids)
        has_cases = any(is_case_file(Path(nodeid.partition("::")[0])) for nodeid in ids)
        # A shard with no case writes a report too, so that a merge knows that it ran.
        option = self._config.option
        if has_cases or option.grad_shard or options.always_reports(self._config, option):
            try:
                self._start_report()
            except ValueError as refusal:
                raise pytest.UsageError(str(refusal)) from None
        elif not self._problems:
            self._folder.restore_report()

    def _start_report(self) -> None:
        if self._writer is not None:
            return
        self._writer = ReportWriter(self._folder)
        self._config.add_cleanup(self._writer.close)
        self._environment = describe_environment(options.settings(self._config).seed)
        self._writer.start_run(self._environment)
        for problem in self._problems:
            self._writer.add_problem(problem)

    def _add_calls(self, calls: Sequence[Message]) -> None:
        if calls and self._refusal is None and not options.is_dry_run(self._config.option):
            try:
                self._start_report()
            except ValueError as refusal:  # It is too late to refuse the run.
                self._refusal = f"no report was written: {refusal}"
        for call in calls:
            self._calls[call.result.id], self._cases[call.case.name] = call.result, call.case
            if self._writer is not None:
                self._writer.add_result(call.result, call.case)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        (self._unfinished or set()).discard(nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        problem, message = messages.receive_problem(report), messages.receive(report)
        if str(report.outcome) == "rerun":  # pytest-rerunfailures: only the last attempt counts.
            self._rerun.add(report.nodeid)
            return
        calls = messages.receive_calls(report)
        self._add_calls(calls)
        sent = [*calls, *([message] if message and report.when != "setup" else [])]
        failed = any(fails_run(one.result) for one in sent)
        self._ledger.add(report, [one.evidence for one in sent if one.evidence], failed)
        if report.failed and message is None and not failed:
            problem = problem or f"{report.nodeid} failed"  # The report is as red as the run.
        if problem is not None:
            self._add_problem(problem)
        if message is None or self._writer is None:
            self._other_tests_passed |= report.when == "call" and report.passed
            return
        self._environment = message.environment or self._environment  # A worker may be remote.
        if report.when == "setup" and not report.skipped:
            self._placeholders[report.nodeid] = message
            return
        self._placeholders.pop(report.nodeid, None)
        result = self._writer.save_shrunk_case(message.result, self._config.invocation_params.dir)
        messages.set_outcome(report, result, message.case)
        self._results.append(result)
        self._cases[message.case.name] = message.case
        self._writer.add_result(result, message.case)

    def _add_problem(self, problem: str) -> None:
        if problem not in self._problems:
            self._problems.append(problem)
            if self._writer is not None:
                self._writer.add_problem(problem)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        self.pytest_runtest_logfinish(crashitem)
        if (message := self._placeholders.pop(crashitem, None)) is None:
            messages.attach_problem(report, f"{crashitem}: its worker died")
            return
        if (
            getattr(report.node, "workeroutput", {}).get("exitstatus")
            == pytest.ExitCode.INTERRUPTED
        ):
            report.outcome, report.longrepr = "skipped", (crashitem, 0, "interrupted")
            return  # Ctrl-C reached the worker first, which says nothing of the case.
        # xdist gives up after a few crashes. Each case may crash, so these do not count.
        dsession: Any = self._config.pluginmanager.get_plugin("dsession")
        if self._config.option.maxworkerrestart is None and dsession._max_worker_restart:
            dsession._max_worker_restart += 1
        message = replace(message, result=crash_result(message, report.node))
        report.when = "call"
        report.location = (message.case.file, message.case.line - 1, crashitem.partition("::")[2])
        messages.attach(report, message)
        messages.set_outcome(report, message.result, message.case)  # before pytest counts a failure

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from gradharness.plugin.scheduling import BackendScheduling

        return BackendScheduling(config, log) if config.getvalue("dist") == "load" else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if digest := getattr(node, "workeroutput", {}).get("grad_shard_digest"):
            self._config.stash[SHARD_DIGEST] = digest

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> pytest.TestShortLogReport | None:
        return _STATUS_OF_A_SKIP.get(messages.outcome_of(report)) if report.skipped else None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._unfinished is not None:  # Or no test was collected, as after --fixtures.
            try:
                self._accepted = self._ledger.finish()
            except pytest.UsageError as error:
                self._add_problem(str(error))
                self._accepted, session.exitstatus = [str(error)], pytest.ExitCode.USAGE_ERROR
        if self._writer is None or self._environment is None:
            if session.exitstatus == pytest.ExitCode.OK:  # as after --fixtures
                self._folder.restore_report()
            return
        # xdist's exit status does not show that it ran out of workers.
        finished = session.exitstatus in _FINISHED and not self._unfinished
        results = [*self._results, *self._calls.values()]
        explained = self._problems or any(map(fails_run, results))
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED and not explained:
            self._add_problem("another plugin failed the run: see pytest's output")
        self._run = Run(
            environment=self._environment,
            results=sorted(results, key=lambda result: result.id),
            cases=dict(sorted(self._cases.items())),
            complete=finished and not (session.shouldfail or session.shouldstop),
            shards=_shards(self._config),
            problems=self._problems,
            notices=[*_notices(results, self._rerun), *self._accepted],
        )
        self._writer.publish(self._run, self._baseline)
        verdict = verdict_of(self._run)
        excused = verdict.state == "unverified" and self._other_tests_suffice()
        if self._writer.errors:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif session.exitstatus == pytest.ExitCode.OK and not excused:
            session.exitstatus = pytest.ExitCode(verdict.exit_code)

    def _other_tests_suffice(self) -> bool:
        """Return whether the run may pass on its other tests, though no case was verified."""
        option = self._config.option
        asked_for = option.grad_backend or option.grad_device or option.grad_strict
        if option.grad_report and not (self._results or self._calls or option.grad_adopt):
            return options.has_cases(self._config)  # Or the option may have hidden the project.
        return self._other_tests_passed and not (asked_for and self._results)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if (run := self._run) is None or self._writer is None:
            for line in filter(None, [self._refusal, *self._accepted]):
                terminalreporter.line(f"gradharness: {line}")
            return
        verdict = verdict_of(run)
        ran = sorted({f"{r.backend} ({r.device})" for r in run.results if r.outcome != "skipped"})
        undecided = [result for result in run.results if result.outcome == "inconclusive"]
        more = len(undecided) - _UNDECIDED_SHOWN
        page = shown_path(self._folder.path / PAGE, self._config.invocation_params.dir)
        terminalreporter.section("gradharness")
        for line in [
            *([f"ran on {', '.join(ran)}"] if ran else []),
            *_most_met(run),
            *run.notices,
            *(
                f"inconclusive: {result.id}: {result.reason}"
                for result in undecided[:_UNDECIDED_SHOWN]
            ),
            *([f"inconclusive: {more:,} more"] if more > 0 else []),
            *(compare(run, self._baseline).lines() if self._baseline else []),
            *([] if self._writer.errors else [f"report: {page}"]),
        ]:
            terminalreporter.line(line)
        passed = verdict.state == "passed"
        terminalreporter.line(str(verdict), bold=True, green=passed, red=not passed)

    def pytest_unconfigure(self) -> None:
        """Print failed writes last, since they explain the exit code."""
        for error in self._writer.errors if self._writer else ():
            print(f"gradharness: {error}", file=sys.stderr)


def _load_baseline(config: pytest.Config) -> Run | None:
    """Read `--grad-baseline`. Call this first, since the run may replace that file."""
    if config.option.grad_baseline is None:
        return None
    try:
        return load_run(config.invocation_params.dir / config.option.grad_baseline)
    except ValueError as error:
        raise pytest.UsageError(f"--grad-baseline: {error}") from None


def _shards(config: pytest.Config) -> list[Shard]:
    if config.option.grad_shard is None:
        return []
    chosen = Settings(device=options.settings(config).device).as_options()
    if backends := config.option.grad_backend:
        chosen.append(f"--grad-backend={','.join(sorted(set(backends)))}")
    part, parts = config.option.grad_shard
    return [Shard(part, parts, " ".join(chosen), config.stash.get(SHARD_DIGEST, ""))]


def _most_met(run: Run) -> list[str]:
    """Return the lines of code that fail several tests."""
    shared = [line for line in by_line(run.results, only_new=True) if line.tests > 1]
    return [f"to mend: {line}" for line in shared[:_LINES_SHOWN]]


def _notices(results: list[Result], rerun: set[str]) -> list[str]:
    """Return what was skipped, not audited, or passed only on a rerun."""
    skipped = Counter(result.reason for result in results if result.outcome == "skipped")
    notices = [f"{n:,} skipped: {why}" for why, n in skipped.most_common(_SKIP_REASONS_SHOWN)]
    if (more := len(skipped) - _SKIP_REASONS_SHOWN) > 0:
        notices.append(f"{more} more reasons to skip are in the report")
    remarks = {r.message for result in results for r in result.remarks if r.topic == "unaudited"}
    flaky = [r.id for r in results if r.id in rerun and r.outcome == "passed"]
    return [*notices, *sorted(remarks), *(f"passed only on a rerun: {name}" for name in flaky)]
