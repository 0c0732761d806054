"""Standing in front of the device's kernels for the operators that copy across."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from gradharness.backends.torch import sim
from gradharness.backends.torch.hooks.crossings import RULES, Rule
from gradharness.backends.torch.hooks.events import report
from gradharness.guards.recorder import quiet


def watched(device: Any) -> AbstractContextManager[None]:
    return _inside_simulation() if device == sim.DEVICE else overriding(device.type.upper())


@contextmanager
def _inside_simulation() -> Iterator[None]:
    sim.Kernel.interposed = {name: functools.partial(_run, rule) for name, rule in RULES.items()}
    try:
        yield
    finally:
        sim.Kernel.interposed = {}


@contextmanager
def overriding(key: str) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
            for name, rule in RULES.items():
                original = torch.library.get_kernel(f"aten::{name}", key)
                library.impl(name, _override(rule, original), key, with_keyset=True)
        yield
    finally:
        library._destroy()


def _override(rule: Rule, original: Any) -> Callable[..., Any]:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A number that torch had wrapped in a tensor arrives bare, and must be wrapped again.
        if rule is RULES["copy_"] and not isinstance(args[1], torch.Tensor):
            return args[0].fill_(args[1])
        with torch._C.DisableTorchFunction():
            return _run(rule, functools.partial(original.call_boxed, keys), *args, **kwargs)

    return kernel


def _run(rule: Rule, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    crossings = list(rule(*args, **kwargs))
    if not crossings:
        return kernel(*args, **kwargs)
    with quiet():
        result = kernel(*args, **kwargs)
    for check, operation, note in crossings:
        report(check, operation, note=note)
    return result
