"""Comparing two computations of the same arrays, element by element.

Most pairs agree to a few units in the last place. For a pair that does not, the allowance is
widened by the rounding error that is measured for each element, so no tolerance is guessed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gradharness.core.device_arrays import as_array
from gradharness.core.dtypes import HostArray
from gradharness.oracle import thresholds
from gradharness.oracle.rounding import (
    RoundingProbe,
    Values,
    by_path,
    for_all,
    magnitude,
    max_and_rms,
    pieces,
    rms,
)
from gradharness.oracle.thresholds import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    TF32,
    VANISHING,
    Tolerance,
    gross_rtol,
    rounding_rtol,
)

# What the right-hand side is: another run's result, a verified one, or a literal from `expect`,
# which is meant for this very point even if that is on a kink.
Against: TypeAlias = Literal["run", "verified", "literal"]


@dataclass(frozen=True)
class Standard:
    """How closely two arrays must agree."""

    epsilon: float  # of the dtype
    tolerance: Tolerance
    probe: RoundingProbe | None = None
    against: Against = "run"
    loose: bool = False  # whether measured rounding is allowed beyond a given `rtol`, and bias too
    known_epsilon: float = 0.0  # a coarser one that the computation is known to work in
    coarsest_epsilon: float = 0.0  # the coarsest that it may be found to work in
    right_in_float64: Callable[[], bool] = bool  # whether the code that gave `found` is
    # The moves whose effect on a whole array is allowed, as `RoundingProbe.jitter` takes them.
    jitters: Sequence[tuple[float, float]] = ()

    @property
    def is_strict(self) -> bool:
        return self.against != "run" and not self.loose


@dataclass(frozen=True)
class Mismatch:
    path: str
    found: HostArray
    right: HostArray
    allowed: HostArray
    excess: HostArray  # the error as a multiple of what is allowed; NaN where it was not measured


class Comparison(NamedTuple):
    mismatches: list[Mismatch]
    epsilon: float  # that the computation was found to work in
    excused: float  # the largest error that was let pass, relative to the largest element
    digits_lost: bool = False  # whether that is too much, and conditioning does not explain it
    tied: bool = False  # whether rounding has made a tie that the other side does not have


def compare(found: Values, right: Values, standard: Standard) -> Comparison:
    """Compare element by element, and 16-bit arrays also as a whole."""
    epsilon = standard.epsilon
    close = by_path(lambda path: _agrees(found[path], right[path], standard), right)
    comparison = Comparison([], epsilon, 0.0)
    if apart := {path: found[path] for path in right if not close[path]}:
        large = sum(array.size for array in right.values()) >= thresholds.JITTER_ELEMENTS
        if large and _is_jitter(apart, right, standard, ties=False):
            return comparison
        comparison = _with_measured_rounding(apart, found, right, standard)
    wrong = comparison.mismatches
    if wrong and _is_jitter({m.path: m.found for m in wrong}, right, standard, ties=True):
        return Comparison([], epsilon, 0.0, tied=True)
    derived = standard.against == "verified" and standard.tolerance == Tolerance()
    if comparison.mismatches or epsilon < TF32 or standard.loose or not derived:
        return comparison
    if not standard.probe or not (biased := list(_biases(found, right, standard.probe, epsilon))):
        return comparison
    # Right code can be biased a little, by a constant that is rounded alike at every point.
    excusable = gross_rtol(epsilon) if standard.right_in_float64() else 0.0
    wrong = [mismatch for size, mismatch in biased if size > excusable]
    return Comparison(wrong, epsilon, max(size for size, _ in biased), digits_lost=not wrong)


def agree(found: Values, right: Values, standard: Standard) -> bool:
    """Return whether the arrays are as close as is allowed before anything is measured."""
    return for_all(lambda p: _agrees(found[p], right[p], standard), right)


def within(found: Values, right: Values, rtol: float, atol: float | None = None) -> bool:
    return agree(found, right, Standard(FLOAT64, Tolerance(rtol, atol)))


def _agrees(found: HostArray, right: HostArray, standard: Standard) -> bool:
    parts, mean = list(pieces(found, right)), None
    if len(parts) > 1:
        mean = sum(_mean(magnitude(y)) * y.size for _, y in parts) / right.size
    epsilon, tolerance = standard.epsilon, standard.tolerance
    return not any(mismatch("", x, y, _allowance(x, y, epsilon, tolerance, mean)) for x, y in parts)


def identical(one: Values, other: Values) -> bool:
    """Return whether the values are equal, NaN included. That is slow, so it is tried second."""

    def equal(path: str) -> bool:
        a, b = one[path], other[path]
        return np.array_equal(a, b) or (
            bool(np.any(a != a)) and np.array_equal(a, b, equal_nan=True)
        )

    return one.keys() == other.keys() and for_all(equal, one)


def same_shapes(one: Values, other: Values) -> bool:
    return one.keys() == other.keys() and all(one[p].shape == other[p].shape for p in one)


def all_finite(arrays: Values) -> bool:
    return all(by_path(lambda path: np.isfinite(arrays[path]).all(), arrays).values())


def mismatch(path: str, found: HostArray, right: HostArray, allowed: HostArray) -> Mismatch | None:
    """Return how two arrays differ by more than `allowed`, or None if they do not."""
    error = np.abs(found - right) if _inexact(found) or _inexact(right) else found != right
    if (fits := error <= allowed).all():
        return None
    excess = as_array(error / allowed)
    if (unsure := ~(fits & np.isfinite(excess))).any():  # These are few, and worth a closer look.
        a, b, limit = (np.broadcast_to(x, excess.shape)[unsure] for x in (found, right, allowed))
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        if a.dtype.kind == "f" and b.dtype.kind == "f":
            same |= a == (b + np.copysign(limit, b)).astype(a.dtype)  # overflow
        ratio = excess[unsure]
        excess[unsure] = np.where(same, 0, np.where(np.isnan(ratio), np.inf, ratio))
    if not (excess > 1).any():
        return None
    return Mismatch(path, found, right, np.broadcast_to(allowed, excess.shape), excess)


def standard_epsilon(epsilon: float) -> float:
    """Return the epsilon of float32, TF32 or bfloat16 that a measured one is taken for."""
    return next((known for known in (FLOAT32, TF32) if epsilon <= 2 * known), BFLOAT16)


def relative_distance(found: Values, right: Values) -> float:
    """Return the largest error, relative to its array's largest element. Only finite ones count."""
    if not same_shapes(found, right):
        return np.inf

    def distance(path: str) -> float:
        y = right[path]
        return max_and_rms(found[path], y)[0] / (max_and_rms(y)[0] or 1) if _inexact(y) else 0.0

    return float(max(by_path(distance, right).values(), default=0))


