"""The array of the simulated device: a NumPy array behind the interface of `cupy.ndarray`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

import numpy as np

from gradharness.backends.tape import operations
from gradharness.backends.tape.events import MIXED_DEVICES, report_indexing
from gradharness.backends.tape.libraries import LIBRARY_OF, Function, map_arrays
from gradharness.backends.tape.namespace import Operators, namespace_of, xp
from gradharness.backends.tape.operations import Operation, thread
from gradharness.backends.tape.tracer import TAPE, Tracer
from gradharness.core.names import GuardName

_watched = False
arrays_made = 0


@contextmanager
def watched() -> Iterator[None]:
    """Report the guard events of simulated arrays inside the block."""
    global _watched
    outer, _watched = _watched, True
    try:
        yield
    finally:
        _watched = outer


def report(check: GuardName, name: str, *, note: bool = False) -> None:
    if _watched:
        operations.report(check, name, note=note)


def _host_read(name: str, convert: Function) -> Function:
    def method(self: "SimArray", *args: Any, **kwargs: Any) -> Any:
        result = convert(self._values, *args, **kwargs)
        if self.size:
            report("host_read", name)
        return result

    return method


def _get(values: Any, stream: Any = None, order: Any = "C", out: Any = None, **_: Any) -> Any:
    if out is None:
        return values.copy(order)
    out[...] = values
    return out


def _view_property(name: str) -> property:
    def write(self: "SimArray", values: Any) -> None:
        getattr(self, name)[...] = values

    return property(lambda self: SimArray(getattr(self._values, name)), write)


def stands_in_for_a_kernel() -> bool:
    """Return whether SciPy is computing on the host, as it does only for an unknown library.

    For CuPy it has kernels, so neither copy would happen on a GPU.
    """
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
    return "scipy.special._support_alternative_backends" in modules


class SimArray(Operators):
    """A simulated device array. It does not subclass `ndarray`, which would allow unseen reads.

    library.py adds the methods that compute, and NumPy's dispatch protocols.
    """

    __slots__ = ("__weakref__", "_values")
    device = "sim"

    def __init__(self, values: Any) -> None:
        global arrays_made
        arrays_made += 1
        self._values = values

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    ndim = property(lambda self: self._values.ndim)
    size = property(lambda self: self._values.size)
    strides = property(lambda self: self._values.strides)
    itemsize = property(lambda self: self._values.itemsize)
    nbytes = property(lambda self: self._values.nbytes)
    flags = property(lambda self: self._values.flags)
    flat = property(lambda self: _Flat(self))
    T, mT, real, imag = map(_view_property, ("T", "mT", "real", "imag"))

    __bool__ = _host_read("bool()", bool)
    __int__ = _host_read("int()", int)
    __float__ = _host_read("float()", float)
    __complex__ = _host_read("complex()", complex)
    __repr__ = _host_read("repr()", repr)
    __str__ = _host_read("str()", str)
    __format__ = _host_read("format()", format)
    __bytes__ = _host_read("bytes()", bytes)
    __reduce__ = _host_read("pickling", lambda values: (SimArray, (values,)))
    get = _host_read("get()", _get)
    item = _host_read("item()", np.ndarray.item)
    tolist = _host_read("tolist()", np.ndarray.tolist)
    tobytes = _host_read("tobytes()", np.ndarray.tobytes)
    tofile = _host_read("tofile()", np.ndarray.tofile)

    def set(self, values: Any, stream: Any = None) -> None:
        if (values.dtype, values.shape) != (self.dtype, self.shape):
            raise TypeError("set takes a host array of the same dtype and shape")
        report("transfer", "set()")
        self._values[...] = values

    def to_device(self, device: Any, *, stream: Any = None) -> Any:
        return xp.asarray(self, device=device)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        report("host_read", "in")
        return unwrap(value) in self._values

    def __getitem__(self, key: Any) -> "SimArray":
        if not _watched and thread.counts is None:
            return SimArray(self._values[_host_key(key)])
        with Operation("indexing"):
            part = SimArray(self._values[_host_key(key)])
            if _watched:
                report_indexing(self.ndim, key, "indexing")
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, Tracer):
            TAPE.functions["assignment"](self, key, value)
            return
        with Operation("assignment"):
            self._values[_host_key(key)] = _assignable(key, value)
            if _watched:
                report_indexing(self.ndim, key, "assignment")

    def __copy__(self, memo: Any = None) -> "SimArray":
        return SimArray(self._values.copy())

    __deepcopy__ = __copy__

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return namespace_of(LIBRARY_OF[SimArray])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        if stands_in_for_a_kernel():
            return np.array(self._values, dtype)
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed: this array is on the "
            "simulated device. Use to_host(x) to copy it across on purpose"
        )


class _Flat:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return int(self._array.size)

    def __getitem__(self, key: Any) -> Any:
        return self._array.ravel()[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        flat = self._array.flatten()
        flat[key] = value
        self._array[...] = flat.reshape(self._array.shape)


def _host_key(key: Any) -> tuple[Any, ...]:
    parts = [_host_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    # With an ellipsis a single element is a 0-d view, as it is in CuPy.
    return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)


def _host_part(part: Any) -> Any:
    if isinstance(part, slice):
        ends = (part.start, part.stop, part.step)
        return slice(*[int(end) if isinstance(end, SimArray) else end for end in ends])
    return map_arrays(unwrap, SimArray, part)


def _assignable(key: Any, value: Any) -> Any:
    """Unwrap an assigned value. CuPy takes a host array only if the key has an index array."""
    if not isinstance(value, np.ndarray | list | tuple):
        return unwrap(value)
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, SimArray | np.ndarray | list) for part in parts):
        return unwrap(xp.asarray(value, device="sim"))
    if not isinstance(value, np.ndarray) or value.size != 1:
        raise ValueError(f"non-scalar numpy.ndarray cannot be used for fill: {MIXED_DEVICES}")
    return value


def unwrap(value: Any) -> Any:
    """Return the NumPy array behind each device array in `value`. Raise for a host array."""
    kind = type(value)
    if kind is SimArray:
        return value._values
    if kind is list or kind is tuple:
        return kind(map(unwrap, value))
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type <class 'numpy.ndarray'>: {MIXED_DEVICES}")
    return value
