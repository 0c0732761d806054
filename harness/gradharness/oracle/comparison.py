"""Comparing two computations of the same arrays, element by element.

Most pairs agree to a few units in the last place. For one that does not, the allowance is widened
by what rounding is measured to do to each element, so that no tolerance has to be guessed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradharness.dtypes import HostArray
from gradharness.oracle.rounding import Arrays, Mismatch, Probe, magnitude, mismatch, ulps
from gradharness.oracle.surface import FLOAT64
from gradharness.problem import Tolerance

FLOAT32, TF32, BFLOAT16 = 2.0**-23, 2.0**-10, 2.0**-7
_SATURATED = 1e-9  # 1 - tanh(x) ** 2 is zero in float32, and too small for float64 to show noise.


class Comparison(NamedTuple):
    mismatches: list[Mismatch]
    precision: float  # that the computation was found to work in
    looseness: float  # the largest error that was let pass, relative to the largest element


def compare(
    found: Arrays,
    right: Arrays,
    precision: float,
    coarsest: float,
    probe: Probe | None,
    tolerance: Tolerance,
) -> Comparison:
    """`coarsest` is the precision that arithmetic may fall to, if it is seen to."""
    rtol = ulps(precision) if tolerance.rtol is None else tolerance.rtol
    relative = {path: magnitude(array) for path, array in right.items()}
    allowed = {}
    for path, size in relative.items():
        # A small element is often the difference of typical ones, and as uncertain as they are.
        typical = ulps(precision) * size.mean() if size.size else 0.0
        atol = typical + _underflow(found[path]) if tolerance.atol is None else tolerance.atol
        allowed[path] = size * rtol + atol if right[path].dtype.kind in "fc" else np.zeros(())
    wrong = _mismatches(found, right, allowed)
    if not wrong or tolerance.atol is not None or probe is None:
        return Comparison(wrong, precision, rtol)
    for extra, worked_in in _allowances(found, right, precision, coarsest, probe, allowed):
        allowed.update({m.path: allowed[m.path] + extra[m.path] for m in wrong})
        precision = worked_in
        if not (wrong := _mismatches(found, {m.path: m.right for m in wrong}, allowed)):
            break
    largest = max(float(size.max(initial=0)) for size in relative.values())
    error = max(float(_error(found[path], right[path]).max(initial=0)) for path in right)
    return Comparison(wrong, precision, error / largest if largest else 0.0)


def _allowances(
    found: Arrays, right: Arrays, precision: float, coarsest: float, probe: Probe, so_far: Arrays
) -> Iterator[tuple[Arrays, float]]:
    """What else may be allowed, cheapest first. Each costs a few evaluations."""
    if precision > FLOAT64:
        flushed = {p: (found[p] == 0) * _SATURATED * (right[p].dtype.kind in "fc") for p in right}
        yield flushed, precision
    if probe.right is None:
        return
    yield {path: 4 * moved for path, moved in probe.conditioning(precision).items()}, precision
    yield {path: 12 * noise for path, noise in probe.cancellation(precision).items()}, precision
    scatter = probe.scatter(precision)
    sizes = {path: magnitude(array) for path, array in right.items()}
    level = max(
        _typical(scatter[path]) / (_typical(sizes[path]) or np.inf)
        if _typical(scatter[path]) > _typical(so_far[path]) / 2
        else 0.0
        for path in right
    )
    limit = max(ulps(coarsest), 16 * ulps(precision))
    yield {p: np.minimum(6 * scatter[p], limit * sizes[p].max(initial=0)) for p in right}, precision
    coarser = min(next((p for p in (FLOAT32, TF32) if level < p), BFLOAT16), coarsest)
    if level and coarser > precision:
        moved = probe.conditioning(coarser)
        plain = {path: ulps(coarser) * (size + _typical(size)) for path, size in sizes.items()}
        yield {path: plain[path] + 4 * moved[path] for path in right}, coarser


def _mismatches(found: Arrays, right: Arrays, allowed: Arrays) -> list[Mismatch]:
    return [m for path in right if (m := mismatch(path, found[path], right[path], allowed[path]))]


def _error(found: HostArray, right: HostArray) -> HostArray:
    return magnitude(found - right) if right.dtype.kind in "fc" else np.zeros(())


def _typical(sizes: HostArray) -> float:
    positive = np.asarray(sizes)[sizes > 0]
    return float(np.median(positive)) if positive.size else 0.0


def _underflow(array: HostArray) -> float:
    """Devices flush what is smaller to zero. In float16, subnormal numbers are everyday values."""
    if array.dtype.kind not in "fc":
        return 0.0
    limits = np.finfo(array.dtype)
    return 8 * float(limits.smallest_subnormal if limits.bits == 16 else limits.smallest_normal)
