"""Finite differences of one of a trial's functions: the bridge from leaves to the oracle."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradharness.checks.shared.runs import (
    inexact_outputs,
    is_wide,
    learnt_precisions,
    outputs_of,
    precision,
    pull_back,
    same_shapes,
    scaled,
    values,
)
from gradharness.core.dtypes import HostArray, is_complex
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.oracle.claim import Claim
from gradharness.oracle.comparison import dtype_class
from gradharness.oracle.coordinates import Coordinates, Vector, as_vector
from gradharness.oracle.rounding import Values, precision_of
from gradharness.oracle.rounds import COARSEST, SHARP, Verdict
from gradharness.oracle.surface import (
    BFLOAT16,
    FLOAT64,
    TF32,
    Slope,
    Surface,
    norm,
    random_direction,
)
from gradharness.oracle.verify import verify
from gradharness.run.observe import RunFailed
from gradharness.run.problem import Function
from gradharness.run.trial import Trial

_SAMPLE_STEP = 2.0**-20
_FLOAT32_ROUNDING = 2e-6


def _dtype_of(output: HostArray, own: str) -> str:
    """bfloat16 comes to the host as float32."""
    kept = own == "bfloat16" and output.dtype == np.float32
    return own if kept else output.dtype.name


class Differences:
    """`function` around `leaves`, where it gives `outputs`. Only finite outputs count."""

    def __init__(
        self,
        trial: Trial,
        function: Function,
        leaves: Sequence[Leaf],
        outputs: Values,
        moving: Collection[str],
    ) -> None:
        self._trial, self._function, self._outputs = trial, function, outputs
        self._inexact = inexact_outputs(trial)
        self._rng = np.random.default_rng([trial.problem.policy.seed, 4])
        self._verified: Verdict | None = None
        self.space = Coordinates(leaves, moving)
        self.scale = self.space.scale()
        y = self._flat(outputs)
        finite = np.isfinite(y)
        self.finite: HostArray | slice = slice(None) if finite.all() else finite
        epsilon = precision_of(_dtype_of(outputs[y.path], y.info.dtype) for y in self._inexact)
        epsilon = epsilon if is_wide(leaves) else precision(trial)
        self.surface = Surface(self._evaluate, self.space.point, y[self.finite], epsilon)

    def _evaluate(self, point: Vector) -> Vector:
        try:
            outputs = outputs_of(self._trial, self._function, self.space.leaves_at(point))
        except RunFailed:  # A step left the function's domain.
            return np.full(self.surface.y.size, np.nan)
        if not same_shapes(outputs, self._outputs):
            return np.full(self.surface.y.size, np.nan)
        return self.of_outputs(outputs)

    def _flat(self, arrays: Values) -> Vector:
        def part(path: str, shape: tuple[int, ...], dtype: str) -> HostArray:
            array = arrays[path] if path in arrays else np.zeros(shape)
            return array.astype(complex, copy=False) if is_complex(dtype) else array.real

        return as_vector(part(y.path, y.info.shape, y.info.dtype) for y in self._inexact)

    def of_outputs(self, arrays: Values) -> Vector:
        """Arrays in the outputs' spaces as one vector; one that is missing counts as zeros."""
        return self._flat(arrays)[self.finite]

    def as_outputs(self, vector: Vector, fill: float) -> dict[str, HostArray]:
        """The inverse of `of_outputs`, with `fill` where an output is not finite."""
        whole = np.full(self._flat({}).size, fill)
        whole[self.finite] = vector
        leaves = [output.as_leaf(output.value) for output in self._inexact]
        space = Coordinates(leaves, {leaf.path for leaf in leaves})
        return {leaf.path: space.part(whole, leaf) for leaf in space.moving}

    def claim(self, seeds: Mapping[str, Leaf], gradients: Values, rtol: float) -> Claim:
        tolerance = self._trial.problem.policy.tolerance
        return Claim(
            self.surface,
            self.of_outputs({path: seed.value for path, seed in seeds.items()}),
            self.space.covector(gradients),
            rtol if tolerance.rtol is None else tolerance.rtol,
            tolerance.atol or 0.0,
        )

    def verify(
        self, seeds: Mapping[str, Leaf], gradients: Values, rtol: float, *, rounded: bool = False
    ) -> Verdict | None:
        """The verdict on the gradient's finite elements; None if there is nothing to judge.

        A gradient that is `rounded` may be off by `rtol` of its largest element in any element.
        """
        rtol = max(rtol, 4 * self.surface.epsilon)
        claim, scale = self.claim(seeds, gradients, rtol), self.scale
        if self._verified and self._agrees(claim, SHARP):
            return self._verified  # Its slopes serve for any cotangent.
        if rounded or not self.surface.is_wide:
            claim = replace(claim, rounding=rtol)
        if not (finite := np.isfinite(claim.gradient)).all():
            scale = scale * finite
            claim = claim.with_gradient(np.where(finite, claim.gradient, 0))
        if not self.surface.y.size or not scale.any():
            return None
        verdict = verify(claim, self.space, scale, self._rng)
        epsilon = verdict.claim.surface.epsilon
        if verdict.answer == "wrong" and FLOAT64 < epsilon < BFLOAT16 and self._rounds_to_bfloat16:
            # Such stairs can be too wide and too uneven for the forward pass alone to show.
            self.surface = replace(self.surface, epsilon=BFLOAT16)
            learnt_precisions(self._trial).append(BFLOAT16)
            return self.verify(seeds, gradients, rtol, rounded=rounded)
        if verdict.claim.surface is not self.surface:
            self.surface = verdict.claim.surface
            learnt_precisions(self._trial).append(dtype_class(self.surface.epsilon))
        if verdict.answer == "right" and not self._verified and finite.all():
            self._verified = verdict
        return verdict

    @cached_property
    def _rounds_to_bfloat16(self) -> bool:
        """A cast rounds the cotangent on its way back, where a straight-through step does not."""

        def gradient(factor: float) -> Vector:
            seeds = scaled(self._trial.observation.cotangents, factor)
            run = pull_back(self._trial, self._function, self.space.leaves, seeds)
            return as_vector(values(run.gradients).values()) / factor

        try:
            one, other = gradient(1), gradient(math.sqrt(2))
        except (RunFailed, Unsupported):
            return False
        return TF32 * norm(one) < norm(one - other) < 8 * BFLOAT16 * norm(one)

    def agrees(self, seeds: Mapping[str, Leaf], gradients: Values) -> bool:
        """A first look, along a direction that is measured only once. False proves nothing."""
        rtol = SHARP if precision(self._trial) == FLOAT64 else _FLOAT32_ROUNDING
        return self._agrees(self.claim(seeds, gradients, rtol), rtol)

    def _agrees(self, claim: Claim, rtol: float) -> bool:
        if not claim.cotangent.any():
            return not claim.gradient.any()
        known = self._verified
        direction, slope = (known.direction, known.gap.slope) if known else self._sample
        claimed, measured = claim.gradient * direction, claim.cotangent * slope.value
        error, size = abs(claimed.sum() - measured.sum()), norm(claimed) + norm(measured)
        bar = norm(claim.cotangent * slope.bar)
        # Where the cotangent picks outputs that are flat, the others set the scale.
        typical = norm(claim.cotangent) * norm(slope.value) / math.sqrt(slope.value.size)
        size = (
            max(size, typical / 4)
            if claim.cotangent.size > np.count_nonzero(claim.cotangent)
            else size
        )
        widest = (COARSEST if known else _FLOAT32_ROUNDING) * size
        return bool(error <= bar + min(rtol, claim.rtol) * size < math.inf and bar <= widest)

    @cached_property
    def _sample(self) -> tuple[Vector, Slope]:
        direction = random_direction(self._rng, self.scale)
        return direction, self.glance(direction)

    def glance(self, direction: Vector) -> Slope:
        """The cheapest slope that the precision allows. Its error bar may well be too narrow."""
        surface = self.surface
        if not surface.is_wide:
            return surface.slope(direction)
        return surface.unrefined(surface.secant(direction, _SAMPLE_STEP), _SAMPLE_STEP)
