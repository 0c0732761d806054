"""Hooks on the functions whose purpose is to wait for the device."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch.hooks.origins import current_phase
from gradharness.hooking.builtin_types import patched_builtin
from gradharness.hooking.cpython import Function
from gradharness.hooking.patching import patched
from gradharness.hooking.recorder import quiet, record_wait


def are_possible() -> bool:
    return bool(torch.cuda.is_available())


def patches() -> Iterator[AbstractContextManager[None]]:
    if not are_possible():
        return
    for name in _private.SYNCHRONIZERS:
        yield patched(_private.BINDINGS, name, _waiting)
    for cls in (torch.cuda.Stream, torch.cuda.Event):
        yield patched(cls, "synchronize", _waiting)
    for cls in (torch.Stream, torch.Event):
        yield patched_builtin(cls, "synchronize", _waiting)


def _waiting(synchronize: Function) -> Function:
    @functools.wraps(synchronize)
    @_private.untraced
    def run(*args: Any) -> Any:
        record_wait("synchronize()", phase=current_phase())
        with quiet():
            return synchronize(*args)

    return run
