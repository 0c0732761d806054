"""Case items as pytest items: running one, and attaching its result to pytest's report."""

import functools
import gc
import os
import shlex
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from gradharness.backends import get_backend
from gradharness.backends.protocol import Backend
from gradharness.cases.discovery import bundled_cases, shown_path
from gradharness.cases.errors import CaseError
from gradharness.core.errors import HarnessError, Unavailable
from gradharness.core.findings import error_result
from gradharness.core.results import NOWHERE, CaseInfo, Result
from gradharness.core.source_lines import Site, raising_site
from gradharness.plugin import messages, options
from gradharness.plugin.messages import CrashInfo, Message
from gradharness.plugin.watchdog import TimedOut, Watchdog
from gradharness.report.environment import describe_environment
from gradharness.report.writer import with_shown_paths
from gradharness.run.own_faults import responds
from gradharness.suite.accepted.ratchet import Evidence
from gradharness.suite.items import Item, final_result, run_item, skipped_result

_FRAMES_SHOWN = 12
_OUTPUT_SHOWN = 10_000  # characters of each captured stream
_NO_CATCH = (
    "such an end catches a bug only if it has `caught_by: error`, its `match` fits, "
    "and the run without it finished clean"
)
_CONTEXT_LOST = "the CUDA context is lost, as after a device-side assert"
_WATCHDOG = pytest.StashKey[Watchdog]()


class CaseItem(pytest.Item):
    backend: Backend | None = None
    result: Result | None = None
    evidence: Evidence | None = None
    # In a worker: sends the controller a new placeholder, with the pattern of an expected crash.
    send_placeholder: Callable[[str | None], None] | None = None
    _code_loaded = False

    def __init__(self, *, item: Item, **node: Any) -> None:
        super().__init__(**node)
        self.item, self._settings = item, options.settings(self.config)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.case_info.line - 1, self.name

    @property
    def case_info(self) -> CaseInfo:
        return replace(self.item.case.info(), file=shown_path(self.path, self.config.rootpath))

    def setup(self) -> None:
        """Load the framework, which does not count towards the time limit."""
        name, device = self.item.backend, self._settings.device
        self._code_loaded = False  # pytest-rerunfailures sets an item up again.
        if self.item.case.slow and not self._slow_was_asked_for():
            self.result = self.not_run("slow: add --grad-slow to run it")
            return
        try:
            self.backend = _load_backend(self.config, name, device)
        except HarnessError as error:
            self.result = self.named(error_result(name, NOWHERE, str(error), None, "harness"))
        except Unavailable as error:
            self.result = self.not_run(str(error))
            if device == "cuda":
                self.result = replace(self.result, outcome="failed")
                self.session.shouldfail = (
                    f"--grad-device=cuda needs a GPU for every selected backend, but {error}"
                )

    def not_run(self, reason: str) -> Result:
        """Return the result of this item when it is skipped before its backend is loaded."""
        backend, device = self.item.backend, self._settings.device
        where = NOWHERE if device == "auto" else device
        return self.named(Result(backend=backend, device=where, outcome="skipped", reason=reason))

    def _slow_was_asked_for(self) -> bool:
        option, name = self.config.option, self.item.case.name
        named = option.grad_case or any(name in arg.partition("::")[2] for arg in self.config.args)
        return bool(option.grad_slow or named or name in option.keyword)

    def runtest(self) -> None:
        if (backend := self.backend) is None:
            return
        timeout, started, folder = self.item.case.timeout, time.perf_counter(), Path.cwd()
        try:
            with self.config.stash[_WATCHDOG].limit(None if self.config.option.usepdb else timeout):
                result = run_item(self.item, backend, self._settings, self._guard, self._on_loaded)
        except (TimedOut, pytest.fail.Exception) as error:
            result = self.aborted(str(error), raising_site(error))
        except pytest.skip.Exception as skip:
            result = skipped_result(backend, str(skip))
        except Exception:  # The runner catches every Exception that the case raises.
            trace = traceback.format_exc(limit=-_FRAMES_SHOWN)
            fault = f"a fault in gradharness itself:\n{trace}"
            result = error_result(backend.name, backend.device, fault, None, "harness")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # such as asyncio's CancelledError
            result = self.aborted(repr(error), raising_site(error))
        finally:
            os.chdir(folder)
        self.result = self.named(replace(result, seconds=round(time.perf_counter() - started, 3)))

    def _on_loaded(self) -> None:
        self._code_loaded = True
        self._expect_crash(None)

    def _guard(self, run_with_bug: Callable[[], Result]) -> Result:
        """Run a bug that may crash or hang. This is the item's `CrashGuard`."""
        self.config.stash[_WATCHDOG].restart()  # Or a slow run without the bug would catch it.
        self._expect_crash(self.item.expected_error)
        try:
            return run_with_bug()
        except TimedOut as error:
            return self._error(str(error), raising_site(error))
        finally:
            self._expect_crash(None)

    def _expect_crash(self, pattern: str | None) -> None:
        if self.send_placeholder:
            self.send_placeholder(pattern)

    def aborted(self, message: str, site: Site | None = None) -> Result:
        """Return the result of this item when it ends before its checks are done."""
        result = self._error(message, site)
        if self.item.kind == "bug":
            result = replace(result, reason=_NO_CATCH)
        return final_result(self.item, result, self._settings) if self._code_loaded else result

    def _error(self, message: str, site: Site | None) -> Result:
        assert self.backend is not None
        site = site or Site(str(self.path), self.case_info.line)
        return error_result(self.backend.name, self.backend.device, message, site)

    def named(self, result: Result) -> Result:
        """Add this item's names and rerun command to a result."""
        item = self.item
        result = replace(result, id=self.nodeid, case=item.case.name, kind=item.kind, bug=item.bug)
        if (ratchet := self._settings.ratchet) and item.kind != "bug":
            self.evidence = ratchet.evidence(result, item.name)  # while the paths are whole
        return with_shown_paths(replace(result, rerun=self._rerun()), self.config.rootpath)

    def _rerun(self) -> str:
        here, flags = self.config.invocation_params.dir, self._settings.as_options()
        program = ["gradharness", "run"] if self.config.option.grad_run else ["pytest"]
        if self.path.is_relative_to(here) and "[" not in str(self.path.relative_to(here)):
            return shlex.join([*program, f"{self.path.relative_to(here)}::{self.name}", *flags])
        where = [] if self.path.is_relative_to(bundled_cases()) else [str(self.path.parent)]
        which = [f"--grad-case={self.item.case.name}", f"--grad-backend={self.item.backend}"]
        return shlex.join([*program, *where, *which, *flags])


