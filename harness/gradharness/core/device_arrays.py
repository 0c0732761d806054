"""Arrays that stay in a GPU's memory, where NumPy's functions then work on them.

A large model's parameters, gradients and directions are held so. The checks treat them as any
`HostArray`, with two rules: make a new array with `like=`, and use `as_array` for `np.asarray`.
Code that breaks either is still right, but copies to the host.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import numpy.typing as npt
from numpy.lib.mixins import NDArrayOperatorsMixin


class DeviceArray(NDArrayOperatorsMixin, ABC):
    """What a backend's array offers beside NumPy's dispatch protocols."""

    @abstractmethod
    def rounded(self, dtype: str) -> npt.NDArray[Any]:
        """Return a new array as `round_to` does, for a real floating dtype."""

    @abstractmethod
    def random_factors(self, seed: int) -> npt.NDArray[Any]:
        """Return an array of this shape: random numbers of both signs, from 1/2 to 1 in size."""


def as_array(values: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> npt.NDArray[Any]:
    """Like `np.asarray`, but a device's array stays there."""
    if not isinstance(values, DeviceArray):
        return np.asarray(values, dtype)
    array = cast(npt.NDArray[Any], values)
    return array if dtype is None else array.astype(dtype, copy=False)


def host_elements(arrays: Iterable[npt.NDArray[Any]]) -> int:
    """Return how many elements the host would have to work on."""
    return sum(array.size for array in arrays if not isinstance(array, DeviceArray))