def _is_jitter(wrong: Values, right: Values, standard: Standard, *, ties: bool) -> bool:
    """Return whether each array is off by no more than a tiny move of the inputs changes it.

    A flipped ReLU changes a few elements by much, so this goes by whole arrays.
    """
    moves = [(step, least) for step, least in standard.jitters if bool(least) == ties]
    if not moves or standard.probe is None or standard.tolerance != Tolerance():
        return False
    if not (all(_inexact(right[path]) for path in wrong) and all_finite(wrong)):
        return False
    if standard.against != "run" and not standard.right_in_float64():
        return False
    sizes = by_path(lambda path: max_and_rms(wrong[path], right[path]), wrong)
    epsilon = max(standard.epsilon, standard.known_epsilon)
    limit = max(thresholds.DIGITS_LOST, 3 * gross_rtol(epsilon))
    error = math.hypot(*(size[1] * math.sqrt(right[path].size) for path, size in sizes.items()))
    if not ties and error > limit * _norm(right):
        return False
    for move in moves:
        jitter, margin = standard.probe.jitter(*move), thresholds.JITTER_MARGIN
        if not (sizes := {p: s for p, s in sizes.items() if (s > margin * jitter.get(p, 0)).any()}):
            return True
    return False


def _norm(arrays: Values) -> float:
    return math.hypot(
        *by_path(lambda p: rms(arrays[p]) * math.sqrt(arrays[p].size), arrays).values()
    )


