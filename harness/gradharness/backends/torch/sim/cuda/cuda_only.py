"""Operators that only CUDA has a kernel for, or whose CUDA kernel does more than the CPU's."""

import functools
from typing import Any

import torch

from gradharness.backends.torch._private import operator
from gradharness.core.trees import Array
from gradharness.hooking.cpython import Function


def _dropout(x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    """Draw from the device's generator. The CPU kernel takes none, and would use the host's."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask


def _product(name: str, *args: Any, **kwargs: Any) -> Array:
    """A matrix product with `out_dtype`, which is the last argument."""
    *operands, dtype = args
    wide = torch.promote_types(dtype, torch.float32)
    return operator(name)(*(x.to(wide) for x in operands), **kwargs).to(dtype)


def _softmax(kernel: Function, x: Array, dim: int, half_to_float: bool) -> Array:
    return kernel(x.float() if half_to_float else x, dim, False)


def _softmax_backward(kernel: Function, g: Array, y: Array, dim: int, dtype: Any) -> Array:
    return kernel(g, y, dim, g.dtype).to(dtype)


# Each takes the operator's arguments.
KERNELS: dict[str, Function] = {
    "native_dropout": _dropout,
    "record_stream": lambda *_: None,
    "_efficientzerotensor": operator("zeros"),
    **{f"{n}.dtype": functools.partial(_product, n) for n in ("mm", "bmm", "addmm", "baddbmm")},
    **{
        f"_use_{library}_ctc_loss{overload}": lambda *_: False
        for library in ("cudnn", "miopen")
        for overload in ("", ".Tensor")
    },
}
# Each takes the CPU's kernel first.
WRAPPERS: dict[str, Function] = {
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _softmax_backward),
}
