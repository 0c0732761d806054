"""Standing in front of the device's kernels for the operators that copy across."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradharness.backends.torch import sim
from gradharness.backends.torch.hooks.crossings import RULES, Rule
from gradharness.backends.torch.hooks.events import report_crossing
from gradharness.backends.torch.untraced import untraced
from gradharness.hooking.recorder import quiet

_kernel_for = torch._C._dispatch_get_computed_kernel_for_dispatch_key
_COMPOSITE = "CompositeImplicitAutograd"
_WRAPPED = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@contextmanager
def simulated() -> Iterator[None]:
    sim.Kernel.interposed = {name: functools.partial(_run, rule) for name, rule in RULES.items()}
    try:
        yield
    finally:
        sim.Kernel.interposed = {}


@contextmanager
def overriding(key: str) -> Iterator[None]:
    # Beneath `torch.library`, whose bookkeeping would double the cost of entering a guard.
    library = torch._C._dispatch_library("IMPL", "aten", "")
    dispatch_key = getattr(torch._C.DispatchKey, key)
    try:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
            for name, tensors in _overridable():
                original = _kernel_for(f"aten::{name}", dispatch_key)
                library.impl(name, dispatch_key, _override(RULES[name], original, tensors), True)
        yield
    finally:
        library.reset()


@functools.cache
def _overridable() -> list[tuple[str, set[int]]]:
    """Each with the positions of its tensors. A composite is made of operators that are watched."""
    found = []
    for name in RULES:
        if not torch._C._dispatch_has_kernel(f"aten::{name}"):
            continue  # This release has dropped the operator.
        qualified, _, overload = f"aten::{name}".partition(".")
        arguments = torch._C._get_schema(qualified, overload).arguments
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", _COMPOSITE):
            found.append((name, {i for i, a in enumerate(arguments) if str(a.type) == "Tensor"}))
    return found


def _override(rule: Rule, original: Any, tensors: set[int]) -> Callable[..., Any]:
    @untraced
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A number that torch had wrapped in a tensor reaches Python bare.
        wrapped = [
            torch.scalar_tensor(value, dtype=_WRAPPED[type(value)], device="cpu")
            if position in tensors and type(value) in _WRAPPED
            else value
            for position, value in enumerate(args)
        ]
        with torch._C.DisableTorchFunction():
            return _run(rule, functools.partial(original.call_boxed, keys), *wrapped, **kwargs)

    return kernel


def _run(rule: Rule, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    crossings = list(rule(*args, **kwargs))
    if not crossings:
        return kernel(*args, **kwargs)
    with quiet():
        result = kernel(*args, **kwargs)
    for check, operation, note in crossings:
        report_crossing(check, operation, note=note)
    return result
