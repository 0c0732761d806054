"""Elementwise functions. At a kink the slope is the mean of its two sides."""

import math
from typing import Any

from gradharness.backends.tape.libraries import LIBRARY_OF, Function
from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import composite, differentiable, zero_derivative

_LN2, _LN10 = math.log(2), math.log(10)


def is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (hasattr(x, "dtype") and x.dtype.kind == "c")


def conj(x: Any) -> Any:
    return x.conjugate() if is_complex(x) else x


def safe_divisor(x: Any) -> Any:
    """Replace zeros by ones, for a quotient that is masked there or whose numerator is zero."""
    return xp.where(x == 0, 1, x)


def safe_divide(x: Any, y: Any) -> Any:
    """Return `x / y`, or zero where `y` is zero."""
    return xp.where(y == 0, 0, x / safe_divisor(y))


def _operand_like(z: Any, x: Any) -> Any:
    """Convert an operand, which may be a number, to the device and dtype of the result `z`."""
    if LIBRARY_OF[type(x)] and x.device == z.device:
        return xp.astype(x, z.dtype, copy=False)
    return xp.asarray(x, dtype=z.dtype, device=z.device)


def _chain(slope: Function) -> Function:
    return lambda g, y, x: g * conj(slope(x, y))


def _chain2(slope: Function) -> Function:
    return lambda g, z, x, y: g * conj(slope(_operand_like(z, x), _operand_like(z, y), z))


def _sinc_slope(x: Any, y: Any) -> Any:
    # Near zero the quotient cancels, and the series does not.
    small, t = xp.abs(x) < 0.03, math.pi * x
    series = math.pi * t * (-1 / 3 + t**2 * (1 / 30 + t**2 * (-1 / 840 + t**2 / 45360)))
    return xp.where(small, series, (xp.cos(t) - y) / xp.where(small, 1, x))


_SLOPES: dict[str, Function] = {  # of y = f(x)
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * _LN2,
    "expm1": lambda x, y: xp.exp(x),
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: 1 / (x * _LN2),
    "log10": lambda x, y: 1 / (x * _LN10),
    "log1p": lambda x, y: 1 / (1 + x),
    "sqrt": lambda x, y: 0.5 / y,
    "cbrt": lambda x, y: 1 / (3 * y * y),
    "square": lambda x, y: 2 * x,
    "reciprocal": lambda x, y: -y * y,
    "sin": lambda x, y: xp.cos(x),
    "cos": lambda x, y: -xp.sin(x),
    "tan": lambda x, y: 1 + y * y,
    "sinh": lambda x, y: xp.cosh(x),
    "cosh": lambda x, y: xp.sinh(x),
    "tanh": lambda x, y: (1 - y) * (1 + y),
    "arcsin": lambda x, y: 1 / xp.sqrt((1 - x) * (1 + x)),
    "arccos": lambda x, y: -1 / xp.sqrt((1 - x) * (1 + x)),
    "arctan": lambda x, y: 1 / (1 + x * x),
    "arcsinh": lambda x, y: 1 / (xp.sqrt(1 + x * x) if is_complex(x) else xp.hypot(x, 1)),
    "arccosh": lambda x, y: 1 / (xp.sqrt(x - 1) * xp.sqrt(x + 1)),
    "arctanh": lambda x, y: 1 / ((1 - x) * (1 + x)),
    "sinc": _sinc_slope,
    "deg2rad radians": lambda x, y: math.pi / 180,
    "rad2deg degrees": lambda x, y: 180 / math.pi,
}
for _names, _slope in _SLOPES.items():
    differentiable(_names, _chain(_slope))


def _extreme_weight(x: Any, y: Any, z: Any) -> Any:
    """Return dz/dx for z = max(x, y) or min(x, y): a half at a tie, one if only x is NaN."""
    mine, theirs = (xp.astype((v == z) | ((v != v) & (z != z)), z.dtype) for v in (x, y))
    return mine / (mine + theirs)


def _softmax_weight(power: Function) -> Function:
    def weight(x: Any, y: Any, z: Any) -> Any:
        # x - y stays accurate for large x and y, unlike x - z. Equal infinities count as a tie.
        tied = (x == y) & xp.isinf(x)
        gap = xp.where(tied, 0, x) - xp.where(tied, 0, y)
        small = power(xp.where(gap < 0, gap, -gap))
        return xp.where(gap < 0, small, 1) / (1 + small)

    return weight


