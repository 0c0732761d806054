"""Opening a test's closure, so that the arrays in it go to the device with the arguments.

A test written for the host says `lambda x: f(x, weight)`. On a GPU it would have made `weight`
there, so leaving it behind would fail the test for a fault that the library does not have.
"""

import copy
import inspect
import sys
import types
from collections.abc import Callable, Collection
from traceback import walk_stack
from typing import Any

from gradharness.backends.protocol import Backend
from gradharness.core.source_lines import is_users
from gradharness.core.trees import flatten


class _Closure:
    """A function whose variables are attributes, which makes it a container of their arrays."""

    def __init__(self, function: types.FunctionType, variables: dict[str, Any]) -> None:
        vars(self).update(variables, __wrapped__=function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        variables = {name: _unpacked(value) for name, value in vars(self).items()}
        function = variables.pop("__wrapped__")
        cells = tuple(
            types.CellType(variables.pop(name)) if name in variables else cell
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            )
        )
        scope = function.__globals__ | variables if variables else function.__globals__
        again = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
        again.__kwdefaults__ = function.__kwdefaults__
        return again(*args, **kwargs)


class _TestAttributes:
    """The arrays of a `unittest.TestCase`, without the runner that hangs from it."""

    def __init__(self, test: object, variables: dict[str, Any]) -> None:
        vars(self).update(variables, __wrapped__=lambda: test)


def _unpacked(value: Any) -> Any:
    if not isinstance(value, _TestAttributes):
        return value
    variables = dict(vars(value))
    test = copy.copy(variables.pop("__wrapped__")())
    vars(test).update(variables)
    return test


def opened(f: Callable[..., Any], backend: Backend, *, handles: bool = False) -> Callable[..., Any]:
    """Return f as a container of what it closes over, if a file on the stack defines it.

    With `handles`, a variable that names the host then names the device.
    """
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    files = {f.f_code.co_filename for f in frames if is_users(f.f_globals.get("__name__"))}
    changed: Callable[..., Any] = _opened(f, backend, files, handles, ())
    return changed


def on_device(value: Any, backend: Backend) -> Any:
    """Return the device's handle in place of torch's for the host, and anything else as it is."""
    is_handle = (type(value).__module__, type(value).__name__) == ("torch", "device")
    return backend.accelerator if is_handle and value.type == "cpu" else value


def _opened(
    value: Any, backend: Backend, files: Collection[str], handles: bool, outer: tuple[Any, ...]
) -> Any:
    def moving(variables: dict[str, Any]) -> dict[str, Any]:
        inner = {
            k: _opened(v, backend, files, handles, (*outer, value)) for k, v in variables.items()
        }
        return {
            k: v for k, v in inner.items() if v is not variables[k] or _holds_arrays(v, backend)
        }

    if any(value is other for other in outer):
        return value
    if isinstance(value, types.FunctionType) and value.__code__.co_filename in files:
        variables = moving(_variables(value))
        return _Closure(value, variables) if variables else value
    if _is_test_case(value):
        variables = moving({k: v for k, v in vars(value).items() if not k.startswith("_")})
        return _TestAttributes(value, variables) if variables else value
    return on_device(value, backend) if handles else value


def _variables(function: types.FunctionType) -> dict[str, Any]:
    try:
        closure = inspect.getclosurevars(function)
    except ValueError:  # A variable is not bound yet.
        return {}
    return {**closure.globals, **closure.nonlocals}


def _is_test_case(value: object) -> bool:
    return any(cls.__module__ == "unittest.case" for cls in type(value).__mro__)


def _holds_arrays(value: Any, backend: Backend) -> bool:
    if _is_test_case(value) or str(type(value).__module__).startswith(("_pytest", "logging")):
        return False
    # Under JAX a NumPy array is a constant, which code may need while it is traced.
    arrays = flatten(value, backend).arrays
    return any(type(array).__module__ != "numpy" for array in arrays)
