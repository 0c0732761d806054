"""The guards' hooks on CuPy. Only this module uses CuPy's private names.

`cupy.ndarray` is a Python class, so it can be patched. Every read goes through its `get`, also from
compiled code, since that method is `cpdef`. Uploads go through `_core.array`, or a few methods.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from traceback import walk_stack
from types import FrameType
from typing import Any

import cupy
import numpy as np

from gradharness.backends.cupy import tracing
from gradharness.backends.tape.events import is_scalar_take_or_put, report_indexing
from gradharness.backends.tape.interop import compat_wrappers
from gradharness.backends.tape.libraries import HOST, Function, library_among, words
from gradharness.backends.tape.namespace import ARITHMETIC, UNARY
from gradharness.backends.tape.operations import Operation, current_site, report
from gradharness.core.names import GuardName
from gradharness.hooking.patching import patched, required
from gradharness.hooking.recorder import record

_LIBRARY = ("array_api_compat", "cupy", "cupyx", "numpy")
_WRAPPERS = (compat_wrappers(), tracing.__name__)  # Their frames do not name the user's call.
_CONVERTERS = cupy.asarray.__module__
_UPLOADING = words("_scatter_op choose compress put repeat set take")
# Compiled code leaves no frame, so each method is wrapped to show where the user's call begins.
_CALLABLE = {name for name in dir(cupy.ndarray) if callable(getattr(cupy.ndarray, name))}
_METHODS = {name for name in _CALLABLE if not name.startswith("_") and name != "get"} | _UPLOADING
_METHODS |= words(
    """__bool__ __bytes__ __complex__ __float__ __format__ __int__ __matmul__ __reduce__ __repr__
    __str__"""
)

# What the latest call has reported. The key is its entry frame itself, since an id can be reused.
_reported: dict[FrameType, set[GuardName]] = {}


@contextmanager
def watched() -> Iterator[None]:
    """Report CuPy's guard events inside the block."""
    array, flat = cupy.ndarray, cupy.flatiter
    hooks: list[tuple[Any, str, Function]] = [
        (array, "get", _watch_get),
        (required(cupy, "_core"), "array", _watch_upload),
        (array, "__getitem__", functools.partial(_watch_indexing, "indexing")),
        (array, "__setitem__", functools.partial(_watch_indexing, "assignment")),
        *((flat, name, _watch_flat) for name in ("__getitem__", "__setitem__", "__next__")),
        *((array, name, _watch_method) for name in _METHODS),
    ]
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(patched(*hook))
        array.__contains__ = _contains  # CuPy has none, so there is nothing to wrap.
        stack.callback(delattr, array, "__contains__")
        stack.callback(_reported.clear)
        yield


@contextmanager
def counted() -> Iterator[None]:
    """Count operators and methods on plain arrays too, which a hand-written rule may use."""
    names = [f"__{name}__" for name in (*ARITHMETIC, *UNARY, "getitem", "setitem")]
    names += [f"__{side}{name}__" for side in "ri" for name in ARITHMETIC]
    names += ["astype", "copy", "dot", "max", "mean", "min", "sum", "take"]
    names.remove("__imatmul__")  # CuPy has none, so `@=` goes through `__matmul__`.
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(patched(cupy.ndarray, name, _count))
        yield


def _count(original: Function) -> Function:
    def method(*args: Any, **kwargs: Any) -> Any:
        with Operation(original.__name__):
            return original(*args, **kwargs)

    return method


def _watch_method(original: Function) -> Function:
    name = original.__name__

    def method(*args: Any, **kwargs: Any) -> Any:
        if name in _UPLOADING and any(map(_is_host_array, (*args, *kwargs.values()))):
            _report("transfer", _entry_frame())
        # `cupy.take` only calls the method, so it counts as the user's call too.
        if is_scalar_take_or_put(name, *args, **kwargs) and _name(_entry_frame()) == name:
            record("scalar_index", name, site=current_site())
        return original(*args, **kwargs)

    return method


def _contains(array: Any, value: Any) -> bool:
    """Iterate as Python does for `in`, but under one entry frame, so that it is one event."""
    return any(item == value for item in array)


def _watch_get(original: Function) -> Function:
    def get(array: Any, *args: Any, **kwargs: Any) -> Any:
        entry = _entry_frame()
        if array.size:
            _report("transfer" if _name(entry).endswith("to_device") else "host_read", entry)
        return original(array, *args, **kwargs)

    return get


def _watch_upload(original: Function) -> Function:
    def array(source: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(source, *args, **kwargs)
        if result is not source and result.ndim and result.size and not _is_on_device(source):
            entry = _entry_frame()
            if _module(entry) == _CONVERTERS or _is_callers_host_array(source, entry):
                _report("transfer", entry)
        return result

    return array


def _watch_indexing(name: str, original: Function) -> Function:
    def indexing(array: Any, key: Any, *value: Any) -> Any:
        if (entry := _entry_frame()) is not sys._getframe():
            if any(_is_callers_host_array(part, entry) for part in _items(key)):
                _report("transfer", entry)
            return original(array, key, *value)
        with Operation(name):
            result = original(array, key, *value)
            report_indexing(array.ndim, key, name)
            if value and _is_host_array(value[0]):
                report("transfer", name)
        return result

    return indexing


def _watch_flat(original: Function) -> Function:
    def flat(iterator: Any, *key_and_value: Any) -> Any:
        result = original(iterator, *key_and_value)
        if _entry_frame() is sys._getframe():
            report_indexing(1, key_and_value[0] if key_and_value else 0, "flat")
        return result

    return flat


def _is_callers_host_array(value: Any, entry: FrameType) -> bool:
    """Whether this is a host array that the user passed, and not one that CuPy built itself."""
    if not _is_host_array(value):
        return False
    arguments = inspect.getargvalues(entry)
    given = [arguments.locals.get(name) for name in (*arguments.args, arguments.varargs or "")]
    return any(value is item for argument in given for item in (argument, *_items(argument)))


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else (value,)


def _is_on_device(source: Any) -> bool:
    library = library_among([source])
    return library is not HOST if library else hasattr(source, "__cuda_array_interface__")


def _is_host_array(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_host_array, value))
    if isinstance(value, np.ndarray):
        return bool(value.ndim and value.size)
    return isinstance(value, list) and bool(value) and not _is_on_device(value)


def _entry_frame() -> FrameType:
    """Return the outermost frame of the call into CuPy that has reached a hook."""
    entry = sys._getframe(1)
    for frame, _ in walk_stack(entry):
        module = _module(frame)
        if module in _WRAPPERS:
            continue
        if module != __name__ and module.partition(".")[0] not in _LIBRARY:
            break
        entry = frame
    return entry


def _report(check: GuardName, entry: FrameType) -> None:
    """Report an event once for each call, however many copies the call makes."""
    seen = _reported.get(entry)
    if seen is None:
        _reported.clear()
        seen = _reported[entry] = set()
    if check not in seen:
        seen.add(check)
        report(check, _name(entry), note=check == "host_read" and "linalg" in _module(entry))


def _name(entry: FrameType) -> str:
    name = entry.f_code.co_name
    if _module(entry) == __name__:
        name = entry.f_locals.get("name", name)
    return name.strip("_")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
