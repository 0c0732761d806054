"""Temporary replacement of an attribute of a type that is written in C."""

import ctypes
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gradharness.hooking.patching import required


@contextmanager
def patched_builtin(cls: type, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Like `patched`, for a type that refuses `setattr`. It does not reach special methods."""
    original = required(cls, name)
    (attributes,) = gc.get_referents(vars(cls))  # the dictionary behind the read-only view

    def assign(value: Any) -> None:
        attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))

    assign(wrap(original))
    try:
        yield
    finally:
        assign(original)
