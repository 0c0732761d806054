"""In the process that runs an item: putting its result on pytest's report."""

import os
from collections.abc import Generator
from dataclasses import replace

import numpy as np
import pytest

from gradharness.backends.protocol import Backend
from gradharness.core.leaves import Leaf
from gradharness.core.results import Result
from gradharness.plugin import messages, options
from gradharness.plugin.messages import Autopsy, Message
from gradharness.plugin.nodes import WATCHDOG, BrokenCase, CaseItem
from gradharness.plugin.watchdog import Watchdog
from gradharness.report.environment import describe_environment

_POISONED = "the CUDA context is lost, as after a device-side assert"


class Running:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        in_worker = hasattr(config, "workerinput")
        self._watchdog = Watchdog(in_worker=in_worker)
        self._introduced = not in_worker  # The controller knows its own machine.
        config.stash[WATCHDOG] = self._watchdog
        config.add_cleanup(self._watchdog.close)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, BrokenCase) and call.when == "call":
            messages.attach_problem(report, item.message)
        elif isinstance(item, CaseItem):
            if call.excinfo is not None and report.failed:
                # A framework that will not import, or a fault of our own: the traceback stays.
                messages.attach_problem(report, f"{item.nodeid}: {call.excinfo.exconly()}")
            elif call.when == "setup" and call.excinfo is not None:  # skipped, as by a marker
                messages.attach(report, self._message(item, item.unrun(str(call.excinfo.value))))
            elif call.when == "setup":
                self._provide_for_death(item, report)
            elif call.when == "call" and item.result is not None:
                self._conclude(item, item.result, report)
                item.result = item.await_death = None  # pytest keeps every item to the end
        return report

    def _provide_for_death(self, item: CaseItem, report: pytest.TestReport) -> None:
        if item.backend is None or self._watchdog.stack_file is None:
            return
        autopsy = Autopsy(self._watchdog.stack_file, str(item.path), item.item.case.timeout)

        def provide(awaited: str | None) -> None:
            message = self._message(item, item.named(item.stopped("the worker process died")))
            messages.attach(report, replace(message, autopsy=replace(autopsy, awaited=awaited)))

        def await_death(pattern: str | None) -> None:
            provide(pattern)
            item.ihook.pytest_runtest_logreport(report=report)

        provide(None)
        item.await_death = await_death

    def _conclude(self, item: CaseItem, result: Result, report: pytest.TestReport) -> None:
        backend = item.backend
        poisoned = backend is not None and backend.device == "cuda" and not _responds(backend)
        if poisoned and not result.findings:
            result = item.named(item.stopped(_POISONED))
        messages.attach(report, self._message(item, result))
        if poisoned and self._watchdog.stack_file is not None:
            self._die(item, report)
        elif poisoned:
            item.session.shouldfail = f"{_POISONED}; with -n, the run goes on in a new worker"
        messages.show(report, result, item.case_info)
        item.user_properties += messages.properties(result)

    def _die(self, item: CaseItem, report: pytest.TestReport) -> None:
        """xdist blames a worker's death on the item in hand, so die before this one has ended."""
        report.when = "setup"
        item.ihook.pytest_runtest_logreport(report=report)
        self._watchdog.close()
        os._exit(1)

    def _message(self, item: CaseItem, result: Result) -> Message:
        seed, first = options.settings(self._config).seed, not self._introduced
        self._introduced = True
        return Message(result, item.case_info, describe_environment(seed) if first else None)


def _responds(backend: Backend) -> bool:
    try:
        backend.release_memory()
        backend.fetch(backend.put(Leaf("probe", np.zeros(1, np.float32), "float32")))
    except Exception:
        return False
    return True
