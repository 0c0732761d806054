"""The buffers that CUPTI writes its records into.

CUPTI asks for them and hands them back on any thread, while it holds its own lock. A callback in
Python waits there for the GIL, which is a deadlock if the thread that has the GIL calls the driver.
So the callbacks are in C, wherever there is a compiler.
"""

import ctypes
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol

from gradharness.hooking.cupti.compiler import compiled

BUFFER_BYTES = 1 << 18

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_Lend = ctypes.CFUNCTYPE(None, *map(ctypes.POINTER, (_POINTER, _SIZE, _SIZE)))
_Collect = ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_uint32, _POINTER, _SIZE, _SIZE)


class Buffers(Protocol):
    callbacks: tuple[Any, Any]  # for `cuptiActivityRegisterCallbacks`

    def filled(self) -> Iterator[tuple[int, int]]:
        """Each buffer's address and the bytes used, oldest first. It is gone at the next step."""


def make_buffers() -> Buffers:
    library = compiled("buffers.c", f"-DBUFFER_BYTES={BUFFER_BYTES}")
    return _InC(library) if library else _InPython()


class _InC:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._library.take.restype = _POINTER
        self.callbacks = _Lend(("lend", self._library)), _Collect(("collect", self._library))

    def filled(self) -> Iterator[tuple[int, int]]:
        used = _SIZE()
        while address := self._library.take(ctypes.byref(used)):
            yield address, used.value
            self._library.release(_POINTER(address))


class _InPython:
    def __init__(self) -> None:
        self._lent: dict[int, Any] = {}
        self._filled: deque[tuple[int, int]] = deque()
        self.callbacks = _Lend(self._lend), _Collect(self._collect)

    def filled(self) -> Iterator[tuple[int, int]]:
        while self._filled:
            address, used = self._filled.popleft()
            yield address, used
            del self._lent[address]

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = (ctypes.c_uint64 * (BUFFER_BYTES // 8))()
        self._lent[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), BUFFER_BYTES, 0

    def _collect(self, _context: int, _stream: int, address: int, _size: int, used: int) -> None:
        self._filled.append((address, used))
