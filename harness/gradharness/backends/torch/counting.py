"""Counting the operations that the user's code asks for, which are the same on every device.

What an operator or a built-in derivative does inside is not counted.
"""

from collections import Counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.backends.torch import _private
from gradharness.backends.torch.transforms import vjp
from gradharness.core.source_lines import Site, user_site
from gradharness.hooking.launches import Launches, launching

_RETURN_NO_TENSOR = {"__setitem__", "item", "tolist", "__float__", "__int__", "__bool__"}


class _FromPython(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Site | None] = Counter()
        self.busy = False

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.busy = True
        try:
            result = call(*args, **(kwargs or {}))
        finally:
            self.busy = False
        first = result[0] if isinstance(result, tuple | list) and result else result
        # Asking for a shape or a dtype is no work.
        if isinstance(first, torch.Tensor) or getattr(call, "__name__", "") in _RETURN_NO_TENSOR:
            self.counts[user_site()] += 1
        return result


class _FromCompiledCode(_private.TorchDispatchMode):  # type: ignore[misc]
    """Counts the operators that TorchScript or an extension calls, with no Python call."""

    supports_higher_order_operators = True

    def __init__(self, python: _FromPython) -> None:
        super().__init__()
        self._python = python

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping the compiler would import it.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._python.busy:
            self._python.counts[user_site()] += 1
        with _private.DisableTorchFunction():
            return op(*args, **(kwargs or {}))


def count_operations(f: FlatFunction, primals: Arrays) -> Counter[Site | None]:
    python = _FromPython()
    with python, launching(Launches(count=lambda: python.counts.update([user_site()]))):
        # Only forward: under a dispatch mode some derivatives, such as cumprod's, become loops.
        with _FromCompiledCode(python):
            outputs, pullback = vjp(f, primals)
        pullback([torch.ones_like(y) if y.requires_grad else None for y in outputs])
    return Counter(python.counts)
