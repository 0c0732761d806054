"""Variants under the framework's transformations: its compiler, and `vmap`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import compress
from typing import TypeAlias

import numpy as np

from gradharness.backends.protocol import Arrays, Partial
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.reference.nearby_points import another_example
from gradharness.checks.variants.driver import Pair, Variant
from gradharness.core.dtypes import HostArray
from gradharness.core.leaves import Leaf
from gradharness.oracle.rounding import Values
from gradharness.run.derivatives import gradients_of
from gradharness.run.observe import values
from gradharness.run.trial import Trial

_NO_LEAF = "<none>"
# From batched inputs and cotangents to batched outputs and gradients.
_BatchedRun: TypeAlias = Callable[[Sequence[Leaf], Mapping[str, Leaf]], tuple[Values, Values]]


def compiled(trial: NumericTrial) -> Iterator[Variant]:
    """Run f through `jax.jit` or `torch.compile`."""

    def run() -> list[Pair]:
        return [Pair.of(trial, trial.run(run_as=trial.backend.compile(trial.problem.subject)))]

    yield Variant("compiled,", "eagerly it is", run)


def batched(trial: NumericTrial) -> Iterator[Variant]:
    """Run three examples under `vmap`. Each must get the value and gradient that it gets alone."""

    @cache
    def examples(only: str | None) -> list[Trial]:
        return [trial, *(another_example(trial.reference, number, only) for number in (1, 2))]

    def variant(label: str, run: _BatchedRun, only: str | None = None) -> Variant:
        return Variant(label, "unbatched it is", lambda: _by_example(examples(only), run))

    yield variant("with vmap around the gradient,", partial(_vmap_of_gradient, trial, None))
    yield variant("with vmap inside the gradient,", partial(_gradient_of_vmap, trial))
    alone = {leaf.path: leaf.path for leaf in trial.leaves_tried_alone}
    if trial.tries_rules:
        alone["the cotangent"] = _NO_LEAF  # as in a Jacobian
    for what, path in alone.items():
        run = partial(_vmap_of_gradient, trial, path)
        yield variant(f"with vmap over {what} alone,", run, path)


def _by_example(examples: Sequence[Trial], run: _BatchedRun) -> list[Pair]:
    leaves = _stacked([example.problem.leaves for example in examples])
    cotangents = _stacked([list(example.observation.cotangents.values()) for example in examples])
    outputs, gradients = run(leaves, {leaf.path: leaf for leaf in cotangents})
    return [
        Pair(example, example.observation, _row(outputs, row), _row(gradients, row))
        for row, example in enumerate(examples)
    ]


def _stacked(examples: Sequence[Sequence[Leaf]]) -> list[Leaf]:
    return [
        replace(same[0], value=np.stack([leaf.value for leaf in same]), layout="contiguous")
        for same in zip(*examples, strict=True)
    ]


def _row(arrays: Values, row: int) -> Values:
    return {path: array[row, ...] for path, array in arrays.items()}


def _vmap_of_gradient(
    trial: Trial, only: str | None, leaves: Sequence[Leaf], cotangents: Mapping[str, Leaf]
) -> tuple[Values, Values]:
    """Map both passes. With `only`, the examples share every other leaf that is not state."""
    backend = trial.backend
    mapped = (*(only in (None, x.path) or x.state for x in leaves), *(True for _ in cotangents))
    choices = zip(leaves, trial.problem.leaves, mapped, strict=False)
    inputs = [many if varies else one for many, one, varies in choices]

    def both_passes(arrays: Arrays) -> Arrays:
        outputs, gradients = gradients_of(trial.problem.subject, leaves, cotangents, arrays)
        return [*outputs, *gradients]

    def run(arrays: Arrays) -> list[HostArray]:
        rows = backend.vmap(Partial(both_passes, arrays, mapped))(list(compress(arrays, mapped)))
        return [backend.fetch(array) for array in rows]

    results = iter(trial.call(run, [*inputs, *cotangents.values()], "backward"))
    outputs = {path: next(results) for path in trial.outputs}
    return outputs, dict(zip(trial.observation.gradients, results, strict=True))


def _gradient_of_vmap(
    trial: Trial, leaves: Sequence[Leaf], cotangents: Mapping[str, Leaf]
) -> tuple[Values, Values]:
    run = trial.run(
        lambda outputs: [cotangents.get(output.path) for output in outputs],
        leaves=leaves,
        run_as=trial.backend.vmap(trial.problem.subject),
    )
    return values(run.outputs), values(run.gradients)
