"""Letting functions such as `cupy.concatenate` take traced arrays, as NumPy's functions do."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import cupy

from gradharness.backends.tape import rules
from gradharness.backends.tape.libraries import Function, attribute, library_among
from gradharness.backends.tape.tracer import RULES, TAPE, plain
from gradharness.hooking.patching import SharedPatch, patched


def _patches() -> Iterator[AbstractContextManager[None]]:
    for name in _functions_with_rules():
        module, _, function = name.rpartition(".")
        owner = attribute(cupy, module) if module else cupy
        yield patched(owner, function, functools.partial(_dispatch, name))
    for method, name in {"__setitem__": "assignment", "dot": ".dot"}.items():
        yield patched(cupy.ndarray, method, functools.partial(_dispatch, name))
    yield patched(cupy, "get_array_module", _module_of_tracers)


dispatching = SharedPatch(_patches)


@functools.cache
def _functions_with_rules() -> list[str]:
    """Return the functions to patch. Ufuncs need no patch: they defer to a tracer themselves."""
    rules.load()
    modules = {"": cupy, "linalg.": cupy.linalg, "fft.": cupy.fft}
    return [
        prefix + name
        for prefix, module in modules.items()
        for name, member in vars(module).items()
        if prefix + name in RULES and not isinstance(member, type | cupy.ufunc)
    ]


def _dispatch(name: str, original: Function) -> Function:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        traced = library_among((args, tuple(kwargs.values()))) is TAPE
        return (TAPE.functions[name] if traced else original)(*args, **kwargs)

    return function


def _module_of_tracers(original: Function) -> Function:
    return lambda *arrays: original(*plain(arrays))