def _with_measured_rounding(
    apart: Values, found: Values, right: Values, standard: Standard
) -> Comparison:
    epsilon, tolerance = standard.epsilon, standard.tolerance
    allowed = by_path(lambda path: _allowance(found[path], right[path], epsilon, tolerance), right)
    wrong = _mismatches(found, {path: right[path] for path in apart}, allowed)
    if not wrong or tolerance.atol is not None or standard.probe is None:
        return Comparison(wrong, epsilon, 0.0)
    largest = max(float(magnitude(array).max(initial=0)) for array in right.values())
    most = gross_rtol(epsilon) * (largest or 1) if standard.against == "literal" else np.inf
    noise = min(512 * FLOAT64 / epsilon, 1)  # of float64, as a share of this dtype's
    widenings = 0
    for extra, implied in _further_allowances(found, right, standard, standard.probe, allowed):
        epsilon, widenings = implied, widenings + 1
        for path in (m.path for m in wrong if _inexact(m.right)):
            more = np.minimum(extra[path], most)
            if standard.is_strict and tolerance.rtol is not None:
                # Only a zero, of which `rtol` says nothing, is still allowed its rounding.
                more = more * (magnitude(right[path]) <= noise * more)
            allowed[path] = allowed[path] + more
        if not (wrong := _mismatches(found, {m.path: m.right for m in wrong}, allowed)):
            break
    error = max(float(_error(found[path], right[path]).max(initial=0)) for path in right)
    # Where `right` is no more than float64's own rounding, it is a zero, and has no digits to lose.
    widest = max(float(np.max(array, initial=0)) for array in allowed.values())
    excused = error / largest if largest > widest * FLOAT64 / standard.epsilon else 0.0
    limit = max(thresholds.DIGITS_LOST, 3 * gross_rtol(epsilon), 2 * (tolerance.rtol or 0))
    lost = widenings > 1 and limit < excused < 1 / VANISHING  # The first is for conditioning.
    return Comparison(wrong, epsilon, excused, lost)


def _allowance(
    found: HostArray, right: HostArray, epsilon: float, given: Tolerance, mean: float | None = None
) -> HostArray:
    """Return the error that each element may have before anything is measured.

    For a part of an array, `mean` is the mean magnitude of the whole.
    """
    if not _inexact(right) or not right.size:
        return np.zeros(())
    allowed = magnitude(right)
    rtol = rounding_rtol(epsilon) if given.rtol is None else given.rtol
    # A small element is often the difference of typical ones, and as uncertain as they are.
    mean = _mean(allowed) if mean is None else mean
    typical = max(rtol, rounding_rtol(epsilon)) * mean + _underflow(found)
    allowed *= rtol
    allowed += typical if given.atol is None else given.atol
    return allowed


def _mean(sizes: HostArray) -> float:
    """Return the mean, without a mask's fill: one huge value that stands far above all others."""
    largest = float(sizes.max(initial=0))
    if largest >= thresholds.SMALLEST_FILL:
        others = sizes[sizes < 0.99 * largest]
        if 0 < others.max(initial=0) < largest / 100:
            return float(others.mean())
    return float(sizes.mean()) if sizes.size else 0.0


def _further_allowances(
    found: Values, right: Values, standard: Standard, probe: RoundingProbe, so_far: Values
) -> Iterator[tuple[Values, float]]:
    """Yield what else may be allowed, with the epsilon that it implies. Most cost a few runs."""
    epsilon = standard.epsilon
    sizes = {path: magnitude(array) for path, array in right.items()}

    def conditioning(at: float) -> tuple[Values, float]:
        moved, margin = probe.conditioning(at), thresholds.CONDITIONING_MARGIN
        plain = {p: _allowance(found[p], right[p], at, Tolerance()) for p in right}
        return {path: plain[path] + margin * moved[path] for path in right}, at

    if probe.exact_result is None:
        return
    yield conditioning(epsilon)
    cancelled = probe.cancellation(epsilon)
    yield {p: thresholds.CANCELLATION_MARGIN * noise for p, noise in cancelled.items()}, epsilon
    if standard.known_epsilon > epsilon:
        yield conditioning(epsilon := standard.known_epsilon)

    scatter, margin = probe.scatter(standard.epsilon), thresholds.SCATTER_MARGIN
    noisy = [path for path in right if _typical(scatter[path]) > _typical(so_far[path]) / 2]
    level = max((_typical(scatter[p]) / (_typical(sizes[p]) or np.inf) for p in noisy), default=0)
    limit = max(rounding_rtol(standard.coarsest_epsilon), 4 * rounding_rtol(standard.epsilon))
    coarser = min(standard_epsilon(level), standard.coarsest_epsilon) if level else 0.0
    capped = {p: np.minimum(margin * scatter[p], limit * sizes[p].max(initial=0)) for p in right}
    yield capped, max(epsilon, min(coarser, TF32))
    if coarser > epsilon:
        yield conditioning(epsilon := coarser)

    if standard.epsilon > FLOAT64 and standard.right_in_float64():
        yield {path: (found[path] == 0) * thresholds.SATURATED for path in right}, epsilon
        yield {path: _residue(found[path], right[path], epsilon) for path in right}, epsilon
        # Constants that f works out, such as the angles of a rotation, are rounded alike at every
        # point. That shifts all elements a little, where a fault in one stands out.
        # A literal's own error is no rounding, so it is left out.
        exact = probe.exact_result if standard.against == "literal" else right
        drift = {p: thresholds.DRIFT_MARGIN * _drift(found[p], exact[p]) for p in right}
        most = gross_rtol(standard.epsilon)
        shifts = {p: min(drift[p], most) * (sizes[p] + _mean(sizes[p])) for p in right}
        yield shifts, max(epsilon, min(max(drift.values()) / 4, most))


