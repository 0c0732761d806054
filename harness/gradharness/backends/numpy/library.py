"""The functions and methods of the simulated device: NumPy's, behaving as CuPy's do."""

import functools
from typing import Any

import numpy as np

from gradharness.backends.numpy import cupy_behaviour
from gradharness.backends.numpy.array import SimArray, report, stands_in_for_a_kernel, unwrap
from gradharness.backends.tape.events import MIXED_DEVICES, is_scalar_take_or_put, unstack
from gradharness.backends.tape.libraries import (
    Function,
    Library,
    library_among,
    map_arrays,
    standard,
)
from gradharness.backends.tape.namespace import numpy_name, xp
from gradharness.backends.tape.operations import Operation
from gradharness.backends.tape.tracer import TAPE


def _wrap(result: Any) -> Any:
    """Put the arrays and NumPy scalars in a result on the simulated device."""
    if isinstance(result, np.ndarray | np.generic):
        return SimArray(np.asanyarray(result))
    if isinstance(result, np.random.Generator | np.random.RandomState):
        return _Generator(result)
    return map_arrays(_wrap, np.ndarray | np.generic, result)


class _Generator:
    """A random generator whose draws are on the device."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Function:
        return _simulate(f"random.{name}", getattr(self._generator, name))


def _simulate(name: str, function: Function) -> Function:
    """Return the simulated device's version of a NumPy function."""
    is_ufunc, is_special = isinstance(function, np.ufunc), cupy_behaviour.is_special(name)
    must_be_arrays = cupy_behaviour.ARRAY_ARGUMENTS.get(name, 0)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return _wrap(function(*map(unwrap, args)))
        result = function(*map(unwrap, args), **{key: unwrap(kwargs[key]) for key in kwargs})
        return kwargs["out"] if isinstance(kwargs.get("out"), SimArray) else _wrap(result)

    def checked(*args: Any, **kwargs: Any) -> Any:
        for arg in args if is_ufunc else ():
            if isinstance(arg, list | tuple):
                raise TypeError(f"Unsupported type {type(arg)}: {MIXED_DEVICES}")
        for arg in args[:must_be_arrays]:
            if not isinstance(arg, SimArray | np.ndarray):
                kind = type(arg).__name__
                raise TypeError(f"as in CuPy, {name} takes an array, and not a {kind}")
        return _run_like_cupy(name, run, *args, **kwargs) if is_special else run(*args, **kwargs)

    return checked


def _run_like_cupy(name: str, run: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call `run` with the uploads, reads and refusals that `cupy_behaviour` lists for it."""
    with Operation(name):
        reads = cupy_behaviour.reads(name, args, kwargs)
        if name in cupy_behaviour.UPLOADS:
            args, kwargs = _upload(args), {key: _upload(kwargs[key]) for key in kwargs}
        if name in cupy_behaviour.SIZE_ARGUMENTS:
            sizes = range(len(args))[cupy_behaviour.SIZE_ARGUMENTS[name]]
            args = tuple(_sizes(name, arg) if i in sizes else arg for i, arg in enumerate(args))
        if name in cupy_behaviour.CALLS_BACK:
            args = tuple(_on_the_device(arg) if callable(arg) else arg for arg in args)
        if args and is_scalar_take_or_put(name, *args, **kwargs):
            report("scalar_index", name)
        dtype = kwargs.pop("dtype", None) if name in cupy_behaviour.RANDOM_DTYPE else None
        result = run(*args, **kwargs)
        if reads:
            report("host_read", name, note=name.startswith("linalg."))
    if name in cupy_behaviour.GIVES_ARRAYS or name.startswith("random."):
        result = map_arrays(_scalar, int | float, result)
    return result if dtype is None else result.astype(dtype)


def _on_the_device(callback: Function) -> Function:
    return lambda *args, **kwargs: unwrap(callback(*_wrap(args), **kwargs))


def _sizes(name: str, sizes: Any) -> Any:
    if library_among([sizes]) is SIM:
        raise TypeError(f"{name} takes sizes as integers, and not as arrays on the device")
    return map_arrays(np.ndarray.tolist, np.ndarray, sizes)


def _scalar(number: float) -> SimArray:
    return SimArray(np.asarray(number))


def _upload(value: Any) -> Any:
    def upload(array: Any) -> SimArray:
        if array.ndim and array.size:
            report("transfer", "an upload")
        return SimArray(array.copy())

    if isinstance(value, tuple):
        return tuple(map(_upload, value))
    if isinstance(value, list) and library_among(value) is None:
        value = np.asarray(value, dtype=None if value else int)
    return map_arrays(upload, np.ndarray, value)


def _convert(name: str, source: Any, *args: Any, **kwargs: Any) -> Any:
    """Run `asarray` or a similar function, which uploads an array that is not on the device."""
    convert = standard(np, name)
    if library_among([source]) is SIM:
        if not _all_on_device(source):
            raise TypeError(
                f"{name} takes a list of device arrays or of numbers, not both: {MIXED_DEVICES}"
            )
        values = convert(held := unwrap(source), *args, **kwargs)
        return source if values is held else SimArray(values)
    values = np.array(convert(source, *args, **kwargs))
    if values.dtype.kind not in "biufc":
        raise ValueError(f"Unsupported dtype {values.dtype}")
    if values.ndim and values.size and not stands_in_for_a_kernel():
        report("transfer", name)
    return SimArray(values)


def _all_on_device(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return all(map(_all_on_device, source))
    return isinstance(source, SimArray)


def _find(name: str) -> Function:
    if name in cupy_behaviour.MISSING:
        raise AttributeError(f"CuPy has no {name}, and so neither has its simulated device")
    if name == "asnumpy":
        return lambda x, *args, **kwargs: (
            x.get(*args, **kwargs) if isinstance(x, SimArray) else np.asarray(x)
        )
    if name == "unstack":
        return unstack
    if name == "result_type":
        return lambda *args: np.result_type(*map_arrays(unwrap, SimArray, args))
    if name in ("array", "asarray", "asanyarray", "ascontiguousarray", "from_dlpack"):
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


def _array_ufunc(_: SimArray, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    if library_among((args, kwargs.get("out"))) is TAPE:
        return NotImplemented
    if method == "__call__":
        return _simulate(ufunc.__name__, ufunc)(*args, **kwargs)
    return _simulate(f"{ufunc.__name__}.{method}", getattr(ufunc, method))(*args, **kwargs)


def _array_function(_: SimArray, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    name = numpy_name(function)
    if name in cupy_behaviour.MISSING or any(issubclass(kind, TAPE.array_types) for kind in types):
        return NotImplemented
    return SIM.functions[name](*args, **kwargs)


_members = {name: _method(name) for name in cupy_behaviour.METHODS}
_members |= {"ptp": xp.ptp}  # CuPy has kept this method, and NumPy has not
_members |= {"__array_ufunc__": _array_ufunc, "__array_function__": _array_function}
for _name, _member in _members.items():
    setattr(SimArray, _name, _member)

SIM = Library("sim", 1, (SimArray,), _find, "sim")
