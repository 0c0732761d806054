"""The paths that a hand-written rule takes only when an input is frozen or an output is unused."""

from contextlib import suppress
from dataclasses import replace

from gradharness.checks.shared.runs import inexact_outputs, shared, tried_alone, tries_rules
from gradharness.core.errors import Unsupported
from gradharness.run import cotangents
from gradharness.run.observe import Observation
from gradharness.run.trial import Trial


@shared
def with_frozen_inputs(trial: Trial) -> dict[str, Trial]:
    """A guarded run for each leaf alone, by the words that introduce it."""
    problem, branches = trial.problem, {}
    for leaf in tried_alone(trial):
        alone = replace(problem, leaves=[replace(x, grad=x is leaf) for x in problem.leaves])
        with suppress(Unsupported):
            branches[f"with only {leaf.path} differentiated,"] = Trial.of(alone)
    return branches


@shared
def _with_unused_outputs(trial: Trial) -> dict[str, Trial]:
    problem, branches = trial.problem, {}
    for kind in cotangents.each_output_alone(inexact_outputs(trial), problem.policy.seed):
        with suppress(Unsupported):
            branches[f"with {kind.name},"] = Trial.of(problem, kind.make)
    return branches


def finished_branches(trial: Trial) -> dict[str, Trial]:
    """One that raises is for `gradient` to report."""
    if not (tries_rules(trial) and isinstance(trial.outcome, Observation)):
        return {}
    branches = with_frozen_inputs(trial) | _with_unused_outputs(trial)
    return {how: run for how, run in branches.items() if isinstance(run.outcome, Observation)}
