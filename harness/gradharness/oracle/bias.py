"""In 16 bits, an error of the array as a whole.

What each element must be allowed there adds up to a third of its size. But rounding errors jump
about from point to point, and a fault does not, so over all elements a much smaller one shows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradharness.core.dtypes import HostArray
from gradharness.oracle.rounding import (
    Mismatch,
    Probe,
    Values,
    magnitude,
    mismatch,
    ulps,
    underflow,
)

_TRUE_ZERO = 1e3  # An error this many times the right value is what is left of terms that cancel.


class Bias(NamedTuple):
    size: float  # relative to the array's
    mismatch: Mismatch


def biases(found: Values, right: Values, probe: Probe, precision: float) -> Iterator[Bias]:
    errors = {path: _size(found[path] - y) for path, y in right.items() if y.dtype.kind in "fc"}
    sizes = {path: _size(right[path]) for path in errors}
    floors = {path: ulps(precision) * sizes[path] + underflow(found[path]) for path in errors}
    suspects = [path for path in errors if floors[path] < errors[path] < _TRUE_ZERO * sizes[path]]
    if not suspects or probe.right is None:
        return
    scatter, moved = probe.scatter(precision), probe.conditioning(precision)
    cancelled = probe.cancellation(precision)  # Saturation, as of 1 - tanh(x) ** 2, has no scatter.
    for path in suspects:
        noise = max(_size(scatter[path]), _size(cancelled[path]))
        allowed = max(floors[path], 4 * noise + _size(moved[path]) / 4)
        if errors[path] > allowed:
            wrong = mismatch(path, found[path], right[path], np.asarray(allowed))
            yield from [Bias(errors[path] / sizes[path], wrong)] if wrong else []


def _size(array: HostArray) -> float:
    """The root mean square of the finite elements."""
    return float(
        np.sqrt(np.square(magnitude(np.asarray(array)), dtype=float).sum() / (array.size or 1))
    )
