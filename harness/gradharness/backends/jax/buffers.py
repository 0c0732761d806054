"""Withdrawing the buffer protocol, through which NumPy would read a simulated array unseen.

A GPU's array has no buffer to offer either, which sends NumPy to `__array__`. Before Python 3.12
no attribute stands for the protocol, so the type's own slot is cleared.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_GETBUFFER = 1  # Py_bf_getbuffer, in the stable ABI
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


@contextmanager
def without_buffer_protocol(heap_type: type) -> Iterator[None]:
    function = _get_slot(heap_type, _GETBUFFER)
    if function is None:
        yield
        return
    # A heap type holds its slots itself, at offsets that vary with the release.
    size = type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
    words = (ctypes.c_void_p * size).from_address(id(heap_type))
    slot = list(words).index(function)
    words[slot] = None
    try:
        yield
    finally:
        words[slot] = function
