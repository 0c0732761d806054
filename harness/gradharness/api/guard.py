"""`guard`: the device checks around any block of code."""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, TypeVar, cast

from gradharness.api.check_options import read_checks
from gradharness.api.session import concluded
from gradharness.backends import backend_named, created
from gradharness.backends.devices import DeviceControl
from gradharness.backends.protocol import Backend
from gradharness.core.errors import CheckFailed
from gradharness.core.findings import unaudited
from gradharness.core.names import GUARDS, CheckName, GuardName
from gradharness.core.results import (
    DriverCounts,
    Event,
    Finding,
    Remark,
    Result,
    Status,
)
from gradharness.core.source_lines import Site, definition_site, user_site
from gradharness.hooking.recorder import Recorder
from gradharness.report.text import explain
from gradharness.report.verdict import unaccepted
from gradharness.run.allowances import judge, read_allowances, tally
from gradharness.run.arming import one_pass, watching
from gradharness.run.waits import judge_waits

Function = TypeVar("Function", bound=Callable[..., Any])

_warned: dict[str, dict[Any, Any]] = {}  # by file, so that a guard in a loop warns once


@dataclass
class Seen:
    """What one guarded block did."""

    events: list[Event]  # one for each operation, allowed or not
    result: Result | None = None  # once the block is left


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.stack: list[AbstractContextManager[Seen]] = []


class guard:
    """Fail a block or a function that indexes single elements, reads back or copies across.

    `allow` gives a guard a number of events to let pass, or "any". Every event is recorded and the
    code runs on; `CheckFailed` is raised at the end. One guard may be used again, inside itself
    and by several threads. `checks=["sync"]` also fails whatever makes the host wait.
    """

    def __init__(
        self,
        backend: str,
        *,
        allow: Mapping[str, int | Literal["any"]] | Literal["any"] | None = None,
        device: str = "auto",
        checks: str | Collection[str] = (),
    ) -> None:
        asked = set(read_checks(checks))
        if others := asked - {"sync", *GUARDS}:
            raise ValueError(f'guard can add only the check "sync", not {min(others)!r}')
        self._sync = "sync" in asked
        if not isinstance(backend, str):
            raise TypeError(f'guard takes the name of a backend, as in guard("torch"): {backend!r}')
        self._backend, self._device, self._allow = backend, device, read_allowances(allow)
        self._open = _OpenBlocks()

    def __enter__(self) -> Seen:
        block = self._block(user_site())
        seen = block.__enter__()
        self._open.stack.append(block)
        return seen

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        __tracebackhide__ = True
        self._open.stack.pop().__exit__(kind, error, traceback)

    def __call__(self, function: Function) -> Function:
        deferring = (inspect.isclass, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(test(function) for test in deferring):
            raise TypeError(
                f"guard cannot decorate {function!r}, whose code runs after the call has "
                "returned: guard the code that uses it"
            )
        site = definition_site(function)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with self._block(site):
                return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with self._block(site):
                return await function(*args, **kwargs)

        wrapper = awaited if inspect.iscoroutinefunction(function) else guarded
        return cast(Function, functools.wraps(function)(wrapper))

    @contextmanager
    def _block(self, site: Site | None) -> Iterator[Seen]:
        __tracebackhide__ = True
        backend, recorder = backend_named(self._backend, self._device), Recorder()
        recorder.waits = [] if self._sync else None
        if self._sync and not isinstance(backend, DeviceControl):
            raise ValueError(f'the check "sync" is for torch, not {backend.name}')
        seen = Seen(recorder.events)
        try:
            with watching(backend, recorder), one_pass(backend, recorder, "forward"):
                before = _simulated_operations(backend)
                yield seen
                backend.synchronize()
                simulated = _simulated_operations(backend) - before
        except Exception as error:
            # A bad rule often makes the framework raise, and our finding says more than it does.
            seen.result = _result(backend, recorder, self._allow, site, finished=False)
            if unaccepted(seen.result) and not isinstance(error, CheckFailed):
                error.add_note(f"\nBefore this, the guard saw:\n{explain(seen.result)}")
            raise
        doubts = list(_doubts(backend, recorder, simulated))
        seen.result = _result(backend, recorder, self._allow, site, finished=True, doubts=doubts)
        if seen.result.outcome == "failed":
            raise CheckFailed(explain(seen.result), seen.result)
        seen.result = replace(seen.result, outcome="passed")  # The rest is warned of.
        file, line = site or ("<unknown>", 0)
        for doubt in doubts:
            warnings.warn_explicit(
                doubt, UserWarning, file, line, registry=_warned.setdefault(file, {})
            )


def _simulated_operations(backend: Backend) -> int:
    """Count operations on the simulated device, which a guard on a real GPU watches too."""
    return sum(each.operations_run() or 0 for each in created(backend.name))


def _doubts(backend: Backend, recorder: Recorder, simulated: int) -> Iterator[str]:
    """Yield the reasons why a block that has passed may prove less than it seems to."""
    if recorder.unaudited:
        yield f"not audited, so a read in compiled code would go unseen: {recorder.unaudited}"
    yield from {
        r.message
        for r in recorder.rule_reports
        if isinstance(r, Remark) and r.status == "inconclusive"
    }
    counted = recorder.audit or backend.operations_run() is not None
    real = recorder.audit and recorder.audit["forward"] != DriverCounts()
    if counted and not (simulated or real or recorder.events):
        yield (
            f"nothing ran on the device ({backend.device}), so the guard had nothing to see: "
            f'put the arrays on gradharness.accelerator("{backend.name}")'
        )
    elif recorder.on_host and backend.device != "cpu" and not _fetched_anything(recorder):
        lines = ", ".join(
            f"{Path(file).name}:{line}" for file, line in sorted(recorder.on_host)[:4]
        )
        yield (
            f"some of the work never reached the device ({backend.device}), so the guard did not "
            f"judge it: single elements of an array on the host are used at {lines}"
        )


def _fetched_anything(recorder: Recorder) -> bool:
    return recorder.sent_to_host or any(event.check != "scalar_index" for event in recorder.events)


def _result(
    backend: Backend,
    recorder: Recorder,
    allow: Mapping[GuardName, float],
    site: Site | None,
    *,
    finished: bool,
    doubts: Sequence[str] = (),
) -> Result:
    reports = list(dict.fromkeys(recorder.rule_reports))
    for name in GUARDS:
        reports += judge(recorder.events, name, allow.get(name, 0), site)
    if recorder.waits is not None:
        reports += judge_waits(backend, recorder, site)
    if recorder.unaudited:
        reports.append(unaudited(recorder.unaudited))
    findings = [report for report in reports if isinstance(report, Finding)]
    unfailed: Status = "passed" if finished else "skipped"
    checks: dict[CheckName, Status] = dict.fromkeys(
        GUARDS if recorder.waits is None else (*GUARDS, "sync"),
        "not_applicable" if backend.device == "cpu" else unfailed,
    )
    checks.update((finding.check, "failed") for finding in findings)
    result = Result(
        backend=backend.name,
        device=backend.device,
        outcome="failed" if findings or not finished else "inconclusive" if doubts else "passed",
        checks=checks,
        findings=findings,
        remarks=[report for report in reports if isinstance(report, Remark)],
        events=tally(recorder.events),
        audit=recorder.audit,
        reason=("; ".join(doubts) or None) if finished else "the block raised",
    )
    return concluded(result, "guard", site)
