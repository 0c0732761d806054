"""Run case files: those named, else the project's `grad_cases`, else the bundled ones."""

import argparse
import math
import signal
import subprocess
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from gradharness.cli.commands import report
from gradharness.plugin import options
from gradharness.report.folder import JOURNAL
from gradharness.suite.worker_resources import affordable_workers

_ITEMS_PER_WORKER = 4  # For fewer, starting another worker takes longer than it saves.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("arguments", nargs="*", metavar="PATH", help="case files and folders")
    for name, details in options.OPTIONS.items():
        parser.add_argument(f"--grad-{name}", **details)
    parser.epilog = "Any other option goes to pytest, such as -k EXPRESSION, -x, -n 0 or -v."


def main(args: argparse.Namespace) -> int:
    """Run the cases in other processes than this one, so that a crash cannot lose the report."""
    arguments = pytest_arguments(args.arguments)
    try:
        return int(pytest.main(arguments, plugins=[_Workers()]))
    except _NoWorkers as request:
        return _run_in_child(arguments, *request.args)


def pytest_arguments(arguments: list[str]) -> list[str]:
    """Return the arguments that make pytest run cases alone."""
    joined = ["-p", "gradharness.plugin", "--grad-run"]
    for argument in arguments:
        # pytest would take an existing path after a space for a test path, and find the wrong root.
        if joined[-1] in ("--grad-report", "--grad-baseline", "--grad-case"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


class _NoWorkers(Exception):
    """Leaves pytest when its options rule out workers. The argument is the report folder."""


class _Workers:
    """A pytest plugin that starts workers to suit the number of items, unless the user chose."""

    _automatic = False

    # Before pytest-cov's hook, which must know whether there will be workers.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, args: list[str]
    ) -> Generator[None, None, None]:
        option = early_config.known_args_namespace
        if not options.is_dry_run(option):
            workers = getattr(option, "numprocesses", 0)  # xdist may be disabled.
            self._automatic = workers is None and not option.tx
            needs_terminal = option.usepdb or option.trace or option.capture == "no"
            if workers == 0 or (self._automatic and needs_terminal):
                raise _NoWorkers(options.report_dir(early_config, option))
            if self._automatic:
                option.numprocesses = affordable_workers()
                args[:0] = ["-n", str(option.numprocesses)]
        return (yield)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_setupnodes(self, config: pytest.Config, specs: list[Any]) -> None:
        if self._automatic:
            wanted = max(1, math.ceil(len(self._session.perform_collect()) / _ITEMS_PER_WORKER))
            del specs[wanted:], config.option.tx[wanted:]
            self._session.testscollected = 0  # Or pytest passes if no worker gets to run them.


def _run_in_child(arguments: list[str], directory: Path) -> int:
    """Run pytest in a child on this terminal. If the child dies, report from its journal."""
    with subprocess.Popen([sys.executable, "-m", "pytest", *arguments]) as child:
        interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the child too.
        terminate = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        code = child.wait()
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)
    # After these two, a journal is another run's, or its report could not be written.
    ended_itself = code in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED)
    if ended_itself or not (directory / JOURNAL).exists():
        return code
    print(f"\ngradharness: the process ended with code {code} before the run had finished")
    return report.main(argparse.Namespace(paths=[directory], output=None, baseline=None))
