"""Temporary replacement of attributes."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from gradharness.core.errors import GuardDisarmed

_ABSENT = object()


def required(owner: Any, name: str) -> Any:
    """Return `owner.name`, or raise `GuardDisarmed` if this release of a framework lacks it."""
    if (value := getattr(owner, name, _ABSENT)) is _ABSENT:
        label = getattr(owner, "__name__", type(owner).__name__)
        raise GuardDisarmed(f"{label}.{name}, which gradharness relies on, does not exist")
    return value


@contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Set `owner.name`, which must exist, to `wrap(original)` inside the block.

    An inherited attribute is inherited again afterwards.
    """
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, wrap(required(owner, name)))
    try:
        yield
    finally:
        if own is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


class SharedPatch:
    """Process-wide patches, applied by the first user to enter and removed by the last to exit."""

    def __init__(self, patches: Callable[[], Iterable[AbstractContextManager[object]]]) -> None:
        self._patches = patches
        self._lock = threading.RLock()
        self._users = 0
        self._applied = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                with ExitStack() as stack:
                    for patch in self._patches():
                        stack.enter_context(patch)
                    self._applied = stack.pop_all()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._applied.close()
