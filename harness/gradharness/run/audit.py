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
from gradharness.hooking.cupti import callback as gate
from gradharness.hooking.cupti import driver
from gradharness.hooking.cupti import native_stack as native
from gradharness.hooking.recorder import Recorder, is_excused, isolated, listeners, scopes_entered


@dataclass(frozen=True)
class _Call:
    """A call to the driver that the user has not permitted, and that is not the harness's own."""

    function: str
    caller: native.Caller
    site: Site | None
    phase: Phase | None
    in_background: bool  # on a thread that runs no Python


@contextmanager
def audited(backend: Backend, recorder: Recorder, phase: Phase) -> Iterator[None]:
    """Fill in `recorder.audit`, or else say in `recorder.unaudited` why that cannot be done."""
    calls: dict[int, _Call] = {}

    def on_call(call_id: int, function: str) -> None:
        if not is_excused() and recorder in listeners():
            calls[call_id] = _Call(function, native.caller(), *backend.responsible(), _no_python())

    trace = driver.Trace(on_call)
    with ExitStack() as stack:
        try:
            _prove(backend)
            stack.enter_context(driver.tracing(trace))
        except driver.NoDriver as reason:
            recorder.unaudited = str(reason)
        recorder.heard.clear()
        scopes = scopes_entered()
        try:
            yield
        finally:
            stack.close()
            if not trace.complete:
                recorder.unaudited = "a profiler took CUPTI over"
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
    if call.caller.kind == "outsider":
        return True
    return not (background_accounted_for if call.in_background else call.site in recorder.heard)


def _event(call: _Call, phase: Phase) -> Event:
    file, line = call.site or (None, None)
    operation = f"compiled code ({call.function} from {call.caller.library})"
    note = call.caller.kind == "routine"
    return Event("host_read", call.phase or phase, operation, file, line, note)


def _no_python() -> bool:
    ours = {__name__, driver.__name__, gate.__name__}
    return all(frame.f_globals.get("__name__") in ours for frame, _ in walk_stack(sys._getframe()))


@once
def _prove(backend: Backend) -> None:
    """Read once on purpose: the silence of an audit that cannot see would prove nothing."""
    called: dict[int, str] = {}
    trace = driver.Trace(called.__setitem__)
    with isolated(Recorder()), driver.tracing(trace):
        backend.fetch(backend.put(Leaf("x", np.ones(2, np.float32), "float32")))
    if called.keys().isdisjoint(trace.to_host):
        raise driver.NoDriver("CUPTI did not report a copy that was made on purpose")
