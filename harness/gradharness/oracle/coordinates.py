"""Leaves as one real vector and back, and directions in that space.

A complex number is two coordinates. In torch's convention a complex gradient is then simply the
gradient by those two.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from gradharness.core.device_arrays import DeviceArray, as_array, host_elements
from gradharness.core.dtypes import HostArray, is_complex, round_to
from gradharness.core.leaves import Leaf
from gradharness.core.threads import each, in_chunks, is_one_chunk
from gradharness.oracle.thresholds import SYMMETRY_RTOL

Vector: TypeAlias = npt.NDArray[np.float64]
Mask: TypeAlias = npt.NDArray[np.bool_]
Index: TypeAlias = tuple[int, ...]

MIRRORED = ("symmetric", "spd")


class Stream(IntEnum):
    """The independent streams of random numbers that one seed gives."""

    COTANGENT = 1
    ONE_HOT = 2
    ROUNDING = 3
    DIRECTIONS = 4
    SMOOTHNESS = 5
    NEARBY_POINT = 6
    TANGENT = 7
    KINK_SIDES = 8

    def generator(self, seed: int) -> np.random.Generator:
        return np.random.default_rng([seed, self.value])


def random_direction(rng: np.random.Generator, scale: Vector) -> Vector:
    """Return `scale` times random numbers of both signs, none so small that it hides an error."""
    if isinstance(scale, DeviceArray):
        return truncated(scale * scale.random_factors(int(rng.integers(2**63))))
    direction = np.empty(scale.size)
    seed = None if is_one_chunk(scale) else int(rng.integers(2**63))

    def draw(part: slice) -> None:
        source = rng if seed is None else np.random.default_rng([seed, part.start])
        # Random bits under a fixed exponent: between 1/2 and 1 in size, at a fraction of the cost.
        size = scale[part].size
        bits = source.bit_generator.random_raw((size + 1) // 2).view(np.uint32)[:size]
        bits &= np.uint32(0x807FFFFF)
        bits |= np.uint32(0x3F000000)
        truncated(np.multiply(scale[part], bits.view(np.float32), out=direction[part]))

    in_chunks(draw, scale)
    return direction


def moved(point: Vector, direction: Vector, step: float) -> Vector:
    result = np.empty(point.size, like=point)

    def move(part: slice) -> None:
        np.multiply(direction[part], step, out=result[part])
        result[part] += point[part]

    in_chunks(move, point)
    return result


def sum_and_norm(a: Vector, b: Vector) -> tuple[float, float]:
    """Return those of the terms `a * b`."""

    def of(part: slice) -> tuple[float, float]:
        terms = a[part] * b[part]
        return float(terms.sum()), norm(terms)

    sums, norms = zip(*in_chunks(of, a), strict=True)
    return sum(sums), math.hypot(*norms)


def truncated(direction: Vector) -> Vector:
    """Cut a direction to 16 bits in place, so that adding a step along it does not round."""
    direction.view(np.int64)[...] &= -1 << 37
    return direction


def only(direction: Vector, coordinates: npt.ArrayLike | slice) -> Vector:
    """Return a copy of `direction` with zeros outside these coordinates."""
    chosen = coordinates if isinstance(coordinates, slice) else as_array(coordinates)
    part = np.zeros(direction.size, like=direction)
    part[chosen] = direction[chosen]
    return part


def norm(vector: Vector) -> float:
    total = dot(vector, vector)
    if 1e-280 < total < 1e280 or not vector.size:
        return math.sqrt(total)
    largest = float(np.abs(vector).max())  # The squares left the range of float64.
    return largest * norm(vector / largest) if 0 < largest < math.inf else largest


def dot(a: Vector, b: Vector) -> float:
    """Return the dot product without BLAS, whose threads would spin against the framework's."""
    return float(np.einsum("i,i", a, b))


