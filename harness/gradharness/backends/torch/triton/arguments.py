"""A kernel and its arguments, in the forms that Triton takes them."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import triton

from gradharness.backends.torch.triton import _private
from gradharness.core.trees import Array


def tensors_in(value: object) -> Iterator[Array]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, triton.TensorWrapper | _private.TensorDescriptor):
        yield value.base


def name_of(kernel: Any) -> str:
    """Return the name of a kernel, under however many autotuners and heuristics."""
    return name_of(kernel.fn) if hasattr(kernel, "fn") else str(kernel.__name__)


def as_jit_function(kernel: Any) -> Any:
    """Return the kernel as it would be had it been defined without TRITON_INTERPRET."""
    return kernel if isinstance(kernel, _private.JITFunction) else _defined_anew(kernel)


@functools.lru_cache(maxsize=1024)
def _defined_anew(kernel: Any) -> Any:
    return _private.JITFunction(kernel.fn, **kernel.kwargs)
