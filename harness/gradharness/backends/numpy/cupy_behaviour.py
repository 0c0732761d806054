"""Where CuPy's functions read, upload or differ from NumPy's. tests/conformance checks this."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradharness.backends.tape.libraries import library_among, words

# These read: the result's size depends on the values, or the host checks or formats them.
_READS = words(
    """argpartition argwhere array2string array_repr array_str asarray_chkfinite bincount choose
    compress delete diag_indices_from extract flatnonzero histogram histogram2d histogramdd
    intersect1d mask_indices nanmax nanmin nonzero place polymul putmask save savetxt savez
    savez_compressed setdiff1d setxor1d shares_memory tril_indices tril_indices_from trim_zeros
    triu_indices triu_indices_from union1d unique unique_all unique_counts unique_inverse
    unique_values unravel_index"""
)
# cuSOLVER reports its status through the host.
_STATUS_READS = {
    f"linalg.{name}"
    for name in words("cond eig eigh eigvals eigvalsh lstsq matrix_rank pinv svd svdvals")
}
# These read if they get a device array at one of these positions or keywords.
_READ_ARGUMENTS: dict[str, tuple[slice, str]] = {
    "arange": (slice(0, 3), "start stop step"),
    "around": (slice(1, 2), "decimals"),
    "average": (slice(2, 3), "weights"),
    "diag_indices": (slice(0, 1), "n"),
    "fill": (slice(1, 2), "value"),
    "format_float_positional": (slice(0, 1), "x"),
    "format_float_scientific": (slice(0, 1), "x"),
    "gradient": (slice(1, None), ""),
    "linspace": (slice(0, 3), "start stop num"),
    "logspace": (slice(0, 3), "start stop num"),
    "percentile": (slice(1, 2), "q"),
    "quantile": (slice(1, 2), "q"),
    "repeat": (slice(1, 2), "repeats"),
    "round": (slice(1, 2), "decimals"),
}
_READS_IF: dict[str, Callable[..., bool]] = {
    "where": lambda *args: len(args) == 1,
    "real_if_close": lambda x, *_, **__: x.dtype.kind == "c",
    "linalg.norm": lambda x, ord=None, axis=None, *_, **__: (
        ord in (2, -2, "nuc") and (x.ndim if axis is None else np.size(axis)) == 2
    ),
    "linalg.matrix_norm": lambda x, ord=None, **_: ord in (2, -2, "nuc"),
}

# These accept host arrays, and upload them.
UPLOADS = words(
    """add.at allclose append atleast_1d atleast_2d atleast_3d corrcoef cov delete einsum gradient
    intersect1d isclose ix_ linspace logspace maximum.at minimum.at percentile polyval put quantile
    setdiff1d setxor1d take take_along_axis"""
)
# The positions of size arguments. The host needs them, so they must not be device arrays.
_SIZE_FIRST = words(
    """bartlett blackman empty eye full hamming hanning identity indices ones tri tril_indices
    triu_indices zeros"""
)
_SIZE_SECOND = words(
    """argpartition array_split broadcast_to diag diagflat diff dsplit hsplit pad partition resize
    split tile tril triu vander vsplit"""
)
SIZE_ARGUMENTS = dict.fromkeys(_SIZE_FIRST, slice(0, 1)) | dict.fromkeys(_SIZE_SECOND, slice(1, 2))
SIZE_ARGUMENTS["reshape"] = slice(1, None)
CALLS_BACK = words("apply_along_axis apply_over_axes fromfunction")
# How many leading arguments must be arrays, where NumPy would take a number or a list.
ARRAY_ARGUMENTS = dict.fromkeys(
    words(
        """all amax amin any argmax argmin argsort argwhere clip count_nonzero cumprod cumsum flip
        flatnonzero linalg.norm linalg.vector_norm max mean median min nanmax nanmean nanmin nansum
        ones_like permute_dims prod ravel reshape sort squeeze std sum transpose unique var
        zeros_like"""
    ),
    1,
) | dict.fromkeys(
    words(
        """array_equal convolve correlate digitize dot inner intersect1d linalg.outer meshgrid outer
        setdiff1d setxor1d union1d"""
    ),
    2,
)
# These return a 0-d device array where NumPy returns a Python number.
GIVES_ARRAYS = words("allclose array_equal array_equiv count_nonzero")
RANDOM_DTYPE = {f"random.{name}" for name in words("normal rand randn random_sample uniform")}
MISSING = words(
    """asmatrix block bmat geomspace histogram_bin_edges insert linalg.multi_dot matvec
    nanpercentile nanquantile polyder polydiv polyint spacing vecmat"""
)
METHODS = words(
    """all any argmax argmin argpartition argsort astype choose clip compress conj conjugate copy
    cumprod cumsum diagonal dot fill flatten max mean min nonzero partition prod put ravel repeat
    reshape round searchsorted sort squeeze std sum swapaxes take trace transpose var view"""
)

_ALL = _READS.union(
    _STATUS_READS, CALLS_BACK, _READ_ARGUMENTS, _READS_IF, UPLOADS, SIZE_ARGUMENTS, GIVES_ARRAYS
)


def is_special(name: str) -> bool:
    """Whether a call needs more than running NumPy's function on the values."""
    return name in _ALL or name.startswith(("random.", "testing."))


def reads(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether CuPy copies to the host in this call."""
    if name in _READ_ARGUMENTS:
        positions, keywords = _READ_ARGUMENTS[name]
        library = library_among((args[positions], [kwargs.get(key) for key in keywords.split()]))
        return library is not None and library.device != "cpu"
    if name in _READS_IF:
        return _READS_IF[name](*args, **kwargs)
    return name in _READS or name in _STATUS_READS or name.startswith("testing.")
