"""Sharper tests for a 16-bit gradient, in which any single element may be far off by chance.

One measures the whole against what rounding costs plain code. The other looks for errors that
persist from point to point, which rounding errors do not.
"""

from collections.abc import Callable, Iterator

import numpy as np

from gradharness.core.dtypes import HostArray
from gradharness.oracle import thresholds
from gradharness.oracle.comparison import Mismatch, mismatch, same_shapes
from gradharness.oracle.rounding import RoundingProbe, Values, magnitude, rms

_POINTS, _FEWEST_ELEMENTS, _FEWEST_IN_A_LINE, _TAIL = 5, 32, 8, 16


def coarser_than_plain(
    found: Values, right: Values, plain: Values, probe: RoundingProbe, epsilon: float
) -> Iterator[tuple[Mismatch, float]]:
    """Yield each array whose rms error is several times that of plain code, with that factor."""
    for path in _real_and_large(right):
        error, one_rounding = rms(found[path] - right[path]), rms(right[path]) * epsilon / 4.7
        usual = max(rms(plain[path] - right[path]), one_rounding)
        if error <= thresholds.PLAIN_MARGIN * usual or not usual:
            continue
        # Any formula may lose what the rounding of its inputs is worth.
        allowed = max(thresholds.PLAIN_MARGIN * usual, rms(probe.conditioning(epsilon)[path]) / 8)
        if error > allowed and (
            wrong := mismatch(path, found[path], right[path], np.asarray(allowed))
        ):
            yield wrong, error / usual


def persistent_errors(
    found: Values,
    right: Values,
    plain: Callable[[], Values | None],
    probe: RoundingProbe,
    epsilon: float,
    *,
    same_formula: bool,
) -> Iterator[Mismatch]:
    """Yield each array in which many elements, or a row, a column or the tail, stay wrong.

    `same_formula` says that the probe's exact computation is the very code that gave `found`.
    """
    errors = {path: found[path] - right[path] for path in _real_and_large(right)}
    # Where terms of a typical size cancel, a small element is left with their rounding.
    allowed = {p: epsilon * (magnitude(right[p]) + 3 * rms(right[p])) for p in errors}
    suspect = {path: np.abs(errors[path]) > allowed[path] for path in errors}
    if not (paths := [path for path in errors if _stands_out(suspect[path])]):
        return
    samples = [errors, *probe.errors_nearby(epsilon, _POINTS)]
    for path in paths if len(samples) > _POINTS else ():
        stack = np.stack([sample[path] for sample in samples])
        steady = np.abs(stack.mean(0)) > thresholds.PERSISTENCE * stack.std(0, ddof=1)
        if not _stands_out(steady := steady & suspect[path]):
            continue
        # A rounded constant and a saturated function are off alike at every point, too.
        limit = allowed[path] + probe.conditioning(epsilon)[path] / 8
        if same_formula:
            limit += thresholds.BIAS_MARGIN * probe.cancellation(epsilon)[path]
        if (usual := plain()) and same_shapes(usual, right):
            limit = np.maximum(limit, thresholds.PLAIN_MARGIN * np.abs(usual[path] - right[path]))
        limit = np.where(steady, limit, np.maximum(limit, np.abs(errors[path])))
        wrong = mismatch(path, found[path], right[path], limit)
        if wrong and _stands_out(wrong.excess > 1):
            yield wrong


def _real_and_large(arrays: Values) -> list[str]:
    return [p for p, x in arrays.items() if x.dtype.kind == "f" and x.size >= _FEWEST_ELEMENTS]


def _stands_out(marked: HostArray) -> bool:
    """Return whether more elements are marked than chance would, in the whole or in one part."""
    if marked.sum() >= max(3, thresholds.PERSISTENT_SHARE * marked.size):
        return True
    if 2 * marked.ravel()[-_TAIL:].sum() >= _TAIL:
        return True
    for axis, size in enumerate(marked.shape):
        lines = np.moveaxis(marked, axis, 0).reshape(size, -1)
        if lines.shape[1] >= _FEWEST_IN_A_LINE and lines.sum(1).max() >= max(4, lines.shape[1] / 4):
            return True
    return False
