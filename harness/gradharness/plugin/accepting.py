"""The file of accepted findings in a pytest run: reading it first, and rewriting it last."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import pytest

from gradharness.core.names import ACCEPTED_FILE
from gradharness.plugin import options
from gradharness.suite.accepted.file import Entry, read_entries, write_entries
from gradharness.suite.accepted.ratchet import Evidence, Ratchet
from gradharness.suite.accepted.update import Update


def load_ratchet(config: pytest.Config) -> None:
    """Read the file, so that `options.settings` has it."""
    accepting = options.is_accepting(config)
    if config.option.grad_strict and accepting:
        raise pytest.UsageError(
            "--grad-strict ignores accepted findings: drop it, or --grad-accept"
        )
    if not config.option.grad_strict and ((entries := _entries(config)) or accepting):
        named = config.option.grad_accept_check or ()
        ratchet = Ratchet(entries, config.rootpath, accepting=accepting, named=named)
        config.stash[options.RATCHET] = ratchet


def _entries(config: pytest.Config) -> list[Entry]:
    try:
        return read_entries(config.rootpath / ACCEPTED_FILE)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


class Ledger:
    """Gathers the tests' evidence, in the controller."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._evidence: dict[str, list[Evidence]] = defaultdict(list)  # by pytest's id
        self._unfinished: set[str] = set()
        self._unexplained: set[str] = set()  # They failed, though every finding was accepted.

    def add(self, report: pytest.TestReport, evidence: Sequence[Evidence], failed: bool) -> None:
        """Add one phase of a test. `failed` says whether any of its results did."""
        self._evidence[report.nodeid] += evidence
        if report.failed or (report.skipped and "grad_message" not in vars(report)):
            self._unfinished.add(report.nodeid)
        if report.failed and not failed:
            self._unexplained.add(report.nodeid)

    def finish(self) -> list[str]:
        """Rewrite the file if that was asked for. Return the lines of a summary."""
        config, accepting = self._config, options.is_accepting(self._config)
        if options.RATCHET not in config.stash:
            return []
        # Such a test may expect its finding to be raised, and would then fail for good.
        dropped = {
            n for n in self._unexplained if accepting and any(e.met for e in self._evidence[n])
        }
        evidence = [
            replace(one, met=[]) if nodeid in dropped else one
            for nodeid, seen in self._evidence.items()
            for one in seen
        ]
        unfinished = {one.test for nodeid in self._unfinished for one in self._evidence[nodeid]}
        update = Update(_entries(config), evidence, unfinished, config.rootpath)
        if accepting:
            try:
                write_entries(config.rootpath / ACCEPTED_FILE, update.entries)
            except OSError as error:
                raise pytest.UsageError(
                    f"cannot write {error.filename}: {error.strerror}"
                ) from None
        return [
            *update.lines(written=accepting),
            *(f"not accepted: {n}, which fails once its findings pass" for n in sorted(dropped)),
        ]
