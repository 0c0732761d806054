"""Raising on the host for the values that a CUDA kernel asserts on.

Finite differences step over the edge of f's domain, as from a label of 1. The CPU's kernel raises
there, but a device-side assert would break the CUDA context for the rest of the process.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from gradharness.backends.torch import _private
from gradharness.backends.torch.overriding import override
from gradharness.hooking.cpython import Function
from gradharness.hooking.recorder import listeners

# For each operator: which arguments must lie between zero and what.
_RANGES = {
    "binary_cross_entropy": ((0, 1), 1.0),
    "bernoulli_.Tensor": ((1,), 1.0),
    "multinomial": ((0,), math.inf),
    "poisson": ((0,), math.inf),
}


@contextmanager
def raising_on_host(key: str = "CUDA") -> Iterator[None]:
    library = _private.dispatch_library("IMPL", "aten", "")
    try:
        for name in _RANGES:
            override(library, f"aten::{name}", key, partial(_if_in_range, name))
        yield
    finally:
        library.reset()


def _if_in_range(name: str, kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    positions, high = _RANGES[name]
    in_range = (((args[at] >= 0) & (args[at] <= high)).all() for at in positions)
    if not listeners() and not all(in_range):  # A guard would report these reads.
        raise RuntimeError(f"{name} takes values between 0 and {high:g}")
    return kernel(*args, **kwargs)
