"""Installing a backend's hooks, and proving that they work before anyone relies on them."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import numpy as np

from gradharness.backends.protocol import Backend
from gradharness.errors import GuardDisarmed
from gradharness.guards.recorder import Recorder, isolated
from gradharness.names import GUARDS, GuardName

_lock = threading.RLock()
_users: Counter[Backend] = Counter()
_installed: dict[Backend, ExitStack] = {}
_proved: ContextVar[set[Backend]] = ContextVar("proved")


@contextmanager
def armed(backend: Backend) -> Iterator[None]:
    """Hooks are process-wide, so the first user installs them and the last one removes them."""
    with _lock:
        if not _users[backend]:
            _installed[backend] = _install(backend)
        _users[backend] += 1
    try:
        yield
    finally:
        with _lock:
            _users[backend] -= 1
            if not _users[backend]:
                _installed.pop(backend).close()


@contextmanager
def proving_once() -> Iterator[None]:
    """Inside, hooks are tripped only the first time they go in: for many runs of the same code."""
    token = _proved.set(set())
    try:
        yield
    finally:
        _proved.reset(token)


def _install(backend: Backend) -> ExitStack:
    with ExitStack() as stack:
        if backend.device != "cpu":
            stack.enter_context(backend.hooks())
            proved = _proved.get(set())
            if backend not in proved and (silent := _silent_guards(backend)):
                raise GuardDisarmed(
                    f"the {' and '.join(silent)} guard of {backend.name} on {backend.device} did "
                    "not fire when tripped on purpose, so this release of the framework cannot be "
                    "guarded; the device 'cpu' runs the checks that need no guards"
                )
            proved.add(backend)
        return stack.pop_all()


def _silent_guards(backend: Backend) -> list[GuardName]:
    with isolated(Recorder()) as recorder:
        float(backend.xp.asarray(np.zeros(2, np.float32), device=backend.accelerator)[0])
    fired = {event.check for event in recorder.events}
    return [guard for guard in GUARDS if guard not in fired]
