"""Everything that has to be in place for code to be watched."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from gradharness.backends import using
from gradharness.backends.protocol import Backend
from gradharness.core.names import Phase
from gradharness.hooking.recorder import Recorder, listening
from gradharness.run.arming import armed
from gradharness.run.audit import audited


@contextmanager
def watching(backend: Backend, recorder: Recorder) -> Iterator[None]:
    with using(backend), armed(backend), listening(recorder):
        yield


@contextmanager
def one_pass(backend: Backend, recorder: Recorder, phase: Phase) -> Iterator[None]:
    """The stretch of a watched run in which the user's code runs."""
    recorder.phase = phase
    with audited(backend, recorder, phase) if backend.device == "cuda" else nullcontext():
        yield
