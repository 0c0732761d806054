"""Solvers and factorisations.

Eigenvectors and singular vectors are fixed only up to a phase, and within a repeated value up to
a rotation. The rules are exact for any function that does not depend on that choice.
"""

from typing import Any

from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import composite, differentiable, flat, primitive
from gradharness.backends.tape.rules.elementwise import conj, is_complex, ratio
from gradharness.backends.tape.rules.products import adjoint

# Up to this order a determinant's gradient comes from its minors, which a singular matrix has too.
_MINORS_UP_TO = 16


def _eye(x: Any) -> Any:
    return xp.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def _rows(v: Any) -> Any:
    return v[..., :, None]


def _columns(v: Any) -> Any:
    return v[..., None, :]


def _or_zeros(cotangents: Any, results: Any) -> list[Any]:
    return [xp.zeros_like(y) if g is None else g for g, y in zip(cotangents, results, strict=True)]


def _solve(a: Any, b: Any) -> Any:
    """For a stack of matrices `b`, whose batch axes CuPy would not broadcast `a` to."""
    return xp.linalg.solve(xp.broadcast_to(a, (*b.shape[:-1], a.shape[-1])), b)


def _solve_b(g: Any, x: Any, a: Any, b: Any) -> Any:
    return _solve(adjoint(a), _rows(g))[..., 0] if b.ndim == 1 else _solve(adjoint(a), g)


def _solve_a(g: Any, x: Any, a: Any, b: Any) -> Any:
    gb = _solve_b(g, x, a, b)
    return -_rows(gb) * _columns(conj(x)) if b.ndim == 1 else -gb @ adjoint(x)


def _det(g: Any, y: Any, a: Any) -> Any:
    n = a.shape[-1]
    if n > _MINORS_UP_TO:
        return (g * conj(y))[..., None, None] * adjoint(xp.linalg.inv(a))
    if n < 2:
        return xp.broadcast_to(g[..., None, None], a.shape)
    i = xp.arange(n, device=a.device)
    others = i[:-1] + (i[:-1] >= _rows(i))
    minors = xp.linalg.det(a[..., others[:, None, :, None], others[None, :, None, :]])
    return g[..., None, None] * conj(xp.where((_rows(i) + i) % 2 == 0, minors, -minors))


def _slogdet(g: Any, y: Any, a: Any) -> Any:
    g_sign, g_log = _or_zeros(g, y)
    if is_complex(a):
        g_log = g_log + 1j * xp.imag(conj(y[0]) * g_sign)
    return g_log[..., None, None] * adjoint(xp.linalg.inv(a))


def _pinv(g: Any, p: Any, a: Any, *_: Any, **options: Any) -> Any:
    ph, gh = adjoint(p), adjoint(g)
    beyond_range, beyond_rows = gh @ p @ ph, ph @ p @ gh
    return beyond_range - a @ (p @ beyond_range) + beyond_rows - beyond_rows @ p @ a - ph @ g @ ph


def _onto_lower(g: Any) -> Any:
    """The gradient of a routine that takes the lower triangle for a whole Hermitian matrix."""
    both = g + adjoint(g)
    return xp.tril(both) - both * _eye(g) / 2


def _cholesky_rule(g: Any, lower: Any, a: Any) -> Any:
    inner, upper = xp.tril(adjoint(lower) @ xp.tril(g)), adjoint(lower)
    inner = inner - inner * _eye(inner) / 2
    return _onto_lower(_solve(upper, adjoint(_solve(upper, adjoint(inner)))))


def _eigh_rule(g: Any, y: Any, a: Any) -> Any:
    (g_values, g_vectors), (values, vectors) = _or_zeros(g, y), y
    inner = ratio(adjoint(vectors) @ g_vectors, _columns(values) - _rows(values))
    return _onto_lower(vectors @ (inner + _eye(inner) * _rows(g_values)) @ adjoint(vectors))


def _eig(g: Any, y: Any, a: Any) -> Any:
    (g_values, g_vectors), (values, vectors) = _or_zeros(g, y), y
    vh = adjoint(vectors)
    inner = vh @ g_vectors
    inner = inner - vh @ vectors * _columns(xp.real(xp.linalg.diagonal(inner)))
    inner = ratio(inner, conj(_columns(values) - _rows(values)))
    return _solve(vh, (inner + _eye(inner) * _rows(g_values)) @ vh)


def _leading(g: Any, basis: Any, k: int) -> tuple[Any, Any]:
    """The first `k` columns of a basis, and their cotangent. The other columns turn with them."""
    if basis.shape[-1] == k:
        return g, basis
    first = basis[..., :k]
    return g[..., :k] - basis[..., k:] @ adjoint(g[..., k:]) @ first, first


def _svd_rule(g: Any, y: Any, a: Any, *, full_matrices: bool) -> Any:
    (gu, gs, gvh), (u, s, vh) = _or_zeros(g, y), y
    (gu, u), (gv, v) = (
        _leading(gu, u, s.shape[-1]),
        _leading(adjoint(gvh), adjoint(vh), s.shape[-1]),
    )
    j, k = adjoint(u) @ gu, adjoint(v) @ gv
    skew_j, skew_k = j - adjoint(j), k - adjoint(k)
    inner = ratio(skew_j + skew_k, _columns(s) - _rows(s)) + ratio(
        skew_j - skew_k, _columns(s) + _rows(s)
    )
    left = u @ (inner / 2 + _eye(inner) * _rows(gs))
    if a.shape[-2] > a.shape[-1]:
        left = left + ratio(gu - u @ j, _columns(s))
    if a.shape[-2] < a.shape[-1]:
        return left @ adjoint(v) + u @ adjoint(ratio(gv - v @ k, _columns(s)))
    return left @ adjoint(v)


def _qr_rule(g: Any, y: Any, a: Any, *, mode: str) -> Any:
    (gq, gr), (q, r), k = _or_zeros(g, y), y, min(a.shape[-2:])
    gq, q = _leading(gq, q, k)
    gr, r = xp.triu(gr[..., :k, :]), r[..., :k, :k]
    if wide := a.shape[-1] > k:
        gq = gq + a[..., k:] @ adjoint(gr[..., k:])
    m = _onto_lower(xp.tril(r @ adjoint(gr[..., :k]) - adjoint(gq) @ q))
    square = adjoint(_solve(r, adjoint(gq + q @ (m + adjoint(xp.tril(m, -1))))))
    return xp.concatenate([square, q @ gr[..., k:]], axis=-1) if wide else square


differentiable("linalg.inv", lambda g, y, a: -adjoint(y) @ g @ adjoint(y))
differentiable("linalg.solve", _solve_a, _solve_b)
differentiable("linalg.det", _det)
differentiable("linalg.slogdet", _slogdet)
differentiable("linalg.pinv", _pinv)
differentiable("linalg.eig", _eig)
flat("linalg.matrix_rank")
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
