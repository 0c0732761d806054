"""Recording events: a hook calls `record`, and each `Recorder` that is listening keeps it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, contextmanager
from dataclasses import dataclass, field

from gradharness.core.dependencies import related_on_stack
from gradharness.core.names import GuardName, Phase
from gradharness.core.results import DriverCounts, Event, Finding, Remark
from gradharness.core.source_lines import Site, called_by_framework, user_site

NON_BLOCKING = " that does not block"  # ends the name of such a copy


@dataclass(eq=False)
class Recorder:
    """What the hooks saw during one guarded run or block."""

    phase: Phase = "forward"
    events: list[Event] = field(default_factory=list)
    rule_reports: list[Finding | Remark] = field(default_factory=list)
    rule_sites: list[Site] = field(default_factory=list)  # of the hand-written rules that ran
    compiled_rules: list[str] = field(default_factory=list)  # the names of those with no Python
    kernels: dict[str, Sequence[str]] = field(default_factory=dict)  # with their configurations
    audit: dict[Phase, DriverCounts] | None = None
    unaudited: str | None = None  # why a run on a real GPU has no audit
    heard: set[Site | None] = field(default_factory=set)  # lines of this pass's reads and copies
    reentered: bool = False  # whether a rule ran a backward pass of its own
    sent_to_host: bool = False  # whether `to_host` ran
    on_host: set[Site] = field(default_factory=set)  # lines that took elements of a host array
    waits: list[Event] | None = None  # those that no guard minds; None unless `sync` is checked


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recorders: list[Recorder] = []
        self.depth = {"quiet": 0, "allow_scalar": 0}


_thread = _ThreadState()
_everywhere: list[Recorder] = []


class _Scope(ContextDecorator):
    """A reentrant switch for this thread. A class, not a generator: hooks enter it constantly."""

    def __init__(self, name: str) -> None:
        self._name, self.entries = name, 0

    def __enter__(self) -> None:
        self.entries += 1
        _thread.depth[self._name] += 1

    def __exit__(self, *_: object) -> None:
        _thread.depth[self._name] -= 1


_QUIET, _ALLOW_SCALAR = _Scope("quiet"), _Scope("allow_scalar")

# What else `allow_scalar` enters: a backend that caches traces must mark them as permitted.
permit_scopes: list[Callable[[], AbstractContextManager[object]]] = []


def quiet() -> _Scope:
    """Record nothing inside: the harness's own work, or the rest of an operation just recorded."""
    return _QUIET


@contextmanager
def allow_scalar() -> Iterator[None]:
    """Permit scalar indexing and reads from the device inside, on purpose."""
    with _ALLOW_SCALAR, ExitStack() as stack:
        for scope in permit_scopes.copy():
            stack.enter_context(scope())
        yield


def is_excused() -> bool:
    """Return whether this thread may read from the device now."""
    return any(_thread.depth.values())


def scopes_entered() -> int:
    """Return a count that grows whenever any thread enters `quiet` or `allow_scalar`."""
    return _QUIET.entries + _ALLOW_SCALAR.entries


@contextmanager
def listening(recorder: Recorder) -> Iterator[None]:
    """Add a recorder for this thread, and for the threads that have none."""
    _thread.recorders.append(recorder)
    _everywhere.append(recorder)
    try:
        yield
    finally:
        _everywhere.remove(recorder)
        _thread.recorders.remove(recorder)


@contextmanager
def isolated(recorder: Recorder) -> Iterator[Recorder]:
    """Give this thread's events to `recorder` alone, whatever guards and permits surround it."""
    outer = _thread.recorders, _thread.depth
    _thread.recorders, _thread.depth = [recorder], dict.fromkeys(_thread.depth, 0)
    try:
        yield recorder
    finally:
        _thread.recorders, _thread.depth = outer


def listeners() -> list[Recorder]:
    """Return this thread's recorders, or all if it has none: it may work for any other thread."""
    if _thread.depth["quiet"]:
        return []
    return _thread.recorders or _everywhere.copy()


def record(
    check: GuardName,
    operation: str,
    *,
    note: bool = False,
    site: Site | None = None,
    phase: Phase | None = None,
    count: int = 1,
) -> None:
    """Report one operation, named as the user would write it. `site` defaults to the caller's."""
    recorders = listeners()
    if not recorders or (check != "transfer" and _thread.depth["allow_scalar"]):
        return
    if check == "scalar_index" and site is None and called_by_framework():
        return
    running = None if site and check == "scalar_index" else user_site()
    file, line = site or running or (None, None)
    related = related_on_stack(site or running)
    for recorder in recorders:
        if check != "scalar_index":
            recorder.heard.update((running, site or running))
        event = Event(check, phase or recorder.phase, operation, file, line, note, count, related)
        recorder.events.append(event)


def record_wait(operation: str, site: Site | None = None, phase: Phase | None = None) -> None:
    """Report an operation that makes the host wait, although it is no event for any guard."""
    for recorder in () if is_excused() else listeners():
        if recorder.waits is not None:
            site = site or user_site()
            (file, line), related = site or (None, None), related_on_stack(site)
            event = Event(
                "host_read", phase or recorder.phase, operation, file, line, related=related
            )
            recorder.waits.append(event)


def report_sent_to_host() -> None:
    for recorder in listeners():
        recorder.sent_to_host = True


def report_element_on_host() -> None:
    """Report an access to one element that would be an event, were the array on the device."""
    recorders = () if is_excused() else listeners()
    if recorders and not called_by_framework() and (site := user_site()):
        for recorder in recorders:
            recorder.on_host.add(site)


def watches_waits() -> bool:
    """Return whether all that listen check `sync`."""
    return all(recorder.waits is not None for recorder in listeners())


def report_rule(report: Finding | Remark) -> None:
    """Report what is wrong with something that a hand-written rule returned."""
    for recorder in listeners():
        recorder.rule_reports.append(report)


def report_rule_site(site: Site | None) -> None:
    """Report that a hand-written rule ran, which makes it the suspect for a wrong gradient."""
    for recorder in listeners():
        if site is not None and site not in recorder.rule_sites:
            recorder.rule_sites.append(site)


def report_compiled_rule(name: str) -> None:
    """Report that a compiled rule ran, which has no line to point at."""
    for recorder in listeners():
        if name not in recorder.compiled_rules:
            recorder.compiled_rules.append(name)
