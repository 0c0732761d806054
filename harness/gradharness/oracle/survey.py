"""Measuring the elements around a fault one by one, so that a finding can show them."""

import math

import numpy as np

from gradharness.core.leaves import Leaf
from gradharness.oracle.comparison import Mismatch
from gradharness.oracle.coordinates import Coordinates, Index, Vector, norm, truncated
from gradharness.oracle.verify import Verdict
from gradharness.oracle.wording import window

_MANY, _SOME, _FEW = 144, 9, 4  # elements of a leaf to measure, at four evaluations each
_CHEAP = 2000  # coordinates, up to which an evaluation counts as cheap


def is_cheap(scale: Vector) -> bool:
    return scale.size <= _CHEAP


def survey(verdict: Verdict, space: Coordinates, scale: Vector, *, brief: bool) -> Mismatch | None:
    """Return the wrong elements around the verdict's coordinate, if any is wrong by itself."""
    count = _SOME if brief or not verdict.claim.f.is_float64 else _MANY
    count = count if is_cheap(scale) else _FEW
    if verdict.coordinate is None:
        return None
    claim, step = verdict.claim, verdict.gap.step
    leaf, centre = space.element(verdict.coordinate)
    found = np.asarray(space.part(claim.gradient, leaf))
    right, allowed = np.full(found.shape, np.nan, found.dtype), np.full(found.shape, np.nan)
    for index in _indices_to_measure(leaf, centre, verdict.alone, count):
        parts, error_bars = [], []
        for coordinate in space.of_element(leaf, index):
            length = abs(verdict.direction[coordinate]) or scale[coordinate]
            if not length:
                parts.append(claim.gradient[coordinate])
                continue
            unit = np.zeros(scale.size, like=scale)
            unit[coordinate] = length = truncated(np.array([length]))[0]
            value, error_bar = _partial(verdict, unit, step)
            parts.append(value / length)
            error_bars.append(error_bar / length)
        if error_bars:
            right[index] = complex(*parts) if len(parts) == 2 else parts[0]
            allowed[index] = sum(error_bars) + claim.rtol * abs(right[index]) + claim.atol
    error = np.abs(found - right)
    excess = np.where(error == 0, 0, error / allowed)
    return Mismatch(leaf.path, found, right, allowed, excess) if (excess > 1).any() else None


def _partial(verdict: Verdict, unit: Vector, step: float) -> tuple[float, float]:
    """Return one partial derivative and its error bar."""
    claim, f = verdict.claim, verdict.claim.f
    if not f.is_float64:
        gap = claim.gap(unit)
        return gap.right, gap.error_bar
    near, far = f.central_difference(unit, step), f.central_difference(unit, 4 * step)
    value = float(claim.cotangent @ near)
    noise = norm(claim.noise[far != 0]) / step
    return value, 4 * (abs(float(claim.cotangent @ far) - value) + noise)


def _indices_to_measure(leaf: Leaf, centre: Index, alone: bool, count: int) -> list[Index]:
    shape = leaf.value.shape
    if leaf.value.size <= count:
        return list(np.ndindex(shape))
    if alone:
        return [centre]
    spans = window(shape, centre, math.isqrt(count) if len(shape) > 1 else count)
    offsets = np.ndindex(*(span.stop - span.start for span in spans))
    return [tuple(s.start + i for s, i in zip(spans, offset, strict=True)) for offset in offsets]
