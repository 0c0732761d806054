"""A hand-written rule may skip the gradients that nobody needs, and skip the wrong ones."""

from collections.abc import Iterator
from dataclasses import replace

from gradharness import cotangents
from gradharness.checks.errors import as_finding
from gradharness.checks.repeatable import repeatable
from gradharness.checks.shared.runs import differentiated, values
from gradharness.checks.shared.variants import departures
from gradharness.observe import RunFailed, observe
from gradharness.results import Finding
from gradharness.trial import Trial

_LEAVES_TRIED_ALONE = 4


def each_leaf_alone(trial: Trial) -> Iterator[Finding]:
    """Holding the other leaves fixed must not change a leaf's gradient."""
    problem, moving, whole = trial.problem, differentiated(trial), trial.observation
    if problem.policy.drawn or len(moving) < 2 or not trial.recorder.rule_sites:
        return
    subject, seed = problem.subject, problem.policy.seed
    for leaf in moving[:_LEAVES_TRIED_ALONE]:
        leaves = [replace(other, grad=other is leaf) for other in problem.leaves]
        how = f"with only {leaf.path} differentiated,"
        try:
            run = observe(
                subject, leaves, cotangents.signed(seed), seed, run_as=subject, writes=False
            )
        except RunFailed as failure:
            if failure.phase == "forward":
                continue  # f itself may differentiate by the others.
            raised = as_finding("gradient", failure, trial)
            yield replace(raised, message=f"{how} the backward pass raises {raised.message}")
            return
        plain = replace(whole, gradients={leaf.path: whole.gradients[leaf.path]})
        results = values(run.outputs), values(run.gradients)
        reports = departures(trial, "gradient", plain, *results, how, "with all of them")
        if (found := [r for r in reports if isinstance(r, Finding)]) and not repeatable(trial):
            yield from found
            return
