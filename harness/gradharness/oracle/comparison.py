"""Comparing two computations of the same arrays, element by element.

Most pairs agree to a few units in the last place. For one that does not, the allowance is widened
by what rounding is measured to do to each element, so that no tolerance has to be guessed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradharness.core.dtypes import HostArray
from gradharness.oracle.bias import biases
from gradharness.oracle.rounding import (
    Mismatch,
    Probe,
    Values,
    magnitude,
    mismatch,
    ulps,
    underflow,
)
from gradharness.oracle.surface import BFLOAT16, FLOAT32, FLOAT64, TF32
from gradharness.oracle.thresholds import Tolerance

_SATURATED = 3e-8  # 1 - tanh(x) ** 2 is zero in float32, and too small for float64 to show noise.
_LOST = 1e-2  # of the largest element
_VANISHING = 1e-6  # Beside a narrower dtype's rounding, what is this small is float64's zero.


@dataclass(frozen=True)
class Standard:
    """What two arrays are held to."""

    precision: float
    tolerance: Tolerance
    probe: Probe | None = None
    coarsest: float = 0.0  # a precision that arithmetic may fall to, if it is seen to
    known: float = 0.0  # one that it is known to fall to
    # Whether the very code that gave `found` is right in float64.
    right_in_float64: Callable[[], bool] = bool
    literal: bool = False  # `right` is meant for this very point, even if that is on a kink
    firm: bool = False  # `right` is the truth at the user's own point: a given `rtol` must hold


class Comparison(NamedTuple):
    mismatches: list[Mismatch]
    precision: float  # that the computation was found to work in
    looseness: float  # the largest error that was let pass, relative to the largest element
    lost: bool = False  # whether that is too much to verify anything, and conditioning is no excuse


def compare(found: Values, right: Values, standard: Standard) -> Comparison:
    comparison, precision = _by_element(found, right, standard), standard.precision
    derived = standard.firm and standard.tolerance == Tolerance() and not standard.literal
    if comparison.mismatches or precision < TF32 or not derived or standard.probe is None:
        return comparison
    if not (biased := list(biases(found, right, standard.probe, precision))):
        return comparison
    # Right code can be biased a little, by a constant that is rounded alike at every point.
    excusable = precision**0.5 if standard.right_in_float64() else 0.0
    wrong = [bias.mismatch for bias in biased if bias.size > excusable]
    return Comparison(wrong, precision, max(bias.size for bias in biased), lost=not wrong)


def _by_element(found: Values, right: Values, standard: Standard) -> Comparison:
    precision, tolerance = standard.precision, standard.tolerance
    allowed = {path: _plain(found[path], right[path], precision, tolerance) for path in right}
    wrong = _mismatches(found, right, allowed)
    if not wrong or tolerance.atol is not None or standard.probe is None:
        return Comparison(wrong, precision, 0.0)
    largest = max(float(magnitude(array).max(initial=0)) for array in right.values())
    most = precision**0.5 * (largest or 1) if standard.literal else np.inf
    firm = standard.firm and tolerance.rtol is not None
    noise = min(512 * FLOAT64 / precision, 1)  # of float64, as a share of this dtype's
    excuses = 0
    for extra, implied in _allowances(found, right, standard, standard.probe, allowed):
        precision, excuses = implied, excuses + 1
        for path in (m.path for m in wrong if _inexact(m.right)):
            more = np.minimum(extra[path], most)
            if firm:  # Only a zero, of which `rtol` says nothing, is still allowed its rounding.
                more = more * (magnitude(right[path]) <= noise * more)
            allowed[path] = allowed[path] + more
        if not (wrong := _mismatches(found, {m.path: m.right for m in wrong}, allowed)):
            break
    error = max(float(_error(found[path], right[path]).max(initial=0)) for path in right)
    # Where `right` is no more than float64's own rounding, it is a zero, and has no digits to lose.
    blurred = max(float(np.max(array, initial=0)) for array in allowed.values())
    looseness = error / largest if largest > blurred * FLOAT64 / standard.precision else 0.0
    bearable = max(_LOST, 3 * precision**0.5, 2 * (tolerance.rtol or 0))
    lost = excuses > 1 and bearable < looseness < 1 / _VANISHING  # The first is conditioning.
    return Comparison(wrong, precision, looseness, lost)


def within(found: Values, right: Values, rtol: float, atol: float | None = None) -> bool:
    return not compare(found, right, Standard(FLOAT64, Tolerance(rtol, atol))).mismatches


def _plain(found: HostArray, right: HostArray, precision: float, given: Tolerance) -> HostArray:
    if not _inexact(right) or not right.size:
        return np.zeros(())
    allowed = magnitude(right)
    rtol = ulps(precision) if given.rtol is None else given.rtol
    # A small element is often the difference of typical ones, and as uncertain as they are.
    typical = max(rtol, ulps(precision)) * allowed.mean() + underflow(found)
    allowed *= rtol
    allowed += typical if given.atol is None else given.atol
    return allowed


def _allowances(
    found: Values, right: Values, standard: Standard, probe: Probe, so_far: Values
) -> Iterator[tuple[Values, float]]:
    """What else may be allowed, and the precision that this implies. Most cost a few runs."""
    precision = standard.precision
    sizes = {path: magnitude(array) for path, array in right.items()}

    def as_if(coarser: float) -> tuple[Values, float]:
        moved = probe.conditioning(coarser)
        plain = {p: _plain(found[p], right[p], coarser, Tolerance()) for p in right}
        return {path: plain[path] + 4 * moved[path] for path in right}, coarser

    if probe.right is None:
        return
    yield as_if(precision)
    yield {path: 16 * noise for path, noise in probe.cancellation(precision).items()}, precision
    if standard.known > precision:
        yield as_if(precision := standard.known)

    scatter = probe.scatter(standard.precision)
    noisy = [path for path in right if _typical(scatter[path]) > _typical(so_far[path]) / 2]
    level = max((_typical(scatter[p]) / (_typical(sizes[p]) or np.inf) for p in noisy), default=0)
    limit = max(ulps(standard.coarsest), 4 * ulps(standard.precision))
    coarser = min(dtype_class(level), standard.coarsest) if level else 0.0
    scattered = {p: np.minimum(6 * scatter[p], limit * sizes[p].max(initial=0)) for p in right}
    yield scattered, max(precision, min(coarser, TF32))
    if coarser > precision:
        yield as_if(precision := coarser)

    if standard.precision > FLOAT64 and standard.right_in_float64():
        yield {path: (found[path] == 0) * _SATURATED for path in right}, precision
        yield {path: _residue(found[path], right[path], precision) for path in right}, precision
        # Constants that f works out, such as the angles of a rotation, are rounded alike at every
        # point. That blurs all elements a little, where a fault in one stands out.
        exact = probe.right if standard.literal else right  # A literal's own error is no rounding.
        drift = {p: 64 * _drift(found[p], exact[p]) for p in right}
        most = standard.precision**0.5
        blur = {p: min(drift[p], most) * (sizes[p] + _mean(sizes[p])) for p in right}
        yield blur, max(precision, min(max(drift.values()) / 4, most))


def dtype_class(precision: float) -> float:
    """The precision of the finest kind of narrow arithmetic that is at least this coarse."""
    return next((known for known in (FLOAT32, TF32) if precision <= 2 * known), BFLOAT16)


def _mismatches(found: Values, right: Values, allowed: Values) -> list[Mismatch]:
    return [m for path in right if (m := mismatch(path, found[path], right[path], allowed[path]))]


def _residue(found: HostArray, right: HostArray, precision: float) -> HostArray:
    """Large terms that cancel exactly in float64 may leave their last bit in a narrower dtype."""
    left = magnitude(found).max(initial=0)
    cancelled = magnitude(right).max(initial=0) <= _VANISHING * left <= 3e-5 * precision**0.5
    return np.asarray(2 * left * cancelled)


def _drift(found: HostArray, right: HostArray) -> float:
    """The typical relative error."""
    sizes = magnitude(right)
    return _median(_error(found, right)[sizes > 0] / sizes[sizes > 0]) if _inexact(right) else 0.0


def _inexact(array: HostArray) -> bool:
    return array.dtype.kind in "fc"


def _error(found: HostArray, right: HostArray) -> HostArray:
    return magnitude(np.asarray(found - right)) if _inexact(right) else np.zeros(())


def _mean(sizes: HostArray) -> float:
    return float(sizes.mean()) if sizes.size else 0.0


def _median(sizes: HostArray) -> float:
    return float(np.median(sizes)) if sizes.size else 0.0


def _typical(sizes: HostArray) -> float:
    return _median(np.asarray(sizes)[sizes > 0])
