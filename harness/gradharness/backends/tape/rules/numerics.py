"""Numerical routines of NumPy that are not in the Array API standard."""

import functools
from typing import Any

from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import composite, primitive
from gradharness.backends.tape.rules.elementwise import safe_divide
from gradharness.backends.tape.rules.products import adjoint
from gradharness.backends.tape.rules.shapes import rows
from gradharness.backends.tape.tracer import no_rule

_weighted_counts = primitive(xp.bincount, None, lambda g, y, bins, weights, minlength: g[bins])


@composite("bincount")
def _bincount(bins: Any, weights: Any = None, minlength: int = 0) -> Any:
    return _weighted_counts(bins, weights, minlength)


@composite("polyval")
def _polyval(coefficients: Any, x: Any) -> Any:
    terms = coefficients if isinstance(coefficients, list | tuple) else rows(coefficients)
    return functools.reduce(lambda total, term: total * x + term, terms, xp.zeros_like(x))


@composite("trapezoid")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = xp.moveaxis(y, axis, -1)
    if x is not None:
        dx = xp.diff(x if x.ndim == 1 else xp.moveaxis(x, axis, -1))
    return xp.sum(dx * (y[..., 1:] + y[..., :-1]) / 2, axis=-1)


@composite("cov")
def _cov(
    m: Any, *, rowvar: bool = True, bias: bool = False, ddof: int | None = None, **others: Any
) -> Any:
    if given := [key for key, value in others.items() if value is not None]:
        raise no_rule(f"cov(..., {given[0]}=)")
    m = xp.atleast_2d(m if rowvar else m.T)
    m = xp.astype(m, xp.result_type(m.dtype, xp.float64))
    centred = m - xp.mean(m, axis=1, keepdims=True)
    freedom = m.shape[1] - (not bias if ddof is None else ddof)
    return xp.squeeze(centred @ adjoint(centred) / freedom)


@composite("interp")
def _interp(x: Any, knots: Any, values: Any) -> Any:
    right = xp.clip(xp.searchsorted(knots, xp.ravel(x), side="right"), 1, knots.size - 1)
    offset, width = xp.ravel(x) - knots[right - 1], knots[right] - knots[right - 1]
    share = xp.clip(safe_divide(offset, width), 0, 1)
    mixed = values[right - 1] * (1 - share) + values[right] * share
    return xp.astype(xp.reshape(mixed, x.shape), xp.result_type(mixed.dtype, xp.float64))
