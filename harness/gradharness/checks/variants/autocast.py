"""Variants under autocast, as mixed-precision training runs them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from gradharness.backends.devices import DeviceControl
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.variants.driver import Pair, Variant
from gradharness.core.dtypes import HostArray, epsilon
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.names import CheckName, Phase
from gradharness.core.results import Report
from gradharness.oracle.comparison import same_shapes
from gradharness.oracle.rounding import Values
from gradharness.oracle.thresholds import CONDITIONING_MARGIN, gross_rtol, rounding_rtol
from gradharness.run.observe import Observation, RunFailed, values

_NARROWER = {"float64": "float32", "complex128": "complex64"}  # Autocast leaves float64 alone.
_SAMPLES = 4


def under_autocast(trial: NumericTrial) -> Iterator[Variant]:
    """Run the forward pass in each 16-bit dtype, and the backward pass outside autocast.

    Catches a rule that mixes a 16-bit cotangent with what it saved, and overflow in float16.
    """
    backend, leaves = trial.backend, trial.problem.leaves
    if not isinstance(backend, DeviceControl):
        raise Unsupported(f"{backend.name} has no autocast")
    narrow = [replace(x, dtype=_NARROWER.get(x.dtype, x.dtype)).holding(x.value) for x in leaves]
    example = trial.at(narrow) if any(x.dtype in _NARROWER for x in leaves) else trial

    def run(dtype: str) -> list[Pair]:
        f = backend.autocast(trial.problem.subject, dtype)
        return [Pair.of(example, example.run(example.observation.cotangents, run_as=f))]

    for dtype in ("float16", "bfloat16"):
        label, compare = f"under autocast to {dtype},", partial(_compare, dtype)
        yield Variant(label, "without it", partial(run, dtype), compare=compare)


def _compare(
    dtype: str, check: CheckName, trial: NumericTrial, variant: Variant, pair: Pair
) -> Iterator[Report]:
    """Compare whole arrays, since rounding to 16 bits moves single elements across kinks."""
    sides: list[tuple[Phase, str, Values]] = [
        ("forward", "the value of", pair.outputs),
        ("backward", "the gradient of", pair.gradients),
    ]
    for phase, what, found in sides:
        if not same_shapes(found, _arrays(pair.plain, phase)):
            yield trial.finding(check, phase, f"{variant.label} the results have other shapes")
            return
        if fault := _fault(dtype, pair, phase, found):
            yield trial.finding(check, phase, f"{variant.label} {what} {fault}")
            return


def _fault(dtype: str, pair: Pair, phase: Phase, found: Values) -> str | None:
    right, eps = _arrays(pair.plain, phase), epsilon(dtype)
    inexact = {path: array for path, array in right.items() if array.dtype.kind in "fc"}
    # An array of true zeros holds the rounding error of its neighbours, and float16 underflows.
    floor = rounding_rtol(eps) * max(map(_size, inexact.values()), default=0.0)
    floor += float(np.finfo(np.float16).tiny) * (dtype == "float16")
    moved: list[Values] = []
    for path, array in inexact.items():
        if (np.isfinite(array) & ~np.isfinite(found[path])).any():
            return f"{path} is not finite, but without autocast it is"
        error, allowed = _size(found[path] - array), gross_rtol(eps) * _size(array) + floor
        if error > allowed and not pair.example.may_draw_otherwise(elsewhere=True):
            moved = moved or [_arrays(run, phase) for run in _with_rounded_inputs(pair, eps)]
            effects = [_size(other[path] - array) for other in moved if same_shapes(other, right)]
            if error > allowed + CONDITIONING_MARGIN * max(effects, default=0.0):
                return f"{path} is off by {error / (_size(array) or error):.0%}, beyond rounding"
    return None


def _with_rounded_inputs(pair: Pair, eps: float) -> Iterator[Observation]:
    """Yield plain runs whose inputs have moved as far as rounding to 16 bits moves them."""
    example, rng = pair.example, np.random.default_rng(pair.example.policy.seed)

    def moved(leaf: Leaf) -> Leaf:
        return leaf.holding(leaf.value * (1 + eps * rng.standard_normal(leaf.value.shape)))

    for _ in range(_SAMPLES):
        leaves = [moved(leaf) if leaf.grad else leaf for leaf in example.problem.leaves]
        with suppress(RunFailed):
            yield example.run(pair.plain.cotangents, leaves=leaves)


def _arrays(run: Observation, phase: Phase) -> Values:
    return values(run.outputs if phase == "forward" else run.gradients)


def _size(array: HostArray) -> float:
    """Return the root mean square of the finite elements."""
    finite = np.abs(array[np.isfinite(array)]).astype(np.float64)
    return float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0
