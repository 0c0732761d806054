"""Triton's typing of each operation, with the reductions that it would compile, and in float64."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from gradharness.backends.torch.triton import _private
from gradharness.backends.torch.triton._private import Handle
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.hooking.widening import replace_dtype

Blocks = Sequence[HostArray]

_NARROW = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


class Divergent(ValueError):
    """A branch on a block, whose lanes could go different ways."""


class Semantic(_private.TritonSemantic):  # type: ignore[misc]
    def __init__(self, builder: Any, callee: Callable[[Any], Callable[..., Any]]) -> None:
        super().__init__(builder)
        self._callee = callee

    def reduction(self, inputs: Sequence[Any], axis: int | None, region: Any) -> tuple[Any, ...]:
        """Combine neighbours, level by level. A GPU adds in a tree too, which shows in 16 bits."""
        combine = self._combiner(region, inputs)
        blocks = [x.handle.data for x in inputs]
        blocks = [x.ravel() if axis is None else np.moveaxis(x, axis, 0) for x in blocks]
        while len(blocks[0]) > 1:
            blocks = combine([x[::2] for x in blocks], [x[1::2] for x in blocks])
        return tuple(_tensor(x[0, ...], y.dtype) for x, y in zip(blocks, inputs, strict=True))

    def associative_scan(
        self, inputs: Sequence[Any], axis: int, region: Any, reverse: bool
    ) -> tuple[Any, ...]:
        combine, order = self._combiner(region, inputs), slice(None, None, -1 if reverse else 1)
        blocks = [np.moveaxis(x.handle.data, axis, 0)[order] for x in inputs]
        for shift in 2 ** np.arange(len(blocks[0]).bit_length() - 1):
            combined = combine([np.roll(x, shift, 0) for x in blocks], blocks)
            pairs = zip(blocks, combined, strict=True)
            blocks = [np.concatenate([old[:shift], new[shift:]]) for old, new in pairs]
        results = (np.moveaxis(x[order], 0, axis) for x in blocks)
        return tuple(_tensor(x, y.dtype) for x, y in zip(results, inputs, strict=True))

    def _combiner(
        self, region: Any, inputs: Sequence[Any]
    ) -> Callable[[Blocks, Blocks], list[Any]]:
        function = _private.combiner_of(region)
        if name := _private.COMBINERS.get(getattr(function, "fn", None)):
            return lambda left, right: [getattr(np, name)(left[0], right[0])]

        def combine(left: Blocks, right: Blocks) -> list[Any]:
            pairs = zip([*left, *right], [*inputs, *inputs], strict=True)
            results = self.lanewise(function, [_tensor(x, y.dtype) for x, y in pairs])
            return [result.handle.data for result in results]

        return combine

    def lanewise(self, function: Any, blocks: Sequence[Any]) -> list[Any]:
        """Apply a function of scalars to blocks of one shape: at once, unless it branches."""
        shape = blocks[0].handle.data.shape

        def results(args: Sequence[Any]) -> list[Any]:
            returned = self._callee(function)(*args)
            return list(map(self.to_tensor, returned if type(returned) is tuple else [returned]))

        try:
            whole = results(blocks)
        except Divergent:
            lanes = [
                results([_tensor(x.handle.data[(*lane, ...)], x.dtype) for x in blocks])
                for lane in np.ndindex(shape)
            ]
            return [
                _tensor(np.reshape([x.handle.data for x in parts], shape), parts[0].dtype)
                for parts in zip(*lanes, strict=True)
            ]
        return [_tensor(np.broadcast_to(x.handle.data, shape), x.dtype) for x in whole]


def _tensor(values: HostArray, dtype: Any) -> Any:
    if values.ndim == 0:  # The interpreter holds a scalar as one element.
        return tl.tensor(Handle(values.reshape(1), dtype), dtype)
    return tl.tensor(Handle(values, dtype), tl.block_type(dtype, list(values.shape)))


def _widened(dtype: Any) -> Any:
    return tl.float64 if dtype.scalar.is_standard_floating() else dtype


def _replaced(dtype: Any) -> Any:
    """Widen a dtype that the kernel asked for, and report it if it is narrow."""
    if name := _NARROW.get(dtype.scalar.name):
        replace_dtype(name)
    return _widened(dtype)


class WidenedSemantic(Semantic):
    """Takes float16, bfloat16 and float32 to mean float64. An 8-bit float quantises, and stays."""

    def cast(self, input: Any, dst_ty: Any, fp_downcast_rounding: str | None = None) -> Any:
        if dst_ty.scalar.is_fp8():
            return super().cast(input, dst_ty, fp_downcast_rounding)
        return super().cast(input, _replaced(dst_ty))

    def scalar_constant(self, value: Any, dtype: Any) -> Any:
        return super().scalar_constant(value, _replaced(dtype))

    def bitcast(self, input: Any, dst_ty: Any) -> Any:
        if input.dtype.is_fp64() and dst_ty.scalar.primitive_bitwidth < 64:
            raise Unsupported("a kernel that works on a float's bits cannot run in float64")
        return super().bitcast(input, dst_ty)

    def dot(self, lhs: Any, rhs: Any, acc: Any, precision: Any, imprecise: Any, out: Any) -> Any:
        if lhs.dtype.is_floating():
            lhs, rhs = self.cast(lhs, tl.float64), self.cast(rhs, tl.float64)
            acc, out = None if acc is None else self.cast(acc, tl.float64), tl.float64
        return super().dot(lhs, rhs, acc, precision, imprecise, out)


def taking_float64(extern: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `tl.extern_elementwise`, so that a function for float32 alone takes float64 too."""

    @functools.wraps(extern)
    def call(library: str, path: str, args: Any, symbols: Any, *rest: Any, **options: Any) -> Any:
        semantic = options["_semantic"]
        args = [semantic.cast(x, x.dtype) for x in map(semantic.to_tensor, args)]
        wide = {
            tuple(map(_widened, types)): (symbol, _widened(result))
            for types, (symbol, result) in symbols.items()
        }
        return extern(library, path, args, wide, *rest, **options)

    return call
