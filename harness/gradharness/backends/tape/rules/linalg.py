"""Solvers, factorisations and norms. The gradient of a norm at zero is zero.

Eigenvectors and singular vectors are fixed only up to a phase, and within a repeated value up to
a rotation. The rules are exact for any function that does not depend on that choice.
"""

import math
from typing import Any

from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import (
    composite,
    differentiable,
    primitive,
    zero_derivative,
)
from gradharness.backends.tape.rules.elementwise import conj, is_complex, safe_divide, safe_divisor
from gradharness.backends.tape.rules.products import adjoint
from gradharness.backends.tape.rules.reductions import axes_of, with_keepdims
from gradharness.backends.tape.tracer import call_on_values, or_zeros

# Up to this order a determinant's gradient comes from its minors, so singular matrices work.
_MINORS_UP_TO = 16


def _eye(x: Any) -> Any:
    return xp.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def _as_column(v: Any) -> Any:
    return v[..., :, None]


def _as_row(v: Any) -> Any:
    return v[..., None, :]


def _solve(a: Any, b: Any) -> Any:
    """Solve for a stack of matrices `b`. CuPy would not broadcast `a` over its batch axes."""
    return xp.linalg.solve(xp.broadcast_to(a, (*b.shape[:-1], a.shape[-1])), b)


def _solve_b(g: Any, x: Any, a: Any, b: Any) -> Any:
    return _solve(adjoint(a), _as_column(g))[..., 0] if b.ndim == 1 else _solve(adjoint(a), g)


def _solve_a(g: Any, x: Any, a: Any, b: Any) -> Any:
    gb = _solve_b(g, x, a, b)
    return -_as_column(gb) * _as_row(conj(x)) if b.ndim == 1 else -gb @ adjoint(x)


def _det(g: Any, y: Any, a: Any) -> Any:
    n = a.shape[-1]
    if n > _MINORS_UP_TO:
        return (g * conj(y))[..., None, None] * adjoint(xp.linalg.inv(a))
    if n < 2:
        return xp.broadcast_to(g[..., None, None], a.shape)
    i = xp.arange(n, device=a.device)
    others = i[:-1] + (i[:-1] >= _as_column(i))
    minors = xp.linalg.det(a[..., others[:, None, :, None], others[None, :, None, :]])
    return g[..., None, None] * conj(xp.where((_as_column(i) + i) % 2 == 0, minors, -minors))


def _slogdet(g: Any, y: Any, a: Any) -> Any:
    g_sign, g_log = or_zeros(g, y)
    if is_complex(a):
        g_log = g_log + 1j * xp.imag(conj(y[0]) * g_sign)
    return g_log[..., None, None] * adjoint(xp.linalg.inv(a))


def _pinv(g: Any, p: Any, a: Any, *_: Any, **options: Any) -> Any:
    ph, gh = adjoint(p), adjoint(g)
    beyond_range, beyond_rows = gh @ p @ ph, ph @ p @ gh
    return beyond_range - a @ (p @ beyond_range) + beyond_rows - beyond_rows @ p @ a - ph @ g @ ph


def _fold_to_lower(g: Any) -> Any:
    """Turn a Hermitian matrix's gradient into that of a routine that reads its lower triangle."""
    both = g + adjoint(g)
    return xp.tril(both) - both * _eye(g) / 2


def _cholesky_rule(g: Any, lower: Any, a: Any) -> Any:
    inner, upper = xp.tril(adjoint(lower) @ xp.tril(g)), adjoint(lower)
    inner = inner - inner * _eye(inner) / 2
    return _fold_to_lower(_solve(upper, adjoint(_solve(upper, adjoint(inner)))))


def _eigh_rule(g: Any, y: Any, a: Any) -> Any:
    (g_values, g_vectors), (values, vectors) = or_zeros(g, y), y
    inner = safe_divide(adjoint(vectors) @ g_vectors, _as_row(values) - _as_column(values))
    return _fold_to_lower(vectors @ (inner + _eye(inner) * _as_column(g_values)) @ adjoint(vectors))


def _eig(g: Any, y: Any, a: Any) -> Any:
    (g_values, g_vectors), (values, vectors) = or_zeros(g, y), y
    vh = adjoint(vectors)
    inner = vh @ g_vectors
    inner = inner - vh @ vectors * _as_row(xp.real(xp.linalg.diagonal(inner)))
    inner = safe_divide(inner, conj(_as_row(values) - _as_column(values)))
    return _solve(vh, (inner + _eye(inner) * _as_column(g_values)) @ vh)


