"""Norms of vectors and matrices. At a zero vector the gradient is zero."""

import math
from typing import Any

from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import composite, primitive
from gradharness.backends.tape.rules.elementwise import nonzero, ratio
from gradharness.backends.tape.rules.reductions import axes_of, kept
from gradharness.backends.tape.tracer import on_values


def _p_norm_rule(g: Any, y: Any, x: Any, *, axis: Any, keepdims: bool, ord: float) -> Any:
    slope = ratio(x, kept(y, x, axis))
    if ord != 2:
        slope = slope * nonzero(xp.abs(slope)) ** (ord - 2)
    return kept(g, x, axis) * slope


_p_norm = primitive(xp.linalg.vector_norm, _p_norm_rule)


@composite("linalg.vector_norm")
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    if ord == 0:
        return on_values(xp.linalg.vector_norm, x, axis=axis, keepdims=keepdims, ord=ord)
    if math.isinf(ord) and x.size:
        return (xp.max if ord > 0 else xp.min)(xp.abs(x), axis=axis, keepdims=keepdims)
    return _p_norm(x, axis=axis, keepdims=keepdims, ord=ord)


@composite("linalg.matrix_norm")
def _matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    if ord in ("fro", None):
        return _vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        sizes = xp.linalg.svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = xp.sum(xp.abs(x), axis=-1 if math.isinf(ord) else -2)
    else:
        raise ValueError(f"invalid norm order for matrices: {ord!r}")
    norm = (xp.sum if ord == "nuc" or not x.size else xp.max if ord > 0 else xp.min)(sizes, axis=-1)
    return norm[..., None, None] if keepdims else norm


@composite("linalg.norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = axes_of(x, axis)
    if ord is None or len(axes) == 1:
        return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)
    norm = _matrix_norm(xp.moveaxis(x, axes, (-2, -1)), ord=ord)
    return kept(norm, x, axes) if keepdims else norm
