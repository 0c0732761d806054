"""A trial's functions in float64."""

from gradharness.checks.shared.runs import (
    is_wide,
    outputs_of,
    own_outputs,
    pull_back,
    same_shapes,
    shared,
    values,
    widened,
)
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.oracle.comparison import within
from gradharness.oracle.rounding import Values
from gradharness.run.observe import Observation, RunFailed
from gradharness.run.problem import Function
from gradharness.run.trial import Trial


@shared
def wide_leaves(trial: Trial) -> list[Leaf]:
    return widened(trial.problem.leaves)


@shared
def wide_outputs(trial: Trial, function: Function) -> Values:
    problem = trial.problem
    if function is problem.subject and not problem.policy.drawn and not is_wide(problem.leaves):
        # It will be differentiated too, and a compiler can serve both from that one program.
        try:
            return values(wide_pull_back(trial, function, trial.observation).outputs)
        except RunFailed as failure:
            if failure.phase == "forward":
                raise
    return outputs_of(trial, function, wide_leaves(trial))


def wide_pull_back(trial: Trial, function: Function, own: Observation) -> Observation:
    """With the cotangents of `own`."""
    if function is trial.problem.subject and is_wide(trial.problem.leaves):
        return own
    if own is trial.observation:
        return _first_pull_back(trial, function)
    return pull_back(trial, function, wide_leaves(trial), own.cotangents)


@shared
def _first_pull_back(trial: Trial, function: Function) -> Observation:
    return pull_back(trial, function, wide_leaves(trial), trial.observation.cotangents)


@shared
def runs_wide(trial: Trial, function: Function) -> bool:
    try:
        return same_shapes(wide_outputs(trial, function), own_outputs(trial))
    except (RunFailed, Unsupported):
        return False


@shared
def is_exact_in_float64(trial: Trial) -> bool:
    """Whether the subject, given float64, gives what the reference does."""
    functions = trial.problem.subject, trial.problem.reference
    if not all(runs_wide(trial, function) for function in functions):
        return False
    ours, theirs = (wide_outputs(trial, function) for function in functions)
    return ours is theirs or within(ours, theirs, 1e-9)
