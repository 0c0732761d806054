"""Turning the guards on: installing a backend's hooks, and proving that they fire."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import numpy as np

from gradharness.backends import using
from gradharness.backends.protocol import Backend, Canary
from gradharness.core.errors import GuardDisarmed
from gradharness.core.names import GUARDS, Phase
from gradharness.core.once import once
from gradharness.hooking.patching import SharedPatch
from gradharness.hooking.recorder import Recorder, isolated, listening
from gradharness.run.audit import audited

_proved: ContextVar[set[Backend]] = ContextVar("proved")


@once
def armed(backend: Backend) -> AbstractContextManager[None]:
    """Return the context in which the backend's hooks are installed and known to fire."""
    return SharedPatch(lambda: [_installed(backend)])


@contextmanager
def proving_once() -> Iterator[None]:
    """Trip the guards only the first time that they are installed inside, to speed up fuzzing."""
    token = _proved.set(set())
    try:
        yield
    finally:
        _proved.reset(token)


@contextmanager
def _installed(backend: Backend) -> Iterator[None]:
    if backend.device == "cpu":
        _trip_canaries_once(backend)
        yield
        return
    with backend.hooks():
        if backend not in (proved := _proved.get(set())):
            _trip_guards(backend)
            proved.add(backend)
        _trip_canaries_once(backend)
        yield


def trip_canaries(backend: Backend) -> None:
    """Trip each family of the installed hooks, and raise `GuardDisarmed` if one stays silent."""
    for canary in backend.canaries():
        if not canary.fired(_recorded(backend, canary)):
            raise GuardDisarmed(_silent(backend, f"the hooks on {canary.hooks}"))


_trip_canaries_once = once(trip_canaries)


def _trip_guards(backend: Backend) -> None:
    """Trip the three guards with one expression, which is cheap enough for every installation."""

    def trip() -> None:
        float(backend.xp.asarray(np.zeros(2, np.float32), device=backend.accelerator)[0])

    fired = {event.check for event in _recorded(backend, Canary("arrays", trip, bool)).events}
    if silent := [guard for guard in GUARDS if guard not in fired]:
        raise GuardDisarmed(_silent(backend, f"the {' and '.join(silent)} guard"))


def _recorded(backend: Backend, canary: Canary) -> Recorder:
    with backend.default_mode(), isolated(Recorder()) as recorder:
        try:
            canary.trip()
        except Exception as error:
            raise GuardDisarmed(
                f"the hooks on {canary.hooks} of {backend.name} on {backend.device} raised "
                f"{type(error).__name__}: {error}"
            ) from error
    return recorder


def _silent(backend: Backend, hooks: str) -> str:
    return (
        f"{hooks} of {backend.name} on {backend.device} did not fire when tripped on purpose, so "
        "this release of the framework cannot be checked"
    )


@contextmanager
def watching(backend: Backend, recorder: Recorder) -> Iterator[None]:
    """Turn the guards on, and give their events to `recorder`."""
    with using(backend), armed(backend), listening(recorder):
        yield


@contextmanager
def one_pass(backend: Backend, recorder: Recorder, phase: Phase) -> Iterator[None]:
    """Mark one pass of the user's code inside `watching`, and audit it on a real GPU."""
    recorder.phase = phase
    with audited(backend, recorder, phase) if backend.device == "cuda" else nullcontext():
        yield
