"""Draw the values of array inputs. They depend on the seed and the path, not on the backend."""

import math
import zlib
from collections.abc import Mapping

import numpy as np

from gradharness.cases.errors import Invalid
from gradharness.cases.schema.inputs import ArraySpec
from gradharness.core.dtypes import HostArray, epsilon, is_complex, round_to, widest
from gradharness.core.leaves import Leaf, fits_in_outline


def leaf_of(path: str, spec: ArraySpec, dims: Mapping[str, int], seed: int) -> Leaf:
    bounds = spec.bounds(dims)
    if spec.value is None:
        value = conformed(drawn(spec, dims, generator(seed, path)), spec, dims)
    else:
        value = round_to(spec.value, spec.dtype)
        if not _in_domain(value, spec):
            raise Invalid(f"is not {spec.domain}, as its `domain` says", "value")
        free = value[np.broadcast_to(_triangle(value, spec), value.shape)]
        if bounds and not ((bounds[0] <= free.real) & (free.real <= bounds[1])).all():
            bounds = None  # The range is then only for fuzzing.
    return Leaf(
        path, value, spec.dtype, spec.device, spec.layout, spec.differentiated, spec.domain, bounds
    )


def outline_of(path: str, spec: ArraySpec, dims: Mapping[str, int], seed: int) -> Leaf:
    """Return a leaf of any size. If it is large it is zeros; an index ends in its highest value."""
    shape, bounds = spec.example_shape(dims), spec.bounds(dims)
    if not fits_in_outline(math.prod(shape), inexact=spec.inexact):
        zeros = np.broadcast_to(round_to(0, spec.dtype), shape)
        return Leaf(path, zeros, spec.dtype, spec.device, grad=spec.differentiated)
    leaf = leaf_of(path, spec, dims, seed)
    if bounds and not spec.inexact and spec.value is None and leaf.value.size:
        leaf.value.flat[-1] = _representable(spec, *bounds)[1]
    return leaf


def generator(seed: int, path: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(path.encode(errors="replace"))])


def drawn(spec: ArraySpec, dims: Mapping[str, int], rng: np.random.Generator) -> HostArray:
    """Draw independent elements: uniform in the range if there is one, else standard normal."""
    shape, bounds = spec.drawn_shape(dims), spec.bounds(dims)
    if 0 in shape:
        return np.zeros(shape, widest(spec.dtype))
    if bounds and not spec.inexact:
        return np.asarray(rng.integers(math.ceil(bounds[0]), math.ceil(bounds[1]), shape))
    size = (1 + is_complex(spec.dtype), *shape)
    parts = rng.uniform(*bounds, size) if bounds else rng.standard_normal(size)
    if not spec.inexact:
        return np.asarray(parts[0] > 0 if spec.dtype == "bool" else np.rint(parts[0]))
    return np.asarray(parts[0] + 1j * parts[1] if is_complex(spec.dtype) else parts[0])


def conformed(values: HostArray, spec: ArraySpec, dims: Mapping[str, int]) -> HostArray:
    """Return nearby values that satisfy the input's dtype, range, domain and layout."""
    if not values.size:
        return round_to(values, spec.dtype)
    bounds = spec.bounds(dims)
    if spec.layout == "broadcast":
        free_axes = values.shape[:-2] if spec.domain else values.shape
        if (axis := next((a for a, n in enumerate(free_axes) if n > 1), None)) is not None:
            values = np.broadcast_to(values.take([0], axis), values.shape)
    if spec.domain == "spd":
        values = _positive_definite(values, bounds)
    values = round_to(values, spec.dtype)
    if bounds:
        low, high = _representable(spec, *bounds)
        # A Hermitian matrix has imaginary parts of both signs, whatever the range.
        both = is_complex(spec.dtype) and spec.domain != "spd"
        for part in (values.real, values.imag) if both else (values.real,):
            np.clip(part, low, high, out=part)
    if spec.domain in {"symmetric", "spd"}:
        values = _hermitian(values)
    return round_to(np.where(_triangle(values, spec), values, 0), spec.dtype)


def _representable(spec: ArraySpec, low: float, high: float) -> tuple[float, float]:
    """Return bounds just inside [low, high) that the dtype can represent."""
    if not spec.inexact:
        return math.ceil(low), math.ceil(high) - 1

    def inwards(end: float, direction: int) -> float:
        step = max(abs(end) * epsilon(spec.dtype) / 4, 1e-300)
        for doubling in range(1000):
            near = float(round_to(end + direction * step * (2**doubling - 1), spec.dtype).real)
            if (near >= low) if direction > 0 else (near < high):
                break
        return near

    first, last = inwards(low, 1), inwards(high, -1)
    if first > last:
        raise Invalid(f"no {spec.dtype} lies in [{low}, {high})", "range")
    return first, last


def _positive_definite(values: HostArray, bounds: tuple[float, float] | None) -> HostArray:
    """Return a well-conditioned matrix, which stays positive definite if rounded or perturbed."""
    n = values.shape[-1]
    if bounds is None:
        return np.asarray(values @ values.mT.conj() / n + np.eye(n))
    low, high = bounds
    unit = (values.real - low) / (high - low)
    floor = max(low, 0)
    return np.asarray(floor + (high - floor) * (unit @ unit.mT / n + np.eye(n)) / 2)


def _hermitian(values: HostArray) -> HostArray:
    rows, columns = np.indices(values.shape[-2:])
    mirrored = np.where(rows > columns, values, values.mT.conj())
    return np.where(rows == columns, values.real, mirrored)


def _triangle(values: HostArray, spec: ArraySpec) -> HostArray:
    """Return the mask of the elements that the domain allows to be non-zero."""
    if spec.domain not in {"lower", "upper"}:
        return np.array(True)
    rows, columns = np.indices(values.shape[-2:])
    return np.asarray(rows >= columns if spec.domain == "lower" else rows <= columns)


def _in_domain(values: HostArray, spec: ArraySpec) -> bool:
    if spec.domain not in {"symmetric", "spd"}:
        return not np.where(_triangle(values, spec), 0, values).any()
    if not np.array_equal(values, _hermitian(values), equal_nan=spec.inexact):
        return False
    wide = values.astype(widest(spec.dtype))
    return spec.domain != "spd" or bool(
        np.isfinite(wide).all() and (np.linalg.eigvalsh(wide) > 0).all()
    )
