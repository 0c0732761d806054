"""Reporting each call of `check`, `guard` or a drop-in under the test that made it."""

import inspect
import shlex
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from gradharness.api import session
from gradharness.cases.discovery import shown_path
from gradharness.core.results import CaseInfo, Result
from gradharness.core.source_lines import Site
from gradharness.plugin import messages, options
from gradharness.plugin.items import CaseItem
from gradharness.plugin.messages import Message
from gradharness.report.writer import with_shown_paths


class Calls:
    """The `Session` of a process that runs tests, and the hooks that tell it which is running."""

    def __init__(self, config: pytest.Config) -> None:
        settings = options.settings(config)
        self.device: str = settings.device
        self.seed, self.strict, self._ratchet = settings.seed, settings.strict, settings.ratchet
        self._config, self._outer = config, session.current
        self._node: pytest.Item | pytest.Collector | None = None
        # A call in a loop is kept once for each distinct result.
        self._results: dict[object, Result] = {}
        self._repeats: Counter[object] = Counter()
        self._sent = 0  # results of this test, in its earlier phases
        self._waiting: list[Message] = []  # from collection, which xdist does not forward

    def accept(self, result: Result) -> Result:
        if self._ratchet is None or self._node is None:
            return result
        return self._ratchet.accept(result, self._node.nodeid)

    def record(self, result: Result, site: Site | None) -> None:
        findings = tuple((f.check, f.file, f.line, f.leaf, f.count) for f in result.findings)
        key = (site, result.backend, result.device, result.outcome, findings)
        self._results.setdefault(key, result)
        self._repeats[key] += 1

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._node = item
        # What a case's own code calls is part of that case's result.
        session.current = None if isinstance(item, CaseItem) else self
        try:
            return (yield)
        finally:
            session.current = self._outer

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        self._node, self._sent, session.current = collector, 0, self
        try:
            report = yield
        finally:
            session.current = self._outer
        if report.failed:
            messages.attach_calls(report, self._messages(collector, failed=True))
        else:
            self._waiting += self._messages(collector, failed=False)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "setup":
            self._sent = 0
        own = self._messages(item, failed=report.failed)
        item.user_properties += [p for m in own for p in messages.junit_properties(m.result)]
        messages.attach_calls(report, [*self._waiting, *own])
        self._waiting = []
        return report

    def _messages(self, node: pytest.Item | pytest.Collector, *, failed: bool) -> list[Message]:
        """Take the results since the last report, which says whether the test `failed`."""
        results, self._results = self._results, {}
        repeats, self._repeats = self._repeats, Counter()
        if not results:
            return []
        info, sent = self._info(node), []
        for key, result in results.items():
            self._sent += 1
            evidence = self._ratchet.evidence(result, node.nodeid) if self._ratchet else None
            reasons = [result.reason, repeats[key] > 1 and f"one of {repeats[key]:,} calls alike"]
            if result.outcome == "failed" and not failed:
                result = replace(result, outcome="known")
                evidence = evidence and replace(evidence, wrong=[])
                reasons.insert(0, "the test expects this failure, or ignores it")
            result = replace(
                result,
                id=node.nodeid + f" #{self._sent}" * (self._sent > 1),
                case=node.nodeid,
                reason="; ".join(reason for reason in reasons if reason) or None,
                rerun=self._rerun(node),
                seconds=round(result.seconds, 3),
            )
            sent.append(Message(with_shown_paths(result, self._config.rootpath), info, evidence))
        return sent

    def _info(self, node: pytest.Item | pytest.Collector) -> CaseInfo:
        file, test = shown_path(node.path, self._config.rootpath), getattr(node, "obj", None)
        title = (inspect.getdoc(test) or "").partition("\n")[0] if test else ""
        info = CaseInfo(name=node.nodeid, title=title, file=file, line=1, text="")
        with suppress(OSError, TypeError):  # It has no source.
            written = inspect.unwrap(getattr(node, "function", None))  # type: ignore[arg-type]
            lines, first = inspect.getsourcelines(written)
            if Path(inspect.getfile(written)) == node.path:
                return replace(info, line=first, text="".join(lines))
        return info

    def _rerun(self, node: pytest.Item | pytest.Collector) -> str:
        config, (_, colons, name) = self._config, node.nodeid.partition("::")
        test = shown_path(node.path, config.invocation_params.dir) + colons + name
        adopt = ["--grad-adopt"] if config.option.grad_adopt else []
        return shlex.join(["pytest", test, *adopt, *options.settings(config).as_options()])
