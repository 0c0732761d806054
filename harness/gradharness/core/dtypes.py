"""Helpers for dtypes, which are given by name so that every backend can use them."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from gradharness.core.device_arrays import DeviceArray

HostArray: TypeAlias = npt.NDArray[Any]  # A `DeviceArray` may stand in for a large one.

WIDE = frozenset({"float64", "complex128", "int64"})  # JAX needs its 64-bit mode for these
_BFLOAT16_BITS = 8  # of significand


def is_inexact(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex"))


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")


def widest(dtype: str) -> str:
    """Return the 64-bit counterpart of an inexact dtype, and any other dtype unchanged."""
    if not is_inexact(dtype):
        return dtype
    return "complex128" if is_complex(dtype) else "float64"


def epsilon(dtype: str) -> float:
    return 2.0 ** (1 - _BFLOAT16_BITS) if dtype == "bfloat16" else float(np.finfo(dtype).eps)


def round_to(values: npt.ArrayLike, dtype: str) -> HostArray:
    """Return a new array of the nearest values in `dtype`. bfloat16 is stored as float32."""
    if isinstance(values, DeviceArray) and is_inexact(dtype) and not is_complex(dtype):
        return values.rounded(dtype)
    with np.errstate(over="ignore"):
        if dtype != "bfloat16":
            return np.array(values, dtype=dtype, order="C")
        significand, exponent = np.frexp(np.asarray(values, dtype=np.float64))
        rounded = np.ldexp(np.round(significand * 2**_BFLOAT16_BITS), exponent - _BFLOAT16_BITS)
        return np.array(rounded, dtype=np.float32, order="C")