def _leading(g: Any, basis: Any, k: int) -> tuple[Any, Any]:
    """Cut a cotangent and its basis to `k` columns, adding the others' dependence on those."""
    if basis.shape[-1] == k:
        return g, basis
    first = basis[..., :k]
    return g[..., :k] - basis[..., k:] @ adjoint(g[..., k:]) @ first, first


def _svd_rule(g: Any, y: Any, a: Any, *, full_matrices: bool) -> Any:
    (gu, gs, gvh), (u, s, vh) = or_zeros(g, y), y
    gu, u = _leading(gu, u, s.shape[-1])
    gv, v = _leading(adjoint(gvh), adjoint(vh), s.shape[-1])
    j, k = adjoint(u) @ gu, adjoint(v) @ gv
    skew_j, skew_k = j - adjoint(j), k - adjoint(k)
    inner = safe_divide(skew_j + skew_k, _as_row(s) - _as_column(s))
    inner = inner + safe_divide(skew_j - skew_k, _as_row(s) + _as_column(s))
    left = u @ (inner / 2 + _eye(inner) * _as_column(gs))
    if a.shape[-2] > a.shape[-1]:
        left = left + safe_divide(gu - u @ j, _as_row(s))
    if a.shape[-2] < a.shape[-1]:
        return left @ adjoint(v) + u @ adjoint(safe_divide(gv - v @ k, _as_row(s)))
    return left @ adjoint(v)


def _qr_rule(g: Any, y: Any, a: Any, *, mode: str) -> Any:
    (gq, gr), (q, r), k = or_zeros(g, y), y, min(a.shape[-2:])
    gq, q = _leading(gq, q, k)
    gr, r = xp.triu(gr[..., :k, :]), r[..., :k, :k]
    if wide := a.shape[-1] > k:
        gq = gq + a[..., k:] @ adjoint(gr[..., k:])
    m = _fold_to_lower(xp.tril(r @ adjoint(gr[..., :k]) - adjoint(gq) @ q))
    square = adjoint(_solve(r, adjoint(gq + q @ (m + adjoint(xp.tril(m, -1))))))
    return xp.concatenate([square, q @ gr[..., k:]], axis=-1) if wide else square


differentiable("linalg.inv", lambda g, y, a: -adjoint(y) @ g @ adjoint(y))
differentiable("linalg.solve", _solve_a, _solve_b)
differentiable("linalg.det", _det)
differentiable("linalg.slogdet", _slogdet)
differentiable("linalg.pinv", _pinv)
differentiable("linalg.eig", _eig)
zero_derivative("linalg.matrix_rank")
_cholesky = primitive(xp.linalg.cholesky, _cholesky_rule)
_eigh = primitive(xp.linalg.eigh, _eigh_rule)
_svd = primitive(xp.linalg.svd, _svd_rule)
_qr = primitive(xp.linalg.qr, _qr_rule)

composite("linalg.cholesky")(
    lambda a, *, upper=False: _cholesky(a.mT).mT if upper else _cholesky(a)
)
composite("linalg.eigh")(lambda a, UPLO="L": _eigh(a if UPLO == "L" else adjoint(a)))
composite("linalg.eigvalsh")(lambda a, UPLO="L": xp.linalg.eigh(a, UPLO)[0])
composite("linalg.eigvals")(lambda a: xp.linalg.eig(a)[0])
composite("linalg.svdvals")(lambda a: _svd(a, full_matrices=False)[1])
composite("linalg.svd")(
    lambda a, full_matrices=True, compute_uv=True: (
        _svd(a, full_matrices=full_matrices) if compute_uv else xp.linalg.svdvals(a)
    )
)
composite("linalg.qr")(
    lambda a, mode="reduced": _qr(a, mode="reduced")[1] if mode == "r" else _qr(a, mode=mode)
)


@composite("linalg.matrix_power")
def _matrix_power(a: Any, n: int) -> Any:
    if n < 0:
        return _matrix_power(xp.linalg.inv(a), -n)
    if n < 2:
        return a if n else xp.copy(xp.broadcast_to(_eye(a), a.shape))
    half = _matrix_power(a @ a, n // 2)
    return half @ a if n % 2 else half


def _p_norm_rule(g: Any, y: Any, x: Any, *, axis: Any, keepdims: bool, ord: float) -> Any:
    slope = safe_divide(x, with_keepdims(y, x, axis))
    if ord != 2:
        slope = slope * safe_divisor(xp.abs(slope)) ** (ord - 2)
    return with_keepdims(g, x, axis) * slope


_p_norm = primitive(xp.linalg.vector_norm, _p_norm_rule)


@composite("linalg.vector_norm")
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    if ord == 0:
        return call_on_values(xp.linalg.vector_norm, x, axis=axis, keepdims=keepdims, ord=ord)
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
    return with_keepdims(norm, x, axes) if keepdims else norm
