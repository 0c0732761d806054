"""Undo what a bug's code does to imported libraries, which later cases go on using."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any, TypeVar

from gradharness.backends import created
from gradharness.core.names import BACKENDS
from gradharness.core.source_lines import is_users

T = TypeVar("T")
_ABSENT = object()


@contextmanager
def patches_undone(patch: Callable[[], T]) -> Iterator[T]:
    """Yield `patch()`, and on exit restore the attributes that it rebound."""
    before = [(owner, users, dict(_attributes(owner))) for owner, users in _patchable()]
    changes: list[tuple[Any, str, Any]] = []
    try:
        try:
            made = patch()
        finally:
            changes += [change for entry in before for change in _changes(*entry)]
        if changes:
            _forget_traces()
        yield made
    finally:
        for owner, name, old in changes:
            if not isinstance(owner, type):
                _attributes(owner)[name] = old
            elif old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)
        if changes:
            _forget_traces()


def _forget_traces() -> None:
    """Clear the jit caches, which would go on running the code that they were traced with."""
    for backend in (backend for name in BACKENDS for backend in created(name)):
        backend.forget_traces()


def _patchable() -> Iterator[tuple[Any, bool]]:
    """Yield (object, is the user's) for each module, and each class or rule in a user's module."""
    for name, module in sys.modules.copy().items():
        yield module, is_users(name)
        if is_users(name):
            for value in list(_attributes(module).values()):
                if callable(value) and type(value) is not FunctionType:
                    yield value, True


def _changes(owner: Any, users: bool, before: dict[str, Any]) -> Iterator[tuple[Any, str, Any]]:
    for name, new in list(_attributes(owner).items()):
        old = before.get(name, _ABSENT)
        if old is new:
            continue
        if old is _ABSENT:
            # In a class it may override what is inherited; elsewhere it is an import or a cache.
            patched = isinstance(owner, type) and (callable(new) or isinstance(new, classmethod))
        else:
            patched = users or callable(old)  # A framework's other globals are its own state.
        if patched:
            yield owner, name, old


def _attributes(owner: Any) -> Any:
    """Return `__dict__` without calling `__getattr__`, which in a lazy proxy would load things."""
    with suppress(AttributeError):
        return object.__getattribute__(owner, "__dict__")
    return {}