def _biases(
    found: Values, right: Values, probe: RoundingProbe, epsilon: float
) -> Iterator[tuple[float, Mismatch]]:
    """Yield each array whose root-mean-square error is too large, with that error's relative size.

    In 16 bits a single element must be allowed a third of its size. But rounding errors vary from
    point to point and a fault does not, so over all elements a much smaller fault shows.
    """
    errors = {path: rms(found[path] - y) for path, y in right.items() if _inexact(y)}
    sizes = {path: rms(right[path]) for path in errors}
    floors = {p: rounding_rtol(epsilon) * sizes[p] + _underflow(found[p]) for p in errors}
    suspects = [p for p in errors if floors[p] < errors[p] < thresholds.TRUE_ZERO * sizes[p]]
    if not suspects or probe.exact_result is None:
        return
    scatter, moved = probe.scatter(epsilon), probe.conditioning(epsilon)
    cancelled = probe.cancellation(epsilon)  # Saturation, as of 1 - tanh(x) ** 2, has no scatter.
    for path in suspects:
        noise = max(rms(scatter[path]), rms(cancelled[path]))
        allowed = max(floors[path], thresholds.BIAS_MARGIN * noise + rms(moved[path]) / 4)
        if errors[path] > allowed and (
            wrong := mismatch(path, found[path], right[path], np.asarray(allowed))
        ):
            yield errors[path] / sizes[path], wrong


def _mismatches(found: Values, right: Values, allowed: Values) -> list[Mismatch]:
    each_path = by_path(lambda path: mismatch(path, found[path], right[path], allowed[path]), right)
    return list(filter(None, each_path.values()))


def _underflow(array: HostArray) -> float:
    """Return the size below which devices may flush to zero. float16 keeps its subnormals."""
    limits = np.finfo(array.dtype if _inexact(array) else float)
    return 8 * float(limits.smallest_subnormal if limits.bits == 16 else limits.smallest_normal)


def _residue(found: HostArray, right: HostArray, epsilon: float) -> HostArray:
    """Allow for large terms that cancel in float64, but leave their last bit in fewer bits."""
    left = magnitude(found).max(initial=0)
    cancelled = magnitude(right).max(initial=0) <= VANISHING * left <= 3e-5 * gross_rtol(epsilon)
    return np.asarray(2 * left * cancelled)


def _drift(found: HostArray, right: HostArray) -> float:
    """Return the median relative error."""
    sizes = magnitude(right)
    return _median(_error(found, right)[sizes > 0] / sizes[sizes > 0]) if _inexact(right) else 0.0


def _inexact(array: HostArray) -> bool:
    return array.dtype.kind in "fc"


def _error(found: HostArray, right: HostArray) -> HostArray:
    return magnitude(as_array(found - right)) if _inexact(right) else np.zeros(())


def _median(sizes: HostArray) -> float:
    return float(np.median(sizes)) if sizes.size else 0.0


def _typical(sizes: HostArray) -> float:
    return _median(as_array(sizes)[sizes > 0])