class BrokenCase(pytest.Item):
    """An invalid case, as a failing item. A collection error would stop the other files too."""

    def __init__(self, *, error: CaseError, **node: Any) -> None:
        super().__init__(**node)
        shown = shown_path(self.path, self.config.rootpath)
        self.message = str(error).replace(str(self.path), shown)
        self._line = error.line

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._line - 1, f"{self.path.name} is not a valid case file"

    def runtest(self) -> None:
        pytest.fail(self.message, pytrace=False)


class Running:
    """The hooks of the process that runs the items."""

    def __init__(self, config: pytest.Config) -> None:
        self._seed = options.settings(config).seed
        self._must_send_environment = in_worker = hasattr(config, "workerinput")
        self._watchdog = config.stash[_WATCHDOG] = Watchdog(in_worker=in_worker)
        config.add_cleanup(self._watchdog.close)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, BrokenCase) and call.when == "call":
            messages.attach_problem(report, item.message)
        elif isinstance(item, CaseItem):
            report.sections = [(title, _shortened(text)) for title, text in report.sections]
            if call.excinfo is not None and report.failed:
                # A framework failed to import. pytest shows the traceback.
                messages.attach_problem(report, f"{item.nodeid}: {call.excinfo.exconly()}")
            elif call.when == "setup" and call.excinfo is not None:  # skipped, as by a marker
                messages.attach(report, self._message(item, item.not_run(str(call.excinfo.value))))
            elif call.when == "setup":
                self._prepare_for_crash(item, report)
            elif call.when == "call" and item.result is not None:
                self._attach_result(item, item.result, report)
                item.result = item.send_placeholder = None  # pytest keeps every item until it ends.
        return report

    def _prepare_for_crash(self, item: CaseItem, report: pytest.TestReport) -> None:
        """In a worker, attach the result that the controller should use if the worker crashes."""
        if item.backend is None or (stack_file := self._watchdog.stack_file) is None:
            return

        def attach_placeholder(expected_error: str | None) -> None:
            message = self._message(item, item.named(item.aborted("the worker process died")))
            info = CrashInfo(stack_file, str(item.path), item.item.case.timeout, expected_error)
            messages.attach(report, replace(message, crash_info=info))

        def send_placeholder(expected_error: str | None) -> None:
            attach_placeholder(expected_error)
            item.ihook.pytest_runtest_logreport(report=report)

        attach_placeholder(None)
        item.send_placeholder = send_placeholder

    def _attach_result(self, item: CaseItem, result: Result, report: pytest.TestReport) -> None:
        backend = item.backend
        context_lost = backend is not None and backend.device == "cuda" and not responds(backend)
        if context_lost and not result.findings:
            result = item.named(item.aborted(_CONTEXT_LOST))
        messages.attach(report, self._message(item, result))
        if context_lost and self._watchdog.stack_file is not None:
            # Only a new process gets a new context. xdist blames a crash on the running item, so
            # send the result as this item's placeholder, and exit before the item ends.
            report.when = "setup"
            item.ihook.pytest_runtest_logreport(report=report)
            self._watchdog.close()
            os._exit(1)
        elif context_lost:
            item.session.shouldfail = f"{_CONTEXT_LOST}; with -n, the run goes on in a new worker"
        messages.set_outcome(report, result, item.case_info)
        item.user_properties += messages.junit_properties(result)

    def _message(self, item: CaseItem, result: Result) -> Message:
        environment = describe_environment(self._seed) if self._must_send_environment else None
        self._must_send_environment = False
        return Message(result, item.case_info, item.evidence, environment)


@contextmanager
def gc_paused(config: pytest.Config) -> Iterator[None]:
    """Pause the garbage collector while loading objects that live until the run ends.

    Walking them is a large part of a short run. `gradharness run` owns its processes, so there
    they are also frozen, which keeps them out of later collections.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        if config.option.grad_run:
            gc.freeze()
        elif not gc.get_freeze_count():  # This makes them old, and leaves nothing frozen.
            gc.freeze()
            gc.unfreeze()
    finally:
        if enabled:
            gc.enable()


@functools.cache
def _load_backend(config: pytest.Config, name: str, device: str) -> Backend:
    with gc_paused(config):
        return get_backend(name, device)


def _shortened(text: str) -> str:
    if (cut := len(text) - _OUTPUT_SHOWN) <= 0:
        return text
    half = _OUTPUT_SHOWN // 2
    return f"{text[:half]}\n... {cut:,} characters left out; -s shows them ...\n{text[-half:]}"
