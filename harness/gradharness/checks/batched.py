"""`batched`: under `vmap`, each example gets the value and the gradient that it gets alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TypeAlias

import numpy as np

from gradharness.backends.protocol import Arrays, Partial
from gradharness.checks.errors import raised_under
from gradharness.checks.shared.derived import gradients_of
from gradharness.checks.shared.nearby import another
from gradharness.checks.shared.runs import tried_alone, tries_rules, values
from gradharness.checks.shared.variants import departures
from gradharness.core.leaves import Leaf
from gradharness.core.results import Finding, Remark
from gradharness.hooking.recorder import quiet
from gradharness.oracle.rounding import Values
from gradharness.run.observe import RunFailed, blaming, evaluating, observe
from gradharness.run.trial import Trial

_NO_LEAF = "<none>"
_Run: TypeAlias = Callable[[Trial, Sequence[Leaf], Mapping[str, Leaf]], tuple[Values, Values]]


def batched(trial: Trial) -> list[Finding | Remark]:
    return next(filter(None, _attempts(trial)), [])


def _attempts(trial: Trial) -> Iterator[list[Finding | Remark]]:
    examples = [trial, another(trial, 1, None), another(trial, 2, None)]
    yield _departures(examples, _vmap_of_gradient, "with vmap around the gradient,")
    yield _departures(examples, _gradient_of_vmap, "with vmap inside the gradient,")
    alone = {leaf.path: leaf.path for leaf in tried_alone(trial)}
    if tries_rules(trial):
        alone["the cotangent"] = _NO_LEAF  # as in a Jacobian
    for what, path in alone.items():
        examples = [trial, another(trial, 1, path), another(trial, 2, path)]
        how = f"with vmap over {what} alone,"
        try:
            yield _departures(examples, partial(_vmap_of_gradient, only=path), how)
        except RunFailed as failure:
            yield [raised_under("batched", how, failure, trial)]


def _departures(examples: Sequence[Trial], run: _Run, how: str) -> list[Finding | Remark]:
    leaves = _stacked([example.problem.leaves for example in examples])
    seeds = _stacked([list(example.observation.cotangents.values()) for example in examples])
    outputs, gradients = run(examples[0], leaves, {seed.path: seed for seed in seeds})
    for row, example in enumerate(examples):
        rows, plain = (_row(outputs, row), _row(gradients, row)), example.observation
        if reports := list(departures(example, "batched", plain, *rows, how, "unbatched")):
            return reports
    return []


def _stacked(examples: Sequence[Sequence[Leaf]]) -> list[Leaf]:
    return [
        replace(same[0], value=np.stack([leaf.value for leaf in same]), layout="contiguous")
        for same in zip(*examples, strict=True)
    ]


def _row(arrays: Values, row: int) -> Values:
    return {path: array[row, ...] for path, array in arrays.items()}


def _vmap_of_gradient(
    trial: Trial, leaves: Sequence[Leaf], seeds: Mapping[str, Leaf], only: str | None = None
) -> tuple[Values, Values]:
    """With `only`, the examples share every other leaf, unless it is state that they write to."""
    subject, backend, plain = trial.problem.subject, trial.backend, trial.observation

    def both(arrays: Arrays) -> Arrays:
        outputs, gradients = gradients_of(subject, leaves, seeds, arrays)
        return [*outputs, *gradients]

    mapped = (*(only in (None, x.path) or x.state for x in leaves), *(True for _ in seeds))
    choices = zip(leaves, trial.problem.leaves, mapped, strict=False)
    everything = [*(many if varies else one for many, one, varies in choices), *seeds.values()]
    with quiet(), evaluating(backend, everything, trial.problem.policy.seed) as arrays:
        with blaming("backward"):
            rows = backend.vmap(Partial(both, arrays, mapped))(list(compress(arrays, mapped)))
            results = iter([backend.fetch(array) for array in rows])
        outputs = {output.path: next(results) for output in plain.outputs}
    return outputs, dict(zip(plain.gradients, results, strict=True))


def _gradient_of_vmap(
    trial: Trial, leaves: Sequence[Leaf], seeds: Mapping[str, Leaf]
) -> tuple[Values, Values]:
    subject = trial.problem.subject
    run = observe(
        subject,
        leaves,
        lambda outputs: [seeds.get(output.path) for output in outputs],
        trial.problem.policy.seed,
        run_as=trial.backend.vmap(subject),
    )
    return values(run.outputs), values(run.gradients)
