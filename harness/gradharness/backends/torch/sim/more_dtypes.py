"""Operators whose CUDA kernel takes other dtypes than the CPU's: they are widened, or refused.

The list comes from the dtypes that torch's operator samples declare for each device.
"""

import functools
from typing import Any

import torch

from gradharness.backends.torch import _private
from gradharness.core.trees import Array
from gradharness.hooking.cpython import Function

_HALF = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_COMPLEX_HALF = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _widening(wider: dict[Any, Any], kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = {x.dtype for x in args if isinstance(x, torch.Tensor)} & wider.keys()
    if not given:
        return kernel(*args, **kwargs)
    # One dtype may have to come back as the other kind, real for complex or complex for real.
    narrower = {wide: narrow for narrow, wide in wider.items()} | {wider[d]: d for d in given}
    return _cast(narrower, kernel(*_cast(wider, args), **kwargs))


def _cast(dtypes: dict[Any, Any], tree: Any) -> Any:
    def cast(x: Array) -> Array:
        return x.to(dtypes.get(x.dtype, x.dtype))

    return _private.tree_map_only(torch.Tensor, cast, tree)


def _fft(kernel: Function, x: Array, dims: list[int], normalization: int, last: int) -> Array:
    if x.dtype in _COMPLEX_HALF:
        sizes = [x.shape[dim] for dim in dims]
        if not isinstance(last, bool):  # the length of a real result
            sizes[-1] = last
        if any(size & size - 1 for size in sizes):
            raise RuntimeError(
                "cuFFT only supports dimensions whose sizes are powers of two when computing in "
                f"half precision, but got a signal size of {sizes}"
            )
    return _widening(_COMPLEX_HALF, kernel, x, dims, normalization, last)


def _refusing_half(name: str, kernel: Function, /, *args: Any) -> Array:
    if all(x.dtype in _HALF for x in args if isinstance(x, torch.Tensor)):
        raise NotImplementedError(f"{name} is not implemented for {args[0].dtype} on CUDA")
    return kernel(*args)


def _histc(kernel: Function, /, *args: Any) -> Array:
    widened = functools.partial(_widening, dict.fromkeys(_INTEGERS, torch.float64), kernel)
    return _refusing_half("histc", widened, *args)


# Each takes the CPU's kernel, and then the operator's arguments.
MORE_DTYPES: dict[str, Function] = {
    **dict.fromkeys(
        (
            *("avg_pool3d", "avg_pool3d_backward", "round.decimals", "polygamma"),
            *("multi_margin_loss", "multi_margin_loss_backward"),
            *("multilabel_margin_loss_forward", "multilabel_margin_loss_backward"),
            *("_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward"),
            *("_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward"),
        ),
        functools.partial(_widening, _HALF),
    ),
    **dict.fromkeys(("_fft_r2c", "_fft_c2r", "_fft_c2c"), _fft),
    "histc": _histc,
    **{
        name: functools.partial(_refusing_half, name)
        for name in ("igamma", "igammac", *(["angle"] if torch.__version__ < "2.14" else []))
    },
}
