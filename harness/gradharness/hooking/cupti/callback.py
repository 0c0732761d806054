"""The gate through which CUPTI's news of a driver call reaches Python.

After a callback, CUPTI reads its record of the subscriber again, with no lock. Unsubscribing frees
that record, so every thread must have left the callback first. A thread that still waits for the
GIL is inside too, and only C can count it.
"""

import ctypes
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from gradharness.hooking.cupti.compiler import compiled

Listener = Callable[[int, bytes], None]  # gets the id and the name of a call that is about to run

_PATIENCE = 10.0  # seconds; a finalizer can close the gate from inside it
_POLL_EVERY = 1e-4
_ENTER = 0


class _Call(ctypes.Structure):
    _fields_ = (
        ("site", ctypes.c_int),
        ("function", ctypes.c_char_p),
        ("unused", ctypes.c_void_p * 4),
        ("context_id", ctypes.c_uint32),
        ("scratch", ctypes.c_void_p),
        ("id", ctypes.c_uint32),
    )


_Listen = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_char_p)
_Callback = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(_Call)
)


class Gate(ABC):
    callback: Any  # for `cuptiSubscribe`

    def open(self) -> None:
        self._admit(True)

    def close(self) -> None:
        """Let no more threads in, and wait for those inside to leave."""
        self._admit(False)
        deadline = time.monotonic() + _PATIENCE
        while self._occupied() and time.monotonic() < deadline:
            time.sleep(_POLL_EVERY)

    @abstractmethod
    def _admit(self, admit: bool) -> None: ...

    @abstractmethod
    def _occupied(self) -> bool: ...


def make_gate(listener: Listener) -> Gate:
    library = compiled("callback.c")
    return _InC(library, listener) if library else _InPython(listener)


class _InC(Gate):
    def __init__(self, library: ctypes.CDLL, listener: Listener) -> None:
        self._library, self._listener = library, _Listen(listener)
        self.callback = _Callback(("called", library))

    def _admit(self, admit: bool) -> None:
        self._library.admit_to(self._listener if admit else None)

    def _occupied(self) -> bool:
        return bool(self._library.inside())


class _InPython(Gate):
    def __init__(self, listener: Listener) -> None:
        self._listener, self._admitting = listener, False
        self._inside: list[None] = []
        self.callback = _Callback(self._called)

    def _admit(self, admit: bool) -> None:
        self._admitting = admit
        if not admit:
            time.sleep(sys.getswitchinterval())  # a turn for the threads that wait for the GIL

    def _occupied(self) -> bool:
        return bool(self._inside)

    def _called(self, _user: int, _domain: int, _kind: int, call: Any) -> None:
        self._inside.append(None)
        try:
            if self._admitting and call.contents.site == _ENTER:
                self._listener(call.contents.id, call.contents.function)
        finally:
            self._inside.pop()
