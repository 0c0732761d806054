"""Describing how an array is wrong: its worst element, the pattern, and a map of the errors."""

import numpy as np

from gradharness.core.dtypes import HostArray
from gradharness.core.results import ErrorMap
from gradharness.oracle.comparison import Mismatch
from gradharness.oracle.coordinates import Index

_MAP_SIDE = 24
_LARGEST_EXCESS = 1e30  # JSON has no infinity.


def worst_index(mismatch: Mismatch) -> Index:
    """Return the index of the wrong element that is furthest off."""
    error = np.abs(_numbers(mismatch.found) - _numbers(mismatch.right))
    error = np.where(mismatch.excess > 1, np.nan_to_num(error, nan=np.inf, posinf=np.inf), -1)
    return tuple(map(int, np.unravel_index(error.argmax(), error.shape)))


def element(path: str, index: Index) -> str:
    return f"{path}[{', '.join(map(str, index))}]" if index else path


def describe(mismatch: Mismatch, what: str, source: str, pattern: str | None = None) -> str:
    """Return "{what} x[0] is 1, but {source} 2", the count of wrong elements, and their pattern.

    A given `pattern` replaces the one that the numbers suggest.
    """
    index = worst_index(mismatch)
    found, right = _distinctly(mismatch.found[index], mismatch.right[index])
    lines = [
        f"{what} {element(mismatch.path, index)} is {found}, "
        f"but {source} {right} +- {float(mismatch.allowed[index]):.1g}"
    ]
    size, judged = mismatch.excess.size, int((~np.isnan(mismatch.excess)).sum())
    wrong = int((mismatch.excess > 1).sum())
    verb = "is" if wrong == 1 else "are"
    if 1 < judged < size:
        lines.append(f"{wrong:,} of {judged:,} elements measured {verb} wrong, among {size:,}")
    elif judged > 1:
        lines.append(f"{wrong:,} of {size:,} elements {verb} wrong")
    if pattern := pattern or _pattern(mismatch):
        lines.append(f"pattern: {pattern}")
    return "\n".join(lines)


def _distinctly(found: HostArray, right: HostArray) -> tuple[str, str]:
    """Format both numbers with enough digits to tell them apart."""
    for digits in range(6, 18):
        one, other = (f"{number.item() + 0:.{digits}g}" for number in (found, right))
        if one != other:
            break
    return one, other


def _pattern(mismatch: Mismatch) -> str | None:
    whole, wrong = _numbers(mismatch.found), mismatch.excess > 1
    judged = ~np.isnan(mismatch.excess)
    right, allowed = _numbers(mismatch.right), mismatch.allowed
    slack = np.minimum(2 * allowed + 1e-6 * abs(right), abs(whole - right) / 4 + allowed * ~wrong)

    def explains(corrected: HostArray, where: HostArray = judged) -> bool:
        return bool((np.abs(corrected - right) <= slack)[where].all())

    if not whole.any():
        return "all zeros, as if the input were detached"
    if not np.isfinite(whole[wrong]).all() or not np.isfinite(right[wrong]).all():
        return None
    if np.iscomplexobj(whole) and explains(whole.conj()):
        return "the complex conjugate of the right value: a conjugate is missing, or one too many"
    if whole.ndim >= 2 and explains(whole.mT.reshape(whole.shape)):
        return "the transpose of the right value"
    if whole.ndim >= 2 and explains(whole.reshape(whole.mT.shape).mT):
        return "the transpose of the right value, reshaped"
    if not whole[wrong].any():
        return "the wrong elements are zero"
    factor = np.vdot(right[wrong], whole[wrong]) / np.vdot(right[wrong], right[wrong])
    if not factor or not np.isfinite(factor):
        return None
    factor = factor.real if abs(factor.imag) < 1e-6 * abs(factor) else factor
    everywhere = explains(whole / factor)
    if not everywhere and not explains(whole / factor, wrong):
        return None
    if abs(factor + 1) < 1e-3:
        return "the sign is flipped" + ("" if everywhere else " in the wrong elements")
    shown = _distinctly(np.asarray(factor), np.asarray(1.0))[0]
    if everywhere and judged.sum() > 1:
        return f"a constant factor: {shown} times the right value"
    return f"{shown} times the right value" + (" in each wrong element" if wrong.sum() > 1 else "")


def error_map(mismatch: Mismatch) -> ErrorMap | None:
    """Return the errors around the worst element, over the last two axes."""
    if mismatch.excess.size < 2:
        return None
    spans = window(mismatch.excess.shape, worst_index(mismatch), _MAP_SIDE)
    errors = np.minimum(mismatch.excess[spans], _LARGEST_EXCESS)
    rows = errors.reshape(-1, errors.shape[-1]).tolist()
    return ErrorMap(
        [[None if np.isnan(error) else float(f"{error:.3g}") for error in row] for row in rows],
        tuple(span.start for span in spans),
    )


def window(shape: Index, centre: Index, side: int) -> tuple[slice, ...]:
    """Return a square on the last two axes that holds `centre`."""
    spans = []
    for axis, (size, at) in enumerate(zip(shape, centre, strict=True)):
        length = min(side, size) if axis >= len(shape) - 2 else 1
        start = min(max(at - length // 2, 0), size - length)
        spans.append(slice(start, start + length))
    return tuple(spans)


def _numbers(array: HostArray) -> HostArray:
    return np.asarray(array, complex if np.iscomplexobj(array) else float)