def _power(g: Any, z: Any, x: Any, y: Any) -> Any:
    if isinstance(y, int | float):
        return g * conj(y * x ** (y - 1)) if y else None
    y = _operand_like(z, y)
    return g * conj(y * xp.where((x == 0) & (y == 0), 1, _operand_like(z, x)) ** (y - 1))


def _sign(g: Any, y: Any, x: Any) -> Any:
    return safe_divide(1j * y * xp.imag(conj(y) * g), xp.abs(x)) if is_complex(x) else None


def _over_squared_radius(top: Any, x: Any, y: Any) -> Any:
    radius = xp.hypot(x, y)
    return safe_divide(safe_divide(top, radius), radius)


_SYMMETRIC: dict[str, Function] = {  # the slope in x of z = f(x, y) = f(y, x)
    "maximum minimum fmax fmin": _extreme_weight,
    "hypot": lambda x, y, z: safe_divide(x, z),
    "logaddexp": _softmax_weight(xp.exp),
    "logaddexp2": _softmax_weight(xp.exp2),
}
for _names, _slope in _SYMMETRIC.items():
    differentiable(_names, _chain2(_slope), _chain2(lambda x, y, z, f=_slope: f(y, x, z)))

differentiable("positive copy", lambda g, *_, **options: g)
differentiable("negative", lambda g, y, x: -g)
differentiable("add", lambda g, z, x, y: g, lambda g, z, x, y: g)
differentiable("subtract", lambda g, z, x, y: g, lambda g, z, x, y: -g)
differentiable(
    "multiply", lambda g, z, x, y: g * conj(_operand(y)), lambda g, z, x, y: g * conj(_operand(x))
)
differentiable(
    "divide", lambda g, z, x, y: g / conj(_operand(y)), lambda g, z, x, y: -g * conj(z / y)
)
differentiable(
    "power float_power",
    _power,
    _chain2(lambda x, y, z: xp.where(x == 0, 0, z) * xp.log(safe_divisor(x))),
)
differentiable(
    "arctan2",
    _chain2(lambda x, y, z: _over_squared_radius(y, x, y)),
    _chain2(lambda x, y, z: _over_squared_radius(-x, x, y)),
)
differentiable(
    "remainder fmod", lambda g, z, x, y: g, _chain2(lambda x, y, z: xp.rint((z - x) / y))
)
differentiable("copysign", _chain2(lambda x, y, z: xp.sign(x) * xp.sign(z)), lambda *_: None)
differentiable("nextafter", lambda g, z, x, y: g, lambda *_: None)
differentiable("ldexp", lambda g, z, x, n: xp.ldexp(g, n))
differentiable(
    "where",
    lambda *_: None,
    lambda g, z, chosen, x, y: xp.where(chosen, g, 0),
    lambda g, z, chosen, x, y: xp.where(chosen, 0, g),
)
differentiable("nan_to_num", lambda g, y, x, *_, **options: xp.where(xp.isfinite(x), g, 0))

differentiable("conjugate", lambda g, y, x: conj(g))
differentiable("real", lambda g, y, x: g, view=True)
differentiable("imag", lambda g, y, x: g * 1j, view=True)
differentiable(
    "absolute fabs", lambda g, y, x: g * (safe_divide(x, y) if is_complex(x) else xp.sign(x))
)
differentiable(
    "angle",
    lambda g, y, x, deg=False: g * (180j / math.pi if deg else 1j) * safe_divide(1, conj(x)),
)
differentiable("sign", _sign)

zero_derivative(
    """ceil floor trunc fix rint round around floor_divide heaviside signbit isnan isinf isfinite
    isneginf isposinf isreal iscomplex isclose allclose array_equal equal not_equal less less_equal
    greater greater_equal logical_and logical_or logical_xor logical_not"""
)


def _operand(x: Any) -> Any:
    """Convert a list, which NumPy accepts as an operand, to an array."""
    return xp.asarray(x) if isinstance(x, list | tuple) else x


@composite("clip .clip")
def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    x = xp.positive(x) if low is None else xp.maximum(x, low)
    return x if high is None else xp.minimum(x, high)


@composite("divmod")
def _divmod(x: Any, y: Any) -> Any:
    return xp.floor_divide(x, y), xp.remainder(x, y)
