"""After a wrong verdict: the right gradient of the elements around the fault, one by one."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradharness.core.leaves import Leaf
from gradharness.oracle.coordinates import Coordinates, Index, Vector
from gradharness.oracle.locate import only, worst_coordinate
from gradharness.oracle.rounding import Mismatch
from gradharness.oracle.rounds import Verdict
from gradharness.oracle.surface import norm, shortened
from gradharness.oracle.wording import window

_MANY, _SOME, _FEW = 144, 9, 4  # elements of a leaf to measure, at four evaluations each
_CHEAP = 2000  # coordinates, up to which an evaluation is taken to be
_LEAVES = 3


def faults(
    verdict: Verdict, space: Coordinates, scale: Vector, *, brief: bool
) -> Iterator[Mismatch]:
    """The leaf of the verdict's coordinate first, then a few others that are wrong."""
    if verdict.coordinate is None:
        return
    claim, gap = verdict.claim, verdict.gap
    count = _SOME if brief or not claim.surface.is_wide else _MANY
    count = count if scale.size <= _CHEAP else _FEW
    blamed, _ = space.element(verdict.coordinate)
    if first := _survey(verdict, space, scale, count):
        yield first
    others = [] if verdict.alone or not first else [x for x in space.moving if x is not blamed]
    named, count = 1, min(count, _MANY // 4)
    for leaf in others:
        direction = only(verdict.direction, space.spans[leaf.path])
        residual = claim.residual(direction, gap.step) if direction.any() else 0.0
        if abs(residual) > gap.bar + claim.rtol * gap.size:
            part = gap._replace(right=gap.found + residual)
            coordinate, alone = worst_coordinate(claim, direction, part)
            if other := _survey(
                replace(verdict, coordinate=coordinate, alone=alone), space, scale, count
            ):
                yield other
                named += 1
        if named == _LEAVES:
            break


def _survey(verdict: Verdict, space: Coordinates, scale: Vector, count: int) -> Mismatch | None:
    assert verdict.coordinate is not None
    claim, step = verdict.claim, verdict.gap.step
    leaf, centre = space.element(verdict.coordinate)
    found = space.part(claim.gradient, leaf)
    right, allowed = np.full(found.shape, np.nan, found.dtype), np.full(found.shape, np.nan)
    for index in _chosen(leaf, centre, verdict.alone, count):
        parts, bars = [], []
        for coordinate in space.of_element(leaf, index):
            length = abs(verdict.direction[coordinate]) or scale[coordinate]
            if not length:
                parts.append(claim.gradient[coordinate])
                continue
            unit = np.zeros(scale.size)
            unit[coordinate] = length = shortened(np.array([length]))[0]
            value, bar = _partial(verdict, unit, step)
            parts.append(value / length)
            bars.append(bar / length)
        if bars:
            right[index] = complex(*parts) if len(parts) == 2 else parts[0]
            allowed[index] = sum(bars) + claim.rtol * abs(right[index]) + claim.atol
    error = np.abs(found - right)
    excess = np.where(error == 0, 0, error / allowed)
    return Mismatch(leaf.path, found, right, allowed, excess) if (excess > 1).any() else None


def _partial(verdict: Verdict, unit: Vector, step: float) -> tuple[float, float]:
    """One partial derivative and its error bar."""
    claim, surface = verdict.claim, verdict.claim.surface
    if not surface.is_wide:
        gap = claim.gap(unit, surface.slope(unit))
        return gap.right, gap.bar
    near, far = surface.secant(unit, step), surface.secant(unit, 4 * step)
    value = float(claim.cotangent @ near)
    noise = norm(claim.noise[far != 0]) / step
    return value, 4 * (abs(float(claim.cotangent @ far) - value) + noise)


def _chosen(leaf: Leaf, centre: Index, alone: bool, count: int) -> list[Index]:
    shape = leaf.value.shape
    if leaf.value.size <= count:
        return list(np.ndindex(shape))
    if alone:
        return [centre]
    spans = window(shape, centre, math.isqrt(count) if len(shape) > 1 else count)
    offsets = np.ndindex(*(span.stop - span.start for span in spans))
    return [tuple(s.start + i for s, i in zip(spans, offset, strict=True)) for offset in offsets]
