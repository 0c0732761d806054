"""Run case files: those named, else the project's `grad_cases`, else the bundled ones."""

import argparse
import contextlib
import io
import math
from collections.abc import Generator

import pytest

from gradharness.plugin.options import OPTIONS
from gradharness.suite.worker_resources import affordable_workers

_FEW = 3  # items; for so few, starting workers costs more than it is worth
_ITEMS_PER_WORKER = 4


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("arguments", nargs="*", metavar="PATH", help="case files and folders")
    for name, details in OPTIONS.items():
        parser.add_argument(f"--grad-{name}", **details)
    parser.epilog = "Any other option goes to pytest, such as -k EXPRESSION, -x, -n 0 or -v."


def main(args: argparse.Namespace) -> int:
    arguments = ["-p", "gradharness.plugin", "--grad-run", *_with_values_joined(args.arguments)]
    return int(pytest.main([*_parallelism(arguments), *arguments]))


def _with_values_joined(arguments: list[str]) -> list[str]:
    """pytest would take an existing path after a space for a test path, and find the wrong root."""
    joined: list[str] = []
    for argument in arguments:
        if joined and joined[-1] in ("--grad-report", "--grad-baseline", "--grad-case"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def _parallelism(arguments: list[str]) -> list[str]:
    census = _Census()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        pytest.main([*arguments, "-qq"], plugins=[census])
    if census.items <= _FEW and not census.may_crash:
        return []
    return ["-n", str(min(affordable_workers(), math.ceil(census.items / _ITEMS_PER_WORKER)))]


class _Census:
    """Counts the selected items, unless the user has decided how they are to run."""

    items = 0
    may_crash = False  # on purpose, which only a worker can afford

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        option = config.option
        decided = getattr(option, "numprocesses", 0) is not None or option.tx
        if decided or option.usepdb or option.collectonly or option.capture == "no":
            raise pytest.UsageError("nothing to count")
        option.collectonly, option.xmlpath = True, None
        return (yield)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        from gradharness.plugin.nodes import CaseItem

        self.items = len(session.items)
        items = (node.item for node in session.items if isinstance(node, CaseItem))
        self.may_crash = any(item.awaited_error for item in items)
