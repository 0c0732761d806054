"""CuPy's functions, wrapped where they depart from the Array API standard."""

import functools
from typing import Any

import array_api_compat.cupy as compat
import cupy
import numpy as np

from gradharness.backends.tape.events import MIXED_DEVICES, unstack
from gradharness.backends.tape.libraries import Function, Library, attribute, standard, words

_FROM_COMPAT = {"isin", "searchsorted", "vecdot"} | {
    f"linalg.{name}"
    for name in words(
        """diagonal eigh matrix_norm matrix_rank outer pinv slogdet svd svdvals tensordot trace
        vecdot vector_norm"""
    )
}


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    # Not array-api-compat's, which assigns through a mask and so reads from the device.
    low, high = a_min if min is None else min, a_max if max is None else max
    x = x.copy() if low is None else cupy.maximum(x, low)
    return x if high is None else cupy.minimum(x, high)


def _with_correction(function: Function) -> Function:
    def statistic(x: Any, *args: Any, **options: Any) -> Any:
        if "correction" in options:
            options["ddof"] = options.pop("correction")
        return function(x, *args, **options)

    return statistic


def _cholesky(x: Any, *, upper: bool = False) -> Any:
    # As in NumPy, the upper factor comes from the upper triangle.
    return cupy.linalg.cholesky(x.mT).mT if upper else cupy.linalg.cholesky(x)


def _qr(x: Any, mode: str = "reduced") -> Any:
    return cupy.linalg.qr(x, mode) if mode == "r" else compat.linalg.qr(x, mode=mode)


_STANDARD_FIXES: dict[str, Function] = {
    "clip": _clip,
    "count_nonzero": lambda x, axis=None, keepdims=False: (x != 0).sum(axis, keepdims=keepdims),
    "linalg.cholesky": _cholesky,
    "linalg.cross": cupy.cross,  # `linalg.cross` does not broadcast
    "linalg.qr": _qr,
    "reshape": lambda x, shape, **options: cupy.reshape(x, shape, **options),
    "std": _with_correction(cupy.std),
    "take_along_axis": lambda x, indices, axis=-1: cupy.take_along_axis(x, indices, axis),
    "unstack": unstack,
    "var": _with_correction(cupy.var),
}


def _run(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        # CuPy's errors for a host array vary too much to match, so add a note for `classify`.
        if all(any(isinstance(arg, kind) for arg in args) for kind in (np.ndarray, cupy.ndarray)):
            error.add_note(f"Perhaps {MIXED_DEVICES}")
        raise


def _find(name: str) -> Function:
    if name in _FROM_COMPAT:
        return functools.partial(_run, attribute(compat, name))
    return functools.partial(_run, _STANDARD_FIXES.get(name) or standard(cupy, name))


CUDA = Library("cuda:0", 1, (cupy.ndarray,), _find, cupy.cuda.Device(0))
