"""The simulated device: NumPy's values under CuPy's rules."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradharness.backends.numpy import habits
from gradharness.backends.taped.accesses import report_indexing
from gradharness.names import GuardName
from gradharness.tape import operations
from gradharness.tape.libraries import Function, Library, each_array, library_among, standard
from gradharness.tape.namespace import namespace_of, numpy_name, xp
from gradharness.tape.operations import Operation, thread
from gradharness.tape.operators import Operators
from gradharness.tape.tracer import TAPE, Tracer

_watched = False


@contextmanager
def watched() -> Iterator[None]:
    global _watched
    _watched = True
    try:
        yield
    finally:
        _watched = False


def _report(check: GuardName, name: str, *, note: bool = False) -> None:
    if _watched:
        operations.report(check, name, note=note)


def _read(name: str, convert: Function) -> Function:
    def method(self: "SimArray", *args: Any, **kwargs: Any) -> Any:
        _report("host_read", name)
        return convert(self._values, *args, **kwargs)

    return method


class SimArray(Operators):
    """Not a subclass of `ndarray`, so that nothing can reach its values unseen."""

    __slots__ = ("_values",)
    device = "sim"

    def __init__(self, values: Any) -> None:
        self._values = values

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    ndim = property(lambda self: self._values.ndim)
    size = property(lambda self: self._values.size)
    strides = property(lambda self: self._values.strides)
    itemsize = property(lambda self: self._values.itemsize)
    nbytes = property(lambda self: self._values.nbytes)
    flags = property(lambda self: self._values.flags)
    T = property(lambda self: SimArray(self._values.T))
    mT = property(lambda self: SimArray(self._values.mT))
    real = property(
        lambda self: SimArray(self._values.real), lambda self, v: xp.copyto(self.real, v)
    )
    imag = property(
        lambda self: SimArray(self._values.imag), lambda self, v: xp.copyto(self.imag, v)
    )
    flat = property(lambda self: self.reshape(-1))

    __bool__ = _read("bool()", bool)
    __int__ = _read("int()", int)
    __float__ = _read("float()", float)
    __complex__ = _read("complex()", complex)
    __repr__ = _read("repr()", repr)
    __str__ = _read("str()", str)
    __format__ = _read("format()", format)
    __bytes__ = _read("bytes()", bytes)
    __reduce__ = _read("pickling", lambda values: (SimArray, (values,)))
    item = _read("item()", np.ndarray.item)
    tolist = _read("tolist()", np.ndarray.tolist)
    tobytes = _read("tobytes()", np.ndarray.tobytes)

    def get(self, *, order: Any = "C", out: Any = None) -> Any:
        _report("transfer", "get()")
        if out is None:
            return self._values.copy(order)
        out[...] = self._values
        return out

    def set(self, values: Any) -> None:
        _report("transfer", "set()")
        self._values[...] = values

    def to_device(self, device: Any, *, stream: Any = None) -> Any:
        return xp.asarray(self, device=device)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> "SimArray":
        return SimArray(self._values[self._key(key, "indexing")])

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, Tracer):
            TAPE.functions["assignment"](self, key, value)
            return
        if isinstance(value, np.ndarray | list | tuple):
            value = _assignable(key, value)
        self._values[self._key(key, "assignment")] = _unwrap(value)

    def _key(self, key: Any, name: str) -> tuple[Any, ...]:
        if _watched:
            report_indexing(self.shape, key, name)
        if thread.counts is not None:
            with Operation(name):
                pass
        parts = [_key_part(part) for part in (key if isinstance(key, tuple) else (key,))]
        # With an ellipsis a single element is a 0-d view, as it is in CuPy.
        return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)

    def __copy__(self, memo: Any = None) -> "SimArray":
        return SimArray(self._values.copy())

    __deepcopy__ = __copy__

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return namespace_of(SIM)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed: this array is on the "
            "simulated device. Use to_host(x) to copy it across on purpose"
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(arg, Tracer) for arg in (*args, *kwargs.get("out", ()))):
            return NotImplemented
        return _simulate(ufunc.__name__, getattr(ufunc, method))(*args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if Tracer in types:
            return NotImplemented
        return SIM.functions[numpy_name(function)](*args, **kwargs)


def _key_part(part: Any) -> Any:
    if isinstance(part, slice):
        ends = (part.start, part.stop, part.step)
        return slice(*[int(end) if isinstance(end, SimArray) else end for end in ends])
    return each_array(_unwrap, SimArray, part)


def _assignable(key: Any, value: Any) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, SimArray | np.ndarray | list) for part in parts):
        return SIM.functions["asarray"](value)
    if not isinstance(value, np.ndarray) or value.size != 1:
        raise ValueError("non-scalar numpy.ndarray cannot be used for fill: " + _MIXED)
    return value


_MIXED = "host and device arrays were mixed. Move one across with to_device or to_host"


def _unwrap(value: Any) -> Any:
    kind = type(value)
    if kind is SimArray:
        return value._values
    if kind is list or kind is tuple:
        return kind(map(_unwrap, value))
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type <class 'numpy.ndarray'>: {_MIXED}")
    return value


def _wrap(result: Any) -> Any:
    if isinstance(result, np.ndarray):
        return SimArray(result)
    if isinstance(result, np.generic):
        return SimArray(np.asarray(result))
    if isinstance(result, np.random.Generator | np.random.RandomState):
        return _Generator(result)
    return each_array(_wrap, np.ndarray | np.generic, result)


class _Generator:
    """A random generator whose draws are on the device."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Function:
        return _simulate(f"random.{name}", getattr(self._generator, name))