def is_symmetric(matrix: HostArray, *, conjugate: bool) -> bool:
    """Return whether each matrix on the last two axes equals its transpose, or its adjoint."""
    if matrix.ndim < 2 or matrix.shape != matrix.mT.shape:
        return False
    matrix = matrix.astype(float) if matrix.dtype == bool else matrix  # which can be subtracted

    def close(one: HostArray, other: HostArray) -> bool:
        atol = SYMMETRY_RTOL * float(np.where(np.isfinite(one), np.abs(one), 0).max(initial=0))
        other = other.conj() if conjugate and np.iscomplexobj(other) else other
        with np.errstate(invalid="ignore"):
            return bool(((one == other) | (np.abs(one - other) <= atol)).all())

    # The first row alone rules out most large matrices.
    return close(matrix[..., :1, :], matrix.mT[..., :1, :]) and close(matrix, matrix.mT)


def as_vector(arrays: Iterable[HostArray]) -> Vector:
    """Return the arrays end to end, as real numbers. The result may share their memory."""
    parts = [
        np.ravel(x).astype(complex).view(float) if np.iscomplexobj(x) else np.ravel(x)
        for x in arrays
    ]
    if len(parts) == 1:
        return parts[0].astype(float, copy=False)
    ends = list(accumulate((part.size for part in parts), initial=0))
    vector = np.empty(ends[-1], like=max(parts, key=len, default=None))

    def fill(i: int) -> None:
        vector[ends[i] : ends[i + 1]] = parts[i]

    each(fill, range(len(parts)), host_elements([vector]))
    return vector


def within_domain(leaf: Leaf, gradient: HostArray) -> HostArray:
    """Return the gradient by the free elements: of a symmetric matrix, the lower triangle."""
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
    """Return `values`, with a symmetric matrix made whole from its lower triangle."""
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
        """Return a view of one leaf's coordinates, in its shape."""
        numbers = vector[self.spans[leaf.path]]
        return (numbers.view(complex) if _width(leaf) == 2 else numbers).reshape(leaf.value.shape)

    def leaves_at(self, point: Vector) -> list[Leaf]:
        def at_point(leaf: Leaf) -> Leaf:
            values = mirrored(leaf, self.part(point, leaf))
            exact = values.dtype == leaf.value.dtype
            return replace(leaf, value=values if exact else round_to(values, leaf.dtype))

        return [at_point(leaf) if leaf.path in self.spans else leaf for leaf in self.leaves]

    def vector(self, moves: Mapping[str, HostArray]) -> Vector:
        """Return a direction, given each leaf's part. Mirrored elements are never read."""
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
        """Return how far a step of 1 moves each coordinate; 0 for one that may not move.

        That is its own size plus `least`, which by default is the typical size in its leaf.
        """
        scale = np.empty(self.point.size, like=self.point)

        def fill(leaf: Leaf) -> None:
            span = self.spans[leaf.path]
            part = np.abs(self.point[span], out=scale[span])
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

        each(fill, self.moving, host_elements([scale]))
        return scale

    def _hold_dependents(self, scale: Vector, leaf: Leaf) -> None:
        part = self.part(scale, leaf)
        part[~_free(leaf)] = 0
        if leaf.domain in MIRRORED and _is_hermitian(leaf):
            np.einsum("...ii->...i", part).imag = 0

    def within_bounds(self, point: Vector) -> Vector:
        """Return `point`, with each move out of a leaf's bounds made the other way instead."""
        point = point.copy() if any(leaf.bounds for leaf in self.moving) else point
        for leaf in self.moving:
            if leaf.bounds and _width(leaf) == 1:
                old, new = self.point[self.spans[leaf.path]], point[self.spans[leaf.path]]
                outside = (new < leaf.bounds[0]) | (new > leaf.bounds[1])
                new[outside] = (2 * old - new)[outside]
        return point


def _keep_within(scale: Vector, point: Vector, low: float, high: float) -> None:
    """Shrink `scale` so that steps of up to a quarter stay in bounds.

    A value that is on a bound has to cross it, or it would not be checked at all.
    """
    room = np.minimum(point - low, high - point)
    np.minimum(scale, np.maximum(3 * room, scale / 1024), out=scale, where=room > 0)


def _width(leaf: Leaf) -> int:
    return 2 if is_complex(leaf.dtype) else 1
