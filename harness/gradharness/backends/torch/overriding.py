"""Putting a Python function in front of an operator's kernel."""

import functools
import warnings
from typing import Any

import torch

from gradharness.backends.torch import _private
from gradharness.hooking.cpython import Function

_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.double, complex: torch.cdouble}


def override(library: Any, name: str, key: str, hook: Function) -> None:
    """Send calls of an operator to `hook`, which takes the present kernel and then the arguments.

    It lasts as long as `library`. That is not `torch.library`'s, whose bookkeeping would double the
    cost of entering a guard.
    """
    dispatch_key = getattr(_private.DispatchKey, key)
    original = _private.kernel_for(name, dispatch_key)

    @_private.untraced
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A number that torch had wrapped in a tensor reaches Python unwrapped.
        tensors = _tensor_positions(name)
        wrapped = [
            torch.scalar_tensor(value, dtype=_SCALAR_DTYPES[type(value)], device="cpu")
            if position in tensors and type(value) in _SCALAR_DTYPES
            else value
            for position, value in enumerate(args)
        ]
        with _private.DisableTorchFunction():
            return hook(functools.partial(original.call_boxed, keys), *wrapped, **kwargs)

    with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
        library.impl(name, dispatch_key, kernel, True)


@functools.cache
def _tensor_positions(name: str) -> set[int]:
    arguments = _private.schema_named(name).arguments
    return {i for i, argument in enumerate(arguments) if str(argument.type) == "Tensor"}
