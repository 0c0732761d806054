"""`compiled`: through `jax.jit` or `torch.compile`, f gives what it gives eagerly."""

from collections.abc import Iterator

from gradharness.checks.shared.runs import values
from gradharness.checks.shared.variants import departures
from gradharness.core.results import Finding, Remark
from gradharness.run import cotangents
from gradharness.run.observe import observe
from gradharness.run.trial import Trial


def compiled(trial: Trial) -> Iterator[Finding | Remark]:
    problem, eager = trial.problem, trial.observation
    subject, seed = problem.subject, problem.policy.seed
    function = trial.backend.compile(subject)
    run = observe(subject, problem.leaves, cotangents.signed(seed), seed, run_as=function)
    outputs, gradients = values(run.outputs), values(run.gradients)
    yield from departures(trial, "compiled", eager, outputs, gradients, "compiled,", "eagerly")
