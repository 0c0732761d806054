"""`batched`: under `vmap`, each example gets the value and the gradient that it gets alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradharness.backends.protocol import Arrays as FrameworkArrays
from gradharness.checks.shared.derived import gradients_of
from gradharness.checks.shared.nearby import moved
from gradharness.checks.shared.runs import same_shapes, unwatched, values
from gradharness.checks.shared.variants import departures
from gradharness.guards.recorder import quiet
from gradharness.leaves import Leaf
from gradharness.observe import RunFailed, blaming, evaluating, observe
from gradharness.oracle.rounding import Arrays
from gradharness.results import Finding, Remark
from gradharness.trial import Trial


def batched(trial: Trial) -> Iterator[Finding | Remark]:
    examples = [trial, _another(trial, 1), _another(trial, 2)]
    leaves = _stacked([example.problem.leaves for example in examples])
    seeds = _stacked([list(example.observation.cotangents.values()) for example in examples])
    for how, run in (
        ("with vmap around the gradient,", _vmap_of_gradient),
        ("with vmap inside the gradient,", _gradient_of_vmap),
    ):
        outputs, gradients = run(trial, leaves, {seed.path: seed for seed in seeds})
        for row, example in enumerate(examples):
            rows = _row(outputs, row), _row(gradients, row)
            plain = example.observation
            if reports := list(departures(example, "batched", plain, *rows, how, "unbatched")):
                yield from reports
                return


def _another(trial: Trial, number: int) -> Trial:
    """Other values, so that examples that get mixed up show."""
    problem, shapes = trial.problem, values(trial.observation.outputs)
    try:
        other = unwatched(replace(problem, leaves=moved(trial, number / 8, outward=False)), number)
        if same_shapes(values(other.observation.outputs), shapes):
            return other
    except RunFailed:
        pass  # f is not defined there, and the cotangent alone has to differ.
    return unwatched(problem, number)


def _stacked(examples: Sequence[Sequence[Leaf]]) -> list[Leaf]:
    return [
        replace(same[0], value=np.stack([leaf.value for leaf in same]), layout="contiguous")
        for same in zip(*examples, strict=True)
    ]


def _row(arrays: Arrays, row: int) -> Arrays:
    return {path: array[row, ...] for path, array in arrays.items()}


def _vmap_of_gradient(
    trial: Trial, leaves: Sequence[Leaf], seeds: Mapping[str, Leaf]
) -> tuple[Arrays, Arrays]:
    subject, backend, plain = trial.problem.subject, trial.backend, trial.observation

    def both(arrays: FrameworkArrays) -> FrameworkArrays:
        outputs, gradients = gradients_of(subject, leaves, seeds, arrays)
        return [*outputs, *gradients]

    everything = [*leaves, *seeds.values()]
    with quiet(), evaluating(backend, everything, trial.problem.policy.seed) as arrays:
        with blaming("backward"):
            results = iter([backend.fetch(array) for array in backend.vmap(both)(arrays)])
        outputs = {output.path: next(results) for output in plain.outputs}
    return outputs, dict(zip(plain.gradients, results, strict=True))


def _gradient_of_vmap(
    trial: Trial, leaves: Sequence[Leaf], seeds: Mapping[str, Leaf]
) -> tuple[Arrays, Arrays]:
    subject = trial.problem.subject
    run = observe(
        subject,
        leaves,
        lambda outputs: [seeds.get(output.path) for output in outputs],
        trial.problem.policy.seed,
        run_as=trial.backend.vmap(subject),
    )
    return values(run.outputs), values(run.gradients)