def _simulate(name: str, function: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return _wrap(function(*map(_unwrap, args)))
        result = function(*map(_unwrap, args), **{key: _unwrap(kwargs[key]) for key in kwargs})
        return kwargs["out"] if isinstance(kwargs.get("out"), SimArray) else _wrap(result)

    def run_with_habits(*args: Any, **kwargs: Any) -> Any:
        with Operation(name):
            if name in habits.UPLOADS:
                args = tuple(map(_uploaded, args))
                kwargs = {key: _uploaded(kwargs[key]) for key in kwargs}
            if name in habits.READS:
                _report("host_read", name)
            if name in habits.STATUS_READS:
                _report("host_read", name, note=True)
            return run(*args, **kwargs)

    return run_with_habits if name in habits.ALL else run


def _uploaded(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return each_array(_uploaded, np.ndarray, value)
    if value.ndim:
        _report("transfer", "an upload")
    return SimArray(value.copy())


def _convert(name: str, source: Any, *args: Any, **kwargs: Any) -> Any:
    """`asarray` and its kin, the ordinary way onto the device."""
    if isinstance(source, SimArray):
        values = standard(np, name)(source._values, *args, **kwargs)
        return source if values is source._values else SimArray(values)
    if library_among([source]) is SIM:
        return SimArray(standard(np, name)(_unwrap(source), *args, **kwargs))
    values = np.array(standard(np, name)(source, *args, **kwargs))
    if values.ndim and values.size:
        _report("transfer", name)
    return SimArray(values)


def _find(name: str) -> Function:
    if name == "asnumpy":
        return lambda x: x.get() if isinstance(x, SimArray) else np.asarray(x)
    if name in ("array", "asarray", "asanyarray", "ascontiguousarray"):
        return functools.partial(_convert, name)
    return _simulate(name, standard(np, name))


def _method(name: str) -> Function:
    run = _simulate(name, getattr(np.ndarray, name))

    def method(*args: Any, **kwargs: Any) -> Any:
        if library_among(args[1:]) is TAPE:
            return TAPE.functions[f".{name}"](*args, **kwargs)
        with Operation(name):
            return run(*args, **kwargs)

    return method


for _name in habits.METHODS:
    setattr(SimArray, _name, _method(_name))

SIM = Library("sim", 1, (SimArray,), _find, "sim")
