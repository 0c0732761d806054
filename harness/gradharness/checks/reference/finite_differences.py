"""Finite differences of one of a trial's functions: from leaves to the oracle's vectors."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from gradharness.core.device_arrays import host_elements
from gradharness.core.dtypes import HostArray, is_complex
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.threads import each
from gradharness.oracle.comparison import relative_distance, same_shapes
from gradharness.oracle.coordinates import (
    Coordinates,
    Stream,
    Vector,
    as_vector,
    norm,
    random_direction,
    sum_and_norm,
)
from gradharness.oracle.rounding import Values
from gradharness.oracle.slopes import Claim, LocalFunction, Slope
from gradharness.oracle.thresholds import (
    ERRATIC,
    FIRST_LOOK_RTOL,
    FLOAT64,
    FLOAT64_RTOL,
    WIDENED_RTOL,
    WIDEST_ERROR_BAR,
)
from gradharness.oracle.verify import Verdict, verify
from gradharness.run.cotangents import scaled
from gradharness.run.observe import Observation, RunFailed
from gradharness.run.problem import Function
from gradharness.run.trial import Trial, coarsest_epsilon, in_float64

_QUICK_STEP, _SHORT_STEP = 2.0**-20, 2.0**-26


class FiniteDifferences:
    """Those of `function` by the `moving` leaves, where it gives `outputs`.

    Only finite outputs count. An instance reuses its measurements, so checks do not share one.
    """

    def __init__(
        self,
        trial: Trial,
        function: Function,
        leaves: Sequence[Leaf],
        outputs: Values,
        moving: Collection[str],
    ) -> None:
        self.trial, self.function, self._outputs = trial, function, outputs
        self.space = Coordinates(leaves, moving)
        self.scale = self.space.scale()
        self.rounding = 0.0  # the epsilon of any rounding that was found inside the function
        self.by_leaf = not trial.policy.excuse_singular_points  # whether each must be resolved
        self._rng = Stream.DIRECTIONS.generator(trial.policy.seed)
        self._verified: Verdict | None = None
        y = self._flat(outputs)
        finite = np.isfinite(y)
        self._finite: HostArray | slice = slice(None) if finite.all() else finite
        dtypes = (_dtype_of(outputs[y.path], y.info.dtype) for y in trial.inexact_outputs)
        epsilon = coarsest_epsilon(dtypes) if in_float64(leaves) else trial.epsilon
        self.f = LocalFunction(self._evaluate, self.space.point, y[self._finite], epsilon)

    def coarsen(self, epsilon: float) -> None:
        """Take the function to round to this epsilon inside, if that is coarser than known."""
        if epsilon > self.f.epsilon:
            self.f, self.rounding = replace(self.f, epsilon=epsilon), epsilon

    def of_outputs(self, arrays: Values) -> Vector:
        """Return arrays shaped like the outputs as one vector. A missing one counts as zeros."""
        return self._flat(arrays)[self._finite]

    def as_outputs(self, vector: Vector, fill: float) -> dict[str, HostArray]:
        """Invert `of_outputs`, with `fill` where an output is not finite."""
        whole = np.full(self._flat({}).size, fill)
        whole[self._finite] = vector
        leaves = [output.as_leaf(output.value) for output in self.trial.inexact_outputs]
        space = Coordinates(leaves, {leaf.path for leaf in leaves})
        return {leaf.path: space.part(whole, leaf) for leaf in space.moving}

    def claim(self, cotangents: Mapping[str, Leaf], gradients: Values, rtol: float) -> Claim:
        tolerance = self.trial.policy.tolerance
        return Claim(
            self.f,
            self.of_outputs({path: leaf.value for path, leaf in cotangents.items()}),
            self.space.covector(gradients),
            rtol if tolerance.rtol is None else tolerance.rtol,
            tolerance.atol or 0.0,
        )

    def verify(
        self, cotangents: Mapping[str, Leaf], gradients: Values, rtol: float, *, rounded: bool
    ) -> Verdict | None:
        """Return the verdict on a gradient's finite elements, or None if there are none.

        A gradient that is `rounded` may be off by `rtol` of its largest element in any element.
        """
        rtol = max(rtol, 4 * self.f.epsilon)
        claim, scale = self.claim(cotangents, gradients, rtol), self.scale
        if self._verified and self._agrees(claim, FLOAT64_RTOL):
            return self._verified  # Its slopes serve for any cotangent.
        if rounded or not self.f.is_float64:
            claim = replace(claim, rounding=rtol)
        if not (finite := np.isfinite(claim.gradient)).all():
            scale = scale * finite
            claim = claim.with_gradient(np.where(finite, claim.gradient, 0))
        if not self.f.y.size or not scale.any():
            return None
        vanishing = partial(self._vanishing, cotangents, gradients) if self.by_leaf else None
        verdict = verify(claim, self.space, scale, self._rng, vanishing)
        self.coarsen(verdict.claim.f.epsilon)
        if verdict.answer == "right" and not self._verified and finite.all():
            self._verified = verdict
        return verdict

    def verify_claim(self, claim: Claim) -> Verdict:
        """Judge a claim again, on the leaves that still move."""
        zeros = [path for path, span in self.space.spans.items() if not claim.gradient[span].any()]
        return verify(claim, self.space, self.scale, self._rng, lambda _: zeros)

    def without(self, path: str) -> Self:
        """Return the same differences, with one leaf no longer moving."""
        rest = copy.copy(self)
        rest.scale, rest._verified = self.scale.copy(), None
        rest.scale[self.space.spans[path]] = 0
        return rest

    def looks_right(
        self, cotangents: Mapping[str, Leaf], gradients: Values, rounding: float = 0.0
    ) -> bool:
        """Test a gradient along one direction that is measured only once. False proves nothing."""
        rtol = max(FLOAT64_RTOL if self.trial.epsilon == FLOAT64 else FIRST_LOOK_RTOL, rounding)
        return self._agrees(self.claim(cotangents, gradients, rtol), rtol)

    @property
    def is_flat(self) -> bool:
        """Whether no output moves along a random direction, as with a step function."""
        slope = self._sample[1]
        return not (np.abs(slope.value) > slope.error_bar).any()

    def relative_error(self, cotangents: Mapping[str, Leaf], gradients: Values) -> float:
        """Return a gradient's error along one direction, at a step that crosses few kinks."""
        return self._relative_error(self.claim(cotangents, gradients, 0.0))

    def is_plainly_wrong(self, claim: Claim) -> bool:
        """Return whether two directions show an error, without a search for its element."""
        limit = max(10 * claim.rtol, WIDENED_RTOL * 10)
        return self.f.is_float64 and all(
            limit < self._relative_error(claim) < np.inf for _ in range(2)
        )

    def _relative_error(self, claim: Claim) -> float:
        direction = random_direction(self._rng, self.scale)
        if self.f.is_float64:
            measured = claim.measured(direction, _SHORT_STEP)
        else:
            measured = claim.gap(direction).right
        finite = np.isfinite(claim.gradient)
        gradient = claim.gradient if finite.all() else np.where(finite, claim.gradient, 0)
        found, size = sum_and_norm(gradient, direction)
        error = abs(measured - found) / (max(size, abs(measured)) or 1)
        return float(np.nan_to_num(error, nan=np.inf))

    def distance(self, found: Values, right: Values) -> float:
        """Return how far one gradient is from another, as a direction weighs their elements."""

        def norms(leaf: Leaf) -> tuple[float, float]:
            scale, path = np.abs(self.space.part(self.scale, leaf)), leaf.path
            error = (found[path] - right[path]) * scale
            return norm(as_vector([error])), norm(as_vector([right[path] * scale]))

        by_leaf = each(norms, self.space.moving, host_elements([self.scale]))
        errors, sizes = zip(*by_leaf, strict=True)
        return float(np.nan_to_num(math.hypot(*errors) / (math.hypot(*sizes) or np.inf), posinf=0))

    def _vanishing(
        self, cotangents: Mapping[str, Leaf], gradients: Values, paths: Collection[str]
    ) -> set[str]:
        """Return the leaves whose gradient is zero, or rounding that a rerun does not repeat."""
        trial, found = self.trial, {path for path in paths if not gradients[path].any()}

        def add_erratic(run: Observation, factor: float) -> None:
            for path in paths:
                again = {path: run.gradients[path].value / factor}
                if relative_distance(again, {path: gradients[path]}) > ERRATIC:
                    found.add(path)

        if cotangents is trial.observation.cotangents:
            add_erratic(trial.observation, 1)
        if not found.issuperset(paths):
            function, factor = self.function.source or self.function, math.sqrt(2)
            with suppress(RunFailed, Unsupported):
                other = scaled(cotangents, factor)
                add_erratic(trial.run(other, leaves=self.space.leaves, function=function), factor)
        return found

    def quick_slope(self, direction: Vector) -> Slope:
        """Return the cheapest slope that the precision allows. Its error bar may be too narrow."""
        if not self.f.is_float64:
            return self.f.slope(direction)
        return self.f.as_slope(self.f.central_difference(direction, _QUICK_STEP), _QUICK_STEP)

    def _agrees(self, claim: Claim, rtol: float) -> bool:
        if not claim.cotangent.any():
            return not claim.gradient.any()
        known = self._verified
        direction, slope = (known.direction, known.gap.slope) if known else self._sample
        (claimed, size), measured = (
            sum_and_norm(claim.gradient, direction),
            claim.cotangent * slope.value,
        )
        error, size = abs(claimed - measured.sum()), size + norm(measured)
        error_bar = norm(claim.cotangent * slope.error_bar)
        if claim.cotangent.size > np.count_nonzero(claim.cotangent):
            # Where the cotangent picks outputs that are flat, the others set the scale.
            typical = norm(claim.cotangent) * norm(slope.value) / math.sqrt(slope.value.size)
            size = max(size, typical / 4)
        resolved = error_bar <= (WIDEST_ERROR_BAR if known else FIRST_LOOK_RTOL) * size
        return bool(resolved and error <= error_bar + min(rtol, claim.rtol) * size < math.inf)

    @cached_property
    def _sample(self) -> tuple[Vector, Slope]:
        direction = random_direction(self._rng, self.scale)
        return direction, self.quick_slope(direction)

    def _evaluate(self, point: Vector) -> Vector:
        try:
            outputs = self.trial.evaluate(self.function, self.space.leaves_at(point))
        except RunFailed:  # A step left the function's domain.
            return np.full(self.f.y.size, np.nan)
        if not same_shapes(outputs, self._outputs):
            return np.full(self.f.y.size, np.nan)
        return self.of_outputs(outputs)

    def _flat(self, arrays: Values) -> Vector:
        def part(path: str, shape: tuple[int, ...], dtype: str) -> HostArray:
            array = arrays[path] if path in arrays else np.zeros(shape)
            return array.astype(complex, copy=False) if is_complex(dtype) else array.real

        outputs = self.trial.inexact_outputs
        return as_vector(part(y.path, y.info.shape, y.info.dtype) for y in outputs)


def _dtype_of(output: HostArray, own: str) -> str:
    """Return the dtype that an output had on the device: bfloat16 is fetched as float32."""
    return own if own == "bfloat16" and output.dtype == np.float32 else output.dtype.name
