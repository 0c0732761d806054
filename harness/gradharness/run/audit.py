"""The driver audit: counting what a pass did on the GPU, and finding the reads that no hook saw."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from traceback import walk_stack

import numpy as np

from gradharness.backends.protocol import Backend
from gradharness.core.leaves import Leaf
from gradharness.core.names import Phase
from gradharness.core.once import once
from gradharness.core.results import DriverCounts, Event
from gradharness.core.source_lines import Site
from gradharness.hooking.cupti import driver, native_stack
from gradharness.hooking.cupti.callbacks import CannotAudit
from gradharness.hooking.recorder import Recorder, is_excused, isolated, listeners, scopes_entered


@dataclass(frozen=True)
class _Call:
    """A call to the driver that the user has not permitted, and that is not the harness's own."""

    function: str
    caller: native_stack.Caller
    site: Site | None
    phase: Phase | None
    in_background: bool  # on a thread that runs no Python


@contextmanager
def audited(backend: Backend, recorder: Recorder, phase: Phase) -> Iterator[None]:
    """Fill in `recorder.audit`, or else say in `recorder.unaudited` why that cannot be done."""
    calls: dict[int, _Call] = {}

    def on_call(call_id: int, function: str) -> None:
        if not is_excused() and recorder in listeners():
            caller = native_stack.caller()
            calls[call_id] = _Call(function, caller, *backend.responsible(), _in_background())

    trace = driver.Trace(on_call)
    with ExitStack() as stack:
        try:
            _self_test(backend)
            stack.enter_context(driver.tracing(trace))
        except CannotAudit as reason:
            recorder.unaudited = str(reason)
        recorder.heard.clear()
        scopes = scopes_entered()
        try:
            yield
        finally:
            stack.close()
            recorder.unaudited = trace.incomplete or recorder.unaudited
            # Nothing ties a copy on a framework's own thread to the line that asked for it.
            accounted = bool(recorder.heard) or is_excused() or scopes_entered() != scopes
            recorder.events += [
                _event(call, phase)
                for call in map(calls.get, trace.to_host)
                if call and _is_unseen(call, recorder, accounted)
            ]
            counts = DriverCounts(trace.kernels, len(trace.to_host), trace.to_device)
            passes = {**(recorder.audit or {}), phase: counts}
            recorder.audit = None if recorder.unaudited else passes


def _is_unseen(call: _Call, recorder: Recorder, background_accounted_for: bool) -> bool:
    """Whether no hook has reported this copy to the host already."""
    if call.caller.kind == "third_party":
        return True
    return not (background_accounted_for if call.in_background else call.site in recorder.heard)


def _event(call: _Call, phase: Phase) -> Event:
    file, line = call.site or (None, None)
    operation = f"compiled code ({call.function} from {call.caller.library})"
    note = call.caller.kind == "routine"
    return Event("host_read", call.phase or phase, operation, file, line, note)


def _in_background() -> bool:
    """Whether this thread runs no Python except the audit's own callback."""
    ours = {__name__, driver.__name__}
    return all(frame.f_globals.get("__name__") in ours for frame, _ in walk_stack(sys._getframe()))


@once
def _self_test(backend: Backend) -> None:
    """Copy to the host on purpose, and raise `CannotAudit` unless CUPTI reports it."""
    called: dict[int, str] = {}
    trace = driver.Trace(called.__setitem__)
    with isolated(Recorder()), driver.tracing(trace):
        backend.fetch(backend.put(Leaf("x", np.ones(2, np.float32), "float32")))
    if called.keys().isdisjoint(trace.to_host):
        raise CannotAudit(
            trace.incomplete or "CUPTI did not report a copy that was made on purpose"
        )
