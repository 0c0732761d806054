"""Matrix products and other contractions."""

import math
import string
from collections import Counter
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import composite, differentiable, primitive
from gradharness.backends.tape.rules.elementwise import conj


def adjoint(x: Any) -> Any:
    return conj(xp.matrix_transpose(x))


def _as_matrices(g: Any, a: Any, b: Any) -> tuple[Any, Any, Any]:
    if b.ndim == 1:
        g, b = g[..., None], b[:, None]
    if a.ndim == 1:
        g, a = g[..., None, :], a[None, :]
    return g, a, b


def _matmul_left(g: Any, y: Any, a: Any, b: Any) -> Any:
    g, _, b = _as_matrices(g, a, b)
    return g @ adjoint(b)


def _matmul_right(g: Any, y: Any, a: Any, b: Any) -> Any:
    g, a, _ = _as_matrices(g, a, b)
    return (adjoint(a) @ g)[..., 0] if b.ndim == 1 else adjoint(a) @ g


differentiable("matmul linalg.matmul", _matmul_left, _matmul_right)


def _contract(*operands: Any, inputs: list[str], output: str) -> Any:
    # A copy, because NumPy returns a view for a plain transposition.
    return xp.einsum(f"{','.join(inputs)}->{output}", *operands).copy()


def _contract_rule(i: int, g: Any, y: Any, *operands: Any, inputs: list[str], output: str) -> Any:
    others = [(inputs[j], conj(x)) for j, x in enumerate(operands) if j != i]
    unused = (letter for letter in string.ascii_letters if letter not in "".join(inputs))
    target = ""
    for letter, n in zip(inputs[i], operands[i].shape, strict=True):
        if letter in target:  # a diagonal
            second = next(unused)
            others.append((letter + second, xp.eye(n, dtype=g.dtype, device=g.device)))
            target += second
        else:
            target += letter
    # A letter that no other operand has at full length was summed, so the gradient broadcasts.
    lengths = {
        pair for term, x in [(output, g), *others] for pair in zip(term, x.shape, strict=True)
    }
    for letter, n in set(zip(target, operands[i].shape, strict=True)) - lengths:
        others.append((letter, xp.ones(n, dtype=g.dtype, device=g.device)))
    terms, arrays = zip((output, g), *others, strict=True)
    return _contracted(*arrays, inputs=list(terms), output=target)


_contracted = primitive(_contract, _contract_rule, variadic=True)


@composite("einsum")
def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise TypeError("the tape takes einsum's subscripts as a string only")
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    widths = [
        x.ndim - len(t) + 3 if "..." in t else 0 for t, x in zip(terms, operands, strict=True)
    ]
    batch = "".join(c for c in string.ascii_letters if c not in subscripts)[: max(widths)]
    inputs = [t.replace("...", batch[len(batch) - n :]) for t, n in zip(terms, widths, strict=True)]
    if not arrow:
        output = "..." + "".join(
            sorted(c for c, n in Counter(left).items() if c.isalpha() and n == 1)
        )
    return _contracted(*operands, inputs=inputs, output=output.replace("...", batch))


@composite("tensordot linalg.tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    ours, theirs = normalize_axis_tuple(ours, a.ndim), normalize_axis_tuple(theirs, b.ndim)
    if [a.shape[i] for i in ours] != [b.shape[i] for i in theirs]:
        raise ValueError(f"cannot contract axes {ours} of {a.shape} with {theirs} of {b.shape}")
    left, right = ([i for i in range(x.ndim) if i not in s] for x, s in ((a, ours), (b, theirs)))
    rows, columns = [a.shape[i] for i in left], [b.shape[i] for i in right]
    inner = math.prod(a.shape[i] for i in ours)
    a = xp.reshape(xp.transpose(a, (*left, *ours)), (math.prod(rows), inner))
    b = xp.reshape(xp.transpose(b, (*theirs, *right)), (inner, math.prod(columns)))
    return xp.reshape(a @ b, (*rows, *columns))


@composite("dot .dot")
def _dot(a: Any, b: Any) -> Any:
    if not (xp.ndim(a) and xp.ndim(b)):
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


composite("inner")(lambda a, b: _tensordot(a, b, (-1, -1)) if xp.ndim(a) and xp.ndim(b) else a * b)
composite("vdot")(lambda a, b: xp.ravel(conj(a)) @ xp.ravel(b))
composite("outer linalg.outer")(lambda a, b: xp.ravel(a)[:, None] * xp.ravel(b))
composite("add.outer")(lambda a, b: a[(..., *[None] * b.ndim)] + b)
composite("subtract.outer")(lambda a, b: a[(..., *[None] * b.ndim)] - b)
composite("multiply.outer")(lambda a, b: a[(..., *[None] * b.ndim)] * b)


@composite("vecdot linalg.vecdot")
def _vecdot(a: Any, b: Any, *, axis: int = -1) -> Any:
    if a.shape[axis] != b.shape[axis]:
        raise ValueError(f"vecdot cannot pair axis {axis} of {a.shape} and {b.shape}")
    return xp.sum(xp.moveaxis(conj(a), axis, -1) * xp.moveaxis(b, axis, -1), axis=-1)


@composite("kron")
def _kron(a: Any, b: Any) -> Any:
    ndim = max(a.ndim, b.ndim)
    ours, theirs = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    a = xp.reshape(a, [size for n in ours for size in (n, 1)])
    b = xp.reshape(b, [size for n in theirs for size in (1, n)])
    return xp.reshape(a * b, [m * n for m, n in zip(ours, theirs, strict=True)])


@composite("cross linalg.cross")
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = xp.moveaxis(a, axis, -1), xp.moveaxis(b, axis, -1)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ValueError("cross takes vectors of three elements")
    rotated = a * xp.roll(b, -1, -1) - xp.roll(a, -1, -1) * b
    return xp.moveaxis(xp.roll(rotated, -1, -1), -1, axis)


@composite("trace .trace")
def _trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return xp.sum(xp.diagonal(x, offset, axis1, axis2), axis=-1, dtype=dtype)


composite("linalg.trace")(lambda x, *, offset=0, dtype=None: _trace(x, offset, -2, -1, dtype))


@composite("convolve")
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = (a, v) if a.size >= v.size else (v, a)
    n, m = a.size, v.size
    start, length = {
        "full": (0, n + m - 1),
        "same": ((m - 1) // 2, n),
        "valid": (m - 1, n - m + 1),
    }[mode]
    starts = xp.arange(start, start + length, device=a.device)
    windows = starts[:, None] + xp.arange(m, device=a.device)
    return xp.pad(a, m - 1)[windows] @ xp.flip(v)
