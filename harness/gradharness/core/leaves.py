"""An array argument, independent of any backend: its values, dtype, place and memory layout."""

import math
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from gradharness.core.dtypes import HostArray, round_to, widest
from gradharness.core.names import Domain, Layout, Place

GAP = 77  # Fills the memory between strided elements: finite, but plainly wrong if it is read.
ALIGNED = 64  # An offset, in elements, that no kernel finds misaligned.
_REUSED_BYTES = 2**20


class View(NamedTuple):
    """An array's properties besides dtype and layout. Only some backends have these."""

    offset: int = 0  # of the first element in the buffer
    conjugated: bool = False  # The buffer holds the conjugates of the values.
    weak: bool = False  # JAX's weak type: it takes the other operand's dtype, as a number does.
    padded: bool = False  # Contiguous rows lie twice their length apart, as in half of a matrix.


PLAIN_VIEW = View()


@dataclass(frozen=True, eq=False)
class Leaf:
    path: str  # "model.scale", "xs[0]"
    value: HostArray  # as `round_to(..., dtype)` leaves it
    dtype: str
    place: Place = "device"
    layout: Layout = "contiguous"
    grad: bool = True
    domain: Domain | None = None
    bounds: tuple[float, float] | None = None
    state: bool = False  # a module's buffer, which the forward pass may update
    view: View = PLAIN_VIEW
    is_widened: bool = False  # for a reference run, in which f's own casts are widened too
    sharding: Hashable = None  # over a mesh of devices, in the backend's own terms

    def holding(self, values: npt.ArrayLike) -> Self:
        return replace(self, value=round_to(values, self.dtype))

    def widened(self) -> Self:
        """Return the same values in the 64-bit dtype."""
        if (dtype := widest(self.dtype)) == self.dtype:
            return replace(self, is_widened=True)
        # A weak array would be narrowed again by any constant of f's.
        view = self.view._replace(weak=False)
        return replace(self, dtype=dtype, view=view, is_widened=True).holding(self.value)

    def memory(self, *, copy: bool = True) -> tuple[HostArray, tuple[int, ...]]:
        """Return a flat buffer that holds `value` in this layout, and strides in elements."""
        value, (size, strides) = np.asarray(self.value), self.extent()
        if self.layout == "contiguous" and not self.view.padded:
            # torch reads a complex number with instructions that need it aligned to its size.
            shared = not copy and value.flags.writeable and not value.ctypes.data % value.itemsize
            return value.ravel() if shared else self._copy(), strides
        buffer = np.full(size, GAP, dtype=value.dtype)
        byte_strides = [stride * value.itemsize for stride in strides]
        np.lib.stride_tricks.as_strided(buffer, value.shape, byte_strides)[...] = value
        return buffer, strides

    def extent(self) -> tuple[int, tuple[int, ...]]:
        """Return the length of the buffer that this layout needs, and the strides, in elements."""
        shape, strides = self.value.shape, _strides(self.value, self.layout)
        if self.layout == "contiguous" and self.view.padded:
            strides = (*(2 * stride for stride in strides[:-1]), 1)
        size = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        return size if self.value.size else 0, strides

    def _copy(self) -> HostArray:
        """Return the values, flat. Frozen weights reuse the memory of a copy that was dropped.

        Every run copies them, and most of the cost of that is the faults on fresh pages.
        """
        if self.grad or self.value.nbytes < _REUSED_BYTES:
            return self.value.flatten()
        memory = self._spare.pop() if self._spare else np.empty(self.value.size, self.value.dtype)
        copy = np.frombuffer(memory.data, memory.dtype)  # Its views keep it alive, not `memory`.
        weakref.finalize(copy, self._spare.append, memory)
        np.copyto(copy.reshape(self.value.shape), self.value)
        return copy

    @cached_property
    def _spare(self) -> deque[HostArray]:
        return deque(maxlen=1)


def fits_in_outline(size: int, *, inexact: bool) -> bool:
    """Return whether an array keeps its values in a run in outline. Code branches on integers."""
    return size <= (2**16 if inexact else 2**23)


def nearest_layout(shape: Sequence[int], strides: Sequence[int]) -> Layout:
    """Return the named layout that has these strides, given in elements, or else "strided"."""
    axes = [axis for axis, n in enumerate(shape) if n > 1 and 0 not in shape]
    if any(strides[axis] == 0 for axis in axes):
        return "broadcast"
    for layout in ("contiguous", "transposed", "channels_last"):
        expected = _strides(np.broadcast_to(0, shape), layout)
        if all(strides[axis] == expected[axis] for axis in axes):
            return layout
    return "strided"


def _strides(value: HostArray, layout: Layout) -> tuple[int, ...]:
    axes = list(range(value.ndim))  # slowest first
    if layout == "transposed":
        axes[-2:] = reversed(axes[-2:])
    elif layout == "channels_last" and value.ndim >= 3:
        axes.append(axes.pop(1))
    elif layout == "broadcast" and value.size:
        # Only an axis along which nothing varies can share memory: a layout never alters values.
        axes = [axis for axis in axes if _varies(value, axis)]
    step = 2 if layout == "strided" else 1
    strides = [0] * value.ndim
    for rank, axis in enumerate(axes):
        strides[axis] = step * math.prod(max(value.shape[a], 1) for a in axes[rank + 1 :])
    return tuple(strides)


def _varies(value: HostArray, axis: int) -> bool:
    """Return whether the bits differ along an axis. As numbers, -0.0 would equal 0.0."""
    return value.tobytes() != np.broadcast_to(value.take([0], axis), value.shape).tobytes()
