"""Leaves as one real vector, and back.

A complex number is two coordinates. In torch's convention a complex gradient is then simply the
gradient by those two.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from gradharness.core.dtypes import HostArray, is_complex, round_to
from gradharness.core.leaves import Leaf

Vector: TypeAlias = npt.NDArray[np.float64]
Mask: TypeAlias = npt.NDArray[np.bool_]
Index: TypeAlias = tuple[int, ...]

MIRRORED = ("symmetric", "spd")


def as_vector(arrays: Iterable[HostArray]) -> Vector:
    """It may share memory with the arrays."""
    parts = [
        np.ravel(array).astype(complex if np.iscomplexobj(array) else float, copy=False).view(float)
        for array in arrays
    ]
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0), *parts])


def within_domain(leaf: Leaf, gradient: HostArray) -> HostArray:
    """The gradient by the free elements. A symmetric matrix is stored in its lower triangle."""
    if not is_complex(leaf.dtype):
        gradient = gradient.real
    elif not np.iscomplexobj(gradient):
        gradient = gradient.astype(complex)
    if leaf.domain is None:
        return gradient
    if leaf.domain in MIRRORED:
        gradient = gradient + np.tril(_adjoint(leaf, gradient), -1)
    return np.where(_free(leaf), gradient, 0)


def mirrored(leaf: Leaf, values: HostArray) -> HostArray:
    """`values`, with a symmetric matrix made whole from its lower triangle."""
    if leaf.domain not in MIRRORED:
        return values
    return np.where(_free(leaf), values, _adjoint(leaf, values))


def _free(leaf: Leaf) -> HostArray:
    every = np.ones(leaf.value.shape, bool)
    return np.triu(every) if leaf.domain == "upper" else np.tril(every)


def _adjoint(leaf: Leaf, matrix: HostArray) -> HostArray:
    return matrix.mT.conj() if _is_hermitian(leaf) else matrix.mT


def _is_hermitian(leaf: Leaf) -> bool:
    return is_complex(leaf.dtype) and np.array_equal(leaf.value, leaf.value.mT.conj())


class Coordinates:
    """The leaves named in `moving`, end to end. The others stay as they are."""

    def __init__(self, leaves: Sequence[Leaf], moving: Collection[str]) -> None:
        self.leaves = leaves
        self.moving = [leaf for leaf in leaves if leaf.path in moving and leaf.value.size]
        ends = accumulate((leaf.value.size * _width(leaf) for leaf in self.moving), initial=0)
        self.spans = {
            leaf.path: slice(*span) for leaf, span in zip(self.moving, pairwise(ends), strict=True)
        }
        self.point = as_vector(leaf.value for leaf in self.moving)

    def part(self, vector: Vector, leaf: Leaf) -> HostArray:
        """A view of one leaf's coordinates, in its shape."""
        numbers = vector[self.spans[leaf.path]]
        return (numbers.view(complex) if _width(leaf) == 2 else numbers).reshape(leaf.value.shape)

    def leaves_at(self, point: Vector) -> list[Leaf]:
        def moved(leaf: Leaf) -> Leaf:
            values = mirrored(leaf, self.part(point, leaf))
            exact = values.dtype == leaf.value.dtype
            return replace(leaf, value=values if exact else round_to(values, leaf.dtype))

        return [moved(leaf) if leaf.path in self.spans else leaf for leaf in self.leaves]

    def vector(self, moves: Mapping[str, HostArray]) -> Vector:
        """A direction. What it holds for a mirrored element is not read."""
        return as_vector(moves[leaf.path] for leaf in self.moving)

    def covector(self, gradients: Mapping[str, HostArray]) -> Vector:
        return as_vector(within_domain(leaf, gradients[leaf.path]) for leaf in self.moving)

    def element(self, coordinate: int) -> tuple[Leaf, Index]:
        leaf = next(leaf for leaf in self.moving if coordinate < self.spans[leaf.path].stop)
        offset = (coordinate - self.spans[leaf.path].start) // _width(leaf)
        return leaf, tuple(map(int, np.unravel_index(offset, leaf.value.shape)))

    def of_element(self, leaf: Leaf, index: Index) -> range:
        offset = int(np.ravel_multi_index(index, leaf.value.shape)) if index else 0
        first = self.spans[leaf.path].start + offset * _width(leaf)
        return range(first, first + _width(leaf))

    def scale(self, least: float | None = None) -> Vector:
        """How far a step of 1 moves each coordinate; 0 for one that may not move.

        That is its own size plus `least`, which by default is the typical size in its leaf.
        """
        scale = np.abs(self.point)
        for leaf in self.moving:
            span = self.spans[leaf.path]
            part = scale[span]
            total = part.sum()
            held = None if np.isfinite(total) else ~np.isfinite(part)
            if held is not None:
                part[held] = 0
                total = part.sum()
            typical = total / part.size or 1.0
            if least == 0:
                part[part == 0] = typical
            else:
                part += typical if least is None else least
            if held is not None:
                part[held] = 0
            if leaf.bounds and _width(leaf) == 1:
                _keep_within(part, self.point[span], *leaf.bounds)
            if leaf.domain:
                self._hold_dependents(scale, leaf)
        return scale

    def _hold_dependents(self, scale: Vector, leaf: Leaf) -> None:
        part = self.part(scale, leaf)
        part[~_free(leaf)] = 0
        if leaf.domain in MIRRORED and _is_hermitian(leaf):
            np.einsum("...ii->...i", part).imag = 0

    def clipped(self, point: Vector) -> Vector:
        """`point`, where a move out of a leaf's bounds is made the other way."""
        point = point.copy()
        for leaf in self.moving:
            if leaf.bounds and _width(leaf) == 1:
                old, new = self.point[self.spans[leaf.path]], point[self.spans[leaf.path]]
                outside = (new < leaf.bounds[0]) | (new > leaf.bounds[1])
                new[outside] = (2 * old - new)[outside]
        return point


def _keep_within(scale: Vector, point: Vector, low: float, high: float) -> None:
    """No step is over a quarter. A value that is on a bound has to cross it, to be seen at all."""
    room = np.minimum(point - low, high - point)
    np.minimum(scale, np.maximum(3 * room, scale / 1024), out=scale, where=room > 0)


def _width(leaf: Leaf) -> int:
    return 2 if is_complex(leaf.dtype) else 1
