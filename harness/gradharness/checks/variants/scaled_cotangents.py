"""Variants with the cotangents that loss scaling and long chains make: huge, tiny and mixed.

A power of two changes no digit, so the gradient of right code scales to the bit.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.variants.driver import Pair, Variant
from gradharness.core.dtypes import HostArray
from gradharness.core.leaves import Leaf
from gradharness.oracle.comparison import all_finite, same_shapes
from gradharness.oracle.rounding import Values, by_path, magnitude
from gradharness.oracle.thresholds import TF32
from gradharness.run.cotangents import ONES, constant
from gradharness.run.observe import RunFailed, values
from gradharness.run.trial import renamed

# As exponents of two. `GradScaler` starts at 16, and a mean over millions of elements gives -24.
_LARGE, _SMALL = 16, -24
# The exponents within which results must stay, with room for the values on their way.
_FLOAT16_RANGE, _WIDER_RANGE = (-6, 10), (-100, 100)


def scaled(trial: NumericTrial) -> Iterator[Variant]:
    """Scale the whole cotangent. Catches a rule that clips it, or flushes a small one to zero."""
    first = trial.observation

    def run(factor: float) -> list[Pair]:
        cotangents = {path: g.holding(g.value * factor) for path, g in first.cotangents.items()}
        other = trial.run(cotangents)
        gradients = by_path(
            lambda path: other.gradients[path].value / factor, values(other.gradients)
        )
        if _may_use_float16(trial) and not all_finite(gradients):
            return []  # A loss scaler sees that, and takes a smaller scale.
        return [Pair(trial, first, values(other.outputs), gradients)]

    for exponent in _exponents(trial):
        label = f"with the cotangent times -2**{exponent} and the result scaled back,"
        yield Variant(label, "unscaled it is", partial(run, -(2.0**exponent)))


def mixed(trial: NumericTrial) -> Iterator[Variant]:
    """Enlarge half of the cotangent. Catches a rule that drops what is small beside the rest."""
    first = trial.observation

    def gradients(first_half: float, second_half: float) -> Values:
        run = trial.run(_by_halves(first.cotangents, first_half, second_half))
        return values(run.gradients)

    def run() -> list[Pair]:
        right, found = values(first.gradients), gradients(2.0**_LARGE, 1)
        try:
            zero, reached = gradients(1, 0), gradients(math.nan, 1)
        except RunFailed:
            return []
        if not all(same_shapes(other, right) for other in (found, zero, reached)):
            return []
        # Only an element that the first half does not reach must stay as it was.
        apart = {path: (zero[path] == 0) & np.isfinite(reached[path]) for path in right}
        found = {path: np.where(apart[path], found[path], right[path]) for path in right}
        return [Pair(trial, first, trial.outputs, found)]

    several = any(leaf.value.size > 1 for leaf in first.cotangents.values())
    # The error of a rule that solves to some accuracy follows its largest entry.
    is_exact = trial.policy.tolerance.rtol is None
    if trial.tries_rules and is_exact and several and _LARGE in _exponents(trial):
        label = f"with an unrelated half of the cotangent times 2**{_LARGE},"
        yield Variant(label, "otherwise it is", run)


def negated(trial: NumericTrial) -> Iterator[Variant]:
    """Negate the cotangent of ones that `expect` is for. Catches a rule that ignores it."""

    def run() -> list[Pair]:
        ones = trial.run_with(ONES, eager=True).gradients
        paths = ones.keys() & trial.policy.expect.grad
        right = {p: replace(g, value=-g.value) for p, g in ones.items() if p in paths}
        other = trial.run(constant(-1), run_as=trial.problem.subject)
        found = {path: other.gradients[path].value for path in right}
        return [Pair(trial, replace(other, gradients=right), values(other.outputs), found)]

    if trial.policy.expect.grad and not trial.policy.added_loss:
        yield Variant("right for a cotangent of ones, but for minus ones", "`expect` implies", run)


def _exponents(trial: NumericTrial) -> list[int]:
    """Return the largest and the smallest scale that the dtypes hold."""
    first = trial.observation
    arrays = values(first.gradients) | values(renamed(first.cotangents.values(), "cotangent"))
    sizes = by_path(lambda path: magnitude(arrays[path]).max(initial=0), arrays)
    if not (peaks := [math.log2(size) for size in sizes.values() if size]):
        return []
    low, high = _FLOAT16_RANGE if _may_use_float16(trial) else _WIDER_RANGE
    large = min(_LARGE, math.floor(high - max(peaks)))
    small = max(_SMALL, math.ceil(low - min(peaks)))
    return [large] * (large > 0) + [small] * (small < 0)


def _may_use_float16(trial: NumericTrial) -> bool:
    """Return whether f has float16 among its dtypes, or works in as few digits inside."""
    dtypes = {x.dtype for x in trial.problem.leaves} | {y.info.dtype for y in trial.inexact_outputs}
    inside = trial.narrow_dtypes(trial.problem.subject)
    return "float16" in {*dtypes, *inside} or trial.precision.coarsest == TF32


def _by_halves(cotangents: Mapping[str, Leaf], first: float, second: float) -> dict[str, Leaf]:
    def factors(value: HostArray) -> HostArray:
        return np.where(np.arange(value.size).reshape(value.shape) < value.size // 2, first, second)

    return {path: g.holding(g.value * factors(g.value)) for path, g in cotangents.items()}
