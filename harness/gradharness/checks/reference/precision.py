"""How many bits f really works in, and the probes that find out.

A dtype can promise more than f delivers: f may cast inside, run under TF32 or autocast, or have a
kernel for one dtype only. Each probe here answers one such question with a few runs.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gradharness.checks.reference.finite_differences import FiniteDifferences
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.oracle.comparison import all_finite, same_shapes, standard_epsilon, within
from gradharness.oracle.coordinates import Vector, as_vector, norm
from gradharness.oracle.rounding import Values, magnitude
from gradharness.oracle.thresholds import (
    BFLOAT16,
    FLOAT32_RULE_ERROR,
    FLOAT64,
    GARBAGE_RTOL,
    TF32,
    rounding_rtol,
)
from gradharness.oracle.verify import Verdict
from gradharness.run.cotangents import scaled
from gradharness.run.observe import Observation, RunFailed, values
from gradharness.run.problem import Function
from gradharness.run.trial import Trial, widened


@dataclass(frozen=True)
class Precision:
    """The machine epsilons that f works in. Zero means that nothing coarser was found."""

    dtype: float  # of the coarsest dtype that goes in or comes out
    rounding: float = 0.0  # of the rounding inside f that finite differences ran into
    backward: float = 0.0  # that the gradient shows beside the verified float64 one
    casts: float = 0.0  # of the dtypes that f casts to, and its reference runs do not

    @classmethod
    def declared(cls, trial: Trial) -> Self:
        """Return what f's dtypes and casts say, before anything is measured."""
        return cls(trial.epsilon, casts=trial.cast_epsilon * (trial.cast_epsilon > trial.epsilon))

    @property
    def forward(self) -> float:
        return max(standard_epsilon(self.rounding) if self.rounding else 0.0, self.casts)

    @property
    def coarsest(self) -> float:
        return max(self.dtype, self.forward, self.backward)

    def coarsened(self, *, rounding: float = 0.0, backward: float = 0.0) -> Self:
        return replace(
            self, rounding=max(self.rounding, rounding), backward=max(self.backward, backward)
        )


def verify_in_own_precision(
    differences: FiniteDifferences,
    cotangents: Mapping[str, Leaf],
    gradients: Values,
    rtol: float,
    *,
    rounded: bool = False,
) -> Verdict | None:
    """Verify a gradient. If it seems wrong because f casts to bfloat16, verify it again in that."""
    verdict = differences.verify(cotangents, gradients, rtol, rounded=rounded)
    narrow = FLOAT64 < differences.f.epsilon < BFLOAT16
    if verdict and verdict.answer == "wrong" and narrow and casts_to_bfloat16(differences):
        differences.coarsen(BFLOAT16)
        return differences.verify(cotangents, gradients, rtol, rounded=rounded)
    return verdict


def casts_to_bfloat16(differences: FiniteDifferences) -> bool:
    """Return whether f casts to bfloat16 inside, which its outputs alone may not show.

    A cast also rounds the cotangent on its way back, where a straight-through step does not.
    """
    trial, function, leaves = differences.trial, differences.function, differences.space.leaves
    function = function.source or function

    def gradient(factor: float) -> Vector:
        cotangents = scaled(trial.observation.cotangents, factor)
        run = trial.run(cotangents, leaves=leaves, function=function)
        return as_vector(values(run.gradients).values()) / factor

    try:
        one, other = gradient(1), gradient(math.sqrt(2))
    except (RunFailed, Unsupported):
        return False
    return TF32 * norm(one) < norm(one - other) < 8 * BFLOAT16 * norm(one)


def rule_ignores_float64(
    differences: FiniteDifferences, run: Observation, float64_gradients: Values, verdict: Verdict
) -> bool:
    """Return whether a rule works in float32, or in the inputs' 16 bits, whatever it is given.

    That is no worse than the inputs are, so no fault. Such a gradient does not change for a move
    below that precision, and does for one above it.
    """
    trial, space = differences.trial, differences.space
    if verdict.answer != "wrong" or trial.is_float64:
        return False
    path = space.element(verdict.coordinate or 0)[0].path
    before = float64_gradients[path]

    def changes_between(small: float, large: float, *, cotangent: bool) -> bool:
        def share_changed(step: float) -> float:
            cotangents = scaled(run.cotangents, 1 + step if cotangent else 1)
            moved = trial.run(cotangents, leaves=space.leaves_at(space.point * (1 + step)))
            changed = np.count_nonzero(moved.gradients[path].value != before)
            return changed / (np.count_nonzero(before) or 1)

        return share_changed(small) <= 0.01 and share_changed(large) > 0.25

    error = verdict.gap.error / (norm(verdict.claim.gradient * differences.scale) or np.nan)
    if error <= FLOAT32_RULE_ERROR and changes_between(2.0**-40, 2.0**-16, cotangent=False):
        return True
    in_16_bits = trial.epsilon >= TF32 and error <= 4 * rounding_rtol(trial.epsilon)
    return in_16_bits and changes_between(2.0**-16, 4 * trial.epsilon, cotangent=True)


def epsilon_follows_dtype(trial: Trial) -> bool:
    """Return whether f adds its dtype's epsilon somewhere, as `rms_norm` does.

    That makes f another function in float64, but only for small inputs: enlarged, the two agree.
    """
    problem = trial.problem
    small = [x for x in trial.differentiated if magnitude(x.value).mean() < 0.1 and not x.bounds]
    if not small or not all_finite(trial.outputs):
        return False
    larger = [x.holding(x.value * 1024) if x in small else x for x in problem.leaves]
    try:
        own, wide = (trial.evaluate(problem.subject, x) for x in (larger, widened(larger)))
    except RunFailed:
        return False
    return same_shapes(own, wide) and within(own, wide, 4 * rounding_rtol(trial.epsilon))


def float64_is_garbage(trial: Trial, function: Function) -> bool:
    """Return whether a kernel reads float64 memory as float32. Its gradient then fits nothing."""
    if trial.is_float64 or not all_finite(trial.outputs):
        return False
    try:
        run = trial.float64_run(function, trial.observation)
    except RunFailed:
        return True
    gradients = values(run.gradients)
    if not same_shapes(gradients, values(trial.observation.gradients)):
        return True
    outputs, moving = trial.float64_outputs(function), {x.path for x in trial.differentiated}
    differences = FiniteDifferences(trial, function, trial.float64_leaves, outputs, moving)
    verdict = verify_in_own_precision(differences, run.cotangents, gradients, GARBAGE_RTOL)
    return verdict is None or verdict.answer in ("wrong", "unsure") or not verdict.gap.size
