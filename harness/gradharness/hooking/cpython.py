"""Every raw write into CPython's memory, for the hooks that no attribute can give.

All addresses come from `_word`, which first checks the interpreter's layout against what Python
itself reports. An interpreter that differs gets `GuardDisarmed`, and nothing is written.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from gradharness.core.errors import GuardDisarmed

Function: TypeAlias = Callable[..., Any]


class _Slot(NamedTuple):
    table: int  # the offset, in words, of the pointer to its table in `PyTypeObject`
    position: int  # within that table
    number: int  # its name in the stable ABI, for `PyType_GetSlot`


_WORD = ctypes.sizeof(ctypes.c_size_t)
_HEADER = object.__basicsize__ // _WORD
_OB_TYPE, _TP_FLAGS = _HEADER - 1, _HEADER + 19
_SQ_ITEM, _SQ_ASS_ITEM = _Slot(_HEADER + 11, 3, 44), _Slot(_HEADER + 11, 5, 39)
_BF_GETBUFFER = _Slot(_HEADER + 18, 0, 1)
_TPFLAGS_BASETYPE = 1 << 10


class Interception:
    """A context in which calls of `function`, by any name and thread, go to `wrap(original)`.

    Patching a module would miss a name imported earlier, and a hook on the function's kernel could
    not tell the user's call from the framework's. So the function's class is swapped for one with
    another `__call__`. It keeps its identity and hash, by which compilers recognise it.

    Reuse the object: entering it again is a single write.
    """

    def __init__(self, function: Function, wrap: Callable[[Function], Function]) -> None:
        self.function, self._own = function, type(function)
        self._ob_type = _word(id(function), _OB_TYPE)
        self._hooked = _subclass_for(function)
        self._hooked.__call__ = staticmethod(wrap(functools.partial(self._own.__call__, function)))

    def __enter__(self) -> None:
        self._ob_type.value = id(self._hooked)

    def __exit__(self, *_: object) -> None:
        self._ob_type.value = id(self._own)


def intercept_construction(cls: type, wrap: Callable[[Function], Function]) -> None:
    """Send every later call of `cls` to `wrap(original)`, which takes the class first.

    The metaclass is swapped, so `cls` itself, its instances and its subclasses stay as they are.
    """
    hooked = _subclass_for(cls)
    hooked.__call__ = wrap(type(cls).__call__)
    _word(id(cls), _OB_TYPE).value = id(hooked)


@functools.cache  # The cache also keeps the function alive, and so its address valid.
def _subclass_for(function: Function) -> Any:
    """Return a subclass of the function's type that adds no field, so the same memory fits both."""
    base = type(function)
    flags = ctypes.c_ulong.from_buffer(_word(id(base), _TP_FLAGS))
    final = ~flags.value & _TPFLAGS_BASETYPE
    # Every class has these two attributes of its own, which would hide the function's.
    labels = {name: getattr(function, name, None) for name in ("__module__", "__doc__")}
    flags.value |= final
    try:
        subclass = type(base.__name__, (base,), {"__slots__": (), **labels})
    finally:
        flags.value &= ~final
    sizes = ("__basicsize__", "__itemsize__", "__dictoffset__", "__weakrefoffset__")
    _require(all(getattr(subclass, name) == getattr(base, name) for name in sizes))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(subclass))  # An instance owns a reference to it.
    return subclass


def clear_sequence_slots(base: type) -> None:
    """Stop C code from taking `base` for a sequence, and its subclasses that inherit indexing.

    Assigning `__getitem__` or `__setitem__` fills these slots, and deleting it leaves them filled.
    """
    classes = [base]
    for cls in classes:
        classes += type.__subclasses__(cls)
        for name, slot in (("__getitem__", _SQ_ITEM), ("__setitem__", _SQ_ASS_ITEM)):
            if getattr(cls, name) is getattr(base, name):
                _slot_of(cls, slot).value = 0


@contextmanager
def without_buffer_protocol(cls: type) -> Iterator[None]:
    """Make `memoryview` refuse instances of `cls` inside, which sends NumPy to `__array__`.

    Before Python 3.12 no attribute stands for the protocol.
    """
    slot = _slot_of(cls, _BF_GETBUFFER)
    original, slot.value = slot.value, 0
    try:
        yield
    finally:
        slot.value = original


def _slot_of(cls: type, slot: _Slot) -> ctypes.c_size_t:
    """Return a slot of a heap type. Such a type holds its own tables; others may share theirs."""
    table = _word(id(cls), slot.table).value
    _require(0 < table - id(cls) < type.__basicsize__)
    return _word(table, slot.position)


def _word(address: int, offset: int) -> ctypes.c_size_t:
    _check_layout()
    return ctypes.c_size_t.from_address(address + offset * _WORD)


@functools.cache
def _check_layout() -> None:
    """Compare each offset with what Python reports for a probe class, reading only that class."""
    _require(sys.implementation.name == "cpython")  # Elsewhere an id is not an address.
    probe = type("Probe", (bytearray,), {})
    words = (ctypes.c_size_t * (type.__basicsize__ // _WORD)).from_address(id(probe))
    _require(words[_OB_TYPE] == id(type))
    _require(ctypes.c_ulong.from_buffer(words, _TP_FLAGS * _WORD).value == probe.__flags__)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    get_slot = signature(("PyType_GetSlot", ctypes.pythonapi))
    for slot in (_SQ_ITEM, _SQ_ASS_ITEM, _BF_GETBUFFER):
        index = (words[slot.table] - id(probe)) // _WORD + slot.position
        _require(0 <= index < len(words) and words[index] == get_slot(probe, slot.number))


def _require(holds: bool) -> None:
    if not holds:
        raise GuardDisarmed("this Python lays out its objects in a way that the guards do not know")
