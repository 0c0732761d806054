"""CUDA's mathematical library, which Triton's interpreter lacks."""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported


def _scalar(function: Callable[[float], float]) -> Callable[[HostArray], Any]:
    """Vectorise a function that raises outside its domain, where CUDA's gives NaN or infinity."""

    def total(x: float) -> float:
        try:
            return function(x)
        except ValueError:
            return math.nan
        except OverflowError:
            return math.inf

    return np.vectorize(total, otypes=[float])


_erfc, _quantile = _scalar(math.erfc), _scalar(statistics.NormalDist().inv_cdf)

_AS_IN_NUMPY = (
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 fabs "
    "floor fmod hypot isinf isnan ldexp log log10 log1p log2 pow rint signbit sin sinh sqrt tan "
    "tanh trunc"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "divide": np.divide,
    "rcp": np.reciprocal,
    "powi": np.pow,
    "scalbn": np.ldexp,
    "finite": np.isfinite,
    "isfinite": np.isfinite,
    "llabs": np.abs,
    "cyl_bessel_i0": np.i0,
    **dict.fromkeys(("nearbyint", "llrint", "float2int", "float2ll", "double2int"), np.rint),
    **dict.fromkeys(("round", "llround"), lambda x: np.trunc(x + np.copysign(0.5, x))),
    **dict.fromkeys(("int2float", "uint2float", "ll2float", "double2float"), np.positive),
    "erf": _scalar(math.erf),
    "erfc": _erfc,
    "erfinv": lambda x: _quantile((x + 1) / 2) / math.sqrt(2),
    "normcdf": lambda x: _erfc(-x / math.sqrt(2)) / 2,
    "normcdfinv": _quantile,
    "lgamma": _scalar(math.lgamma),
    "tgamma": _scalar(math.gamma),
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "fma": lambda x, y, z: x * y + z,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "popc": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")),
}
# A symbol is a name with marks for its dtype, and for rounding to nearest.
_MARKS = re.compile(r"(?:__nv_)?(?:fast_)?(\w+?)(?:_rn)?")


def call(symbol: str, args: Sequence[HostArray], dtype: np.dtype[Any]) -> HostArray:
    """Compute one of its functions in float64, and round the result."""
    if "_as_" in symbol and args[0].itemsize == dtype.itemsize:
        return args[0].view(dtype)
    name = match[1] if (match := _MARKS.fullmatch(symbol)) else symbol
    unmarked = re.sub("(f|d|ll)$", "", name)
    for candidate in (name, unmarked, re.sub("^[fd]", "", unmarked)):
        if function := _FUNCTIONS.get(candidate):
            wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in args]
            return np.asarray(function(*wide)).astype(dtype)
    raise Unsupported(f"the interpreter lacks the external function {symbol}")
