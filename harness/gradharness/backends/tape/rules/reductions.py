"""Sums, products, extremes and statistics. Ties share a gradient evenly."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import composite, differentiable, zero_derivative
from gradharness.backends.tape.rules.elementwise import conj, safe_divide
from gradharness.backends.tape.rules.indexing import flat_if_none
from gradharness.backends.tape.rules.shapes import resized, slice_axis


def axes_of(x: Any, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def with_keepdims(reduced: Any, x: Any, axis: Any) -> Any:
    """Reshape a reduction of `x` to the shape that `keepdims=True` gives."""
    axes = axes_of(x, axis)
    return xp.reshape(reduced, tuple(1 if i in axes else n for i, n in enumerate(x.shape)))


def _count(x: Any, axis: Any) -> int:
    return math.prod(x.shape[i] for i in axes_of(x, axis))


def _merge_last(x: Any, axis: Any) -> Any:
    """Move the reduced axes to the end, and merge them into one."""
    axes = axes_of(x, axis)
    rest = [i for i in range(x.ndim) if i not in axes]
    shape = (*(x.shape[i] for i in rest), _count(x, axis))
    return xp.reshape(xp.transpose(x, (*rest, *axes)), shape)


def _sum(
    g: Any, y: Any, x: Any, axis: Any = None, *_: Any, dtype: Any = None, keepdims: bool = False
) -> Any:
    return xp.broadcast_to(with_keepdims(g, x, axis), x.shape)


def _mean(
    g: Any, y: Any, x: Any, axis: Any = None, *_: Any, dtype: Any = None, keepdims: bool = False
) -> Any:
    return _sum(g * (1 / max(_count(x, axis), 1)), y, x, axis)


def _extreme(g: Any, y: Any, x: Any, axis: Any = None, *_: Any, keepdims: bool = False) -> Any:
    y = with_keepdims(y, x, axis)
    hits = (x == y) | (xp.isnan(x) & xp.isnan(y))
    shares = xp.astype(hits / xp.sum(hits, axis=axis, keepdims=True), x.dtype)
    return with_keepdims(g, x, axis) * shares


def _products_before(x: Any) -> Any:
    ones = xp.ones((*x.shape[:-1], 1), dtype=x.dtype, device=x.device)
    return xp.cumprod(xp.concatenate([ones, x], axis=-1), axis=-1)[..., :-1]


def _prod(
    g: Any, y: Any, x: Any, axis: Any = None, *_: Any, dtype: Any = None, keepdims: bool = False
) -> Any:
    # The product of all the others, without dividing by a zero.
    axes, rows = axes_of(x, axis), _merge_last(x, axis)
    others = _products_before(rows) * xp.flip(_products_before(xp.flip(rows, -1)), -1)
    others = xp.reshape(others, (*rows.shape[:-1], *(x.shape[i] for i in axes)))
    others = xp.moveaxis(others, tuple(range(x.ndim - len(axes), x.ndim)), axes)
    return with_keepdims(g, x, axis) * conj(others)


def _cumsum(g: Any, y: Any, x: Any, axis: int | None = None, dtype: Any = None) -> Any:
    axis = axis or 0
    return xp.reshape(xp.flip(xp.cumsum(xp.flip(g, axis), axis), axis), x.shape)


def _cumprod(g: Any, y: Any, x: Any, axis: int | None = None, dtype: Any = None) -> Any:
    # Solves s[i] = g[i] + x[i + 1] * s[i + 1] by doubling, which never divides.
    rows, axis = flat_if_none(x, axis)
    rows, s = conj(xp.moveaxis(rows, axis, -1)), xp.moveaxis(g, axis, -1)
    n, step = rows.shape[-1], 1
    factors = rows[..., 1:]
    while step < n:
        s = s + resized(factors * s[..., step:], n, -1)
        factors, step = factors[..., :-step] * factors[..., step:], 2 * step
    return xp.reshape(xp.moveaxis(_products_before(rows) * s, -1, axis), x.shape)


def _var(
    g: Any,
    y: Any,
    x: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float = 0,
) -> Any:
    freedom = _count(x, axis) - ddof - correction
    centred = x - xp.mean(x, axis=axis, keepdims=True) if x.size else x
    return with_keepdims(g, x, axis) * centred * (2 / freedom if freedom > 0 else math.nan)


differentiable("sum", _sum)
differentiable("mean", _mean)
differentiable("prod", _prod)
differentiable("max min amax amin nanmax nanmin", _extreme)
differentiable("cumsum", _cumsum)
differentiable("cumprod", _cumprod)
differentiable("var", _var)
differentiable(
    "std", lambda g, y, *args, **options: _var(safe_divide(g, 2 * y), y, *args, **options)
)
zero_derivative("all any argmax argmin nanargmax nanargmin count_nonzero")


def _cumulative(scan: Any, initial: int) -> Any:
    def function(
        x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise ValueError("axis is required for an array of more than one dimension")
        y = scan(x, axis, dtype)
        if not include_initial:
            return y
        shape = [1 if i == (axis or 0) % y.ndim else n for i, n in enumerate(y.shape)]
        first = xp.full(shape, initial, dtype=y.dtype, device=y.device)
        return xp.concatenate([first, y], axis=axis or 0)

    return function


composite("cumulative_sum")(_cumulative(xp.cumsum, 0))
composite("cumulative_prod")(_cumulative(xp.cumprod, 1))
composite("ptp")(
    lambda x, axis=None, **options: xp.max(x, axis, **options) - xp.min(x, axis, **options)
)
composite("nansum")(
    lambda x, *args, **options: xp.sum(xp.where(xp.isnan(x), 0, x), *args, **options)
)

for _name, _f in {"add": xp.sum, "multiply": xp.prod, "maximum": xp.max, "minimum": xp.min}.items():
    composite(f"{_name}.reduce")(lambda x, axis=0, f=_f, **options: f(x, axis, **options))


@composite("nanmean")
def _nanmean(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    count = xp.sum(~xp.isnan(x), axis, keepdims=keepdims)
    return xp.nansum(x, axis, keepdims=keepdims) / xp.astype(count, x.dtype)


@composite("average")
def _average(x: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return xp.mean(x, axis, keepdims=keepdims)
    if weights.shape != x.shape:
        weights = xp.reshape(weights, [-1 if i == axis % x.ndim else 1 for i in range(x.ndim)])
    total = xp.sum(xp.broadcast_to(weights, x.shape), axis, keepdims=keepdims)
    return xp.sum(x * weights, axis, keepdims=keepdims) / total


@composite("median")
def _median(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    rows = xp.sort(_merge_last(x, axis))
    n = rows.shape[-1]
    middle = xp.mean(slice_axis(-1, rows, (n - 1) // 2, n // 2 + 1), axis=-1)
    middle = xp.where(xp.any(xp.isnan(rows), axis=-1), math.nan, middle)
    return with_keepdims(middle, x, axis) if keepdims else middle
