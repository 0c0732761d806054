"""Hooking a function itself, so that a name imported before the guard leads to the hook too.

A built-in function has no attribute to patch, and a hook on its kernel could not tell the user's
call from the framework's own. So the function's class is exchanged for one with another `__call__`.
It keeps its identity and its hash, by which compilers and tensor subclasses know it.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from gradharness.core.errors import GuardDisarmed

Function: TypeAlias = Callable[..., Any]

# Offsets, in bytes, within CPython's `PyObject` and `PyTypeObject`. Each is read, and held against
# what Python itself says is there, before it is written to.
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_OB_TYPE = object.__basicsize__ - _POINTER
_TP_FLAGS = object.__basicsize__ + 19 * _POINTER

_MAY_BE_SUBCLASSED = 1 << 10
_HOW_IT_IS_STORED = ("__basicsize__", "__itemsize__", "__dictoffset__", "__weakrefoffset__")


class Interception:
    """While entered, calls of `function`, by any name and in any thread, go to `wrap(original)`.

    One serves many guards: entering it again is a single write.
    """

    def __init__(self, function: Function, wrap: Callable[[Function], Function]) -> None:
        _require(sys.implementation.name == "cpython")  # Elsewhere an id is no address.
        self._own = type(function)
        self._class_of_function = ctypes.c_void_p.from_address(id(function) + _OB_TYPE)
        _require(self._class_of_function.value == id(self._own))
        self._hooked = _subclass_for(function)
        self._hooked.__call__ = staticmethod(wrap(functools.partial(self._own.__call__, function)))

    def __enter__(self) -> None:
        self._class_of_function.value = id(self._hooked)

    def __exit__(self, *_: object) -> None:
        self._class_of_function.value = id(self._own)


@functools.cache  # which also keeps the function, and so its address
def _subclass_for(function: Function) -> Any:
    """It adds no field, so the function's memory suits either class."""
    base = type(function)
    flags, before = ctypes.c_ulong.from_address(id(base) + _TP_FLAGS), base.__flags__
    _require(flags.value == before)
    # Every class has these two of its own, which would hide the function's.
    labels = {name: getattr(function, name, None) for name in ("__module__", "__doc__")}
    flags.value |= _MAY_BE_SUBCLASSED
    try:
        subclass = type(base.__name__, (base,), {"__slots__": (), **labels})
    finally:
        flags.value &= before | ~_MAY_BE_SUBCLASSED
    _require(all(getattr(subclass, name) == getattr(base, name) for name in _HOW_IT_IS_STORED))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(subclass))  # as an instance holds its class
    return subclass


def _require(holds: bool) -> None:
    if not holds:
        raise GuardDisarmed("this Python lays out its objects in a way that the guards do not know")
