"""`repeatable`: two runs from the same inputs and the same seed agree."""

from collections.abc import Callable, Iterator

from gradharness.checks.shared.agreement import findings, runs_wide, wide_leaves
from gradharness.checks.shared.runs import (
    identical,
    is_wide,
    precision,
    pull_back,
    same_shapes,
    shared,
    values,
)
from gradharness.names import Phase
from gradharness.observe import Observation, RunFailed
from gradharness.oracle.comparison import compare
from gradharness.oracle.rounding import Arrays, Mismatch, magnitude
from gradharness.oracle.surface import FLOAT64
from gradharness.problem import Tolerance
from gradharness.results import Finding
from gradharness.trial import Trial

_RESULTS: list[tuple[Phase, str, Callable[[Observation], Arrays]]] = [
    ("forward", "the value of", lambda run: values(run.outputs)),
    ("backward", "the gradient of", lambda run: values(run.gradients)),
]


@shared
def repeatable(trial: Trial) -> list[Finding]:
    return list(_repeatable(trial))


def _repeatable(trial: Trial) -> Iterator[Finding]:
    problem, first = trial.problem, trial.observation
    second = pull_back(trial, problem.subject, problem.leaves, first.cotangents)
    for phase, what, result in _RESULTS:
        before, after = result(first), result(second)
        if identical(after, before):
            continue
        if not same_shapes(after, before):
            yield trial.finding("repeatable", phase, "a second run gives arrays of other shapes")
            return
        tolerance = problem.policy.tolerance
        changed = compare(after, before, precision(trial), 0, None, tolerance).mismatches
        if changed and not _is_rounding(trial, changed, before, result):
            what = f"in a second run {what}"
            yield from findings(trial, "repeatable", phase, changed, what, "in the first it was")
            return


def _is_rounding(
    trial: Trial, changed: list[Mismatch], first: Arrays, result: Callable[[Observation], Arrays]
) -> bool:
    """Atomic additions come in any order. What that does is small, and shrinks in float64."""
    problem = trial.problem
    largest = max(float(magnitude(array).max(initial=0)) for array in first.values())
    small = Tolerance(rtol=0, atol=2 * precision(trial) ** 0.5 * largest)
    after, before = {m.path: m.found for m in changed}, {m.path: m.right for m in changed}
    if compare(after, before, precision(trial), 0, None, small).mismatches:
        return False
    if is_wide(problem.leaves) or problem.reference is not problem.subject or not runs_wide(trial):
        return True
    seeds = trial.observation.cotangents
    try:
        one, other = (
            result(pull_back(trial, problem.subject, wide_leaves(trial), seeds)) for _ in range(2)
        )
    except RunFailed:
        return True
    if any(array.dtype.name in ("float16", "float32", "complex64") for array in one.values()):
        return True
    tiny = Tolerance(rtol=0, atol=4 * precision(trial) * largest)
    return not same_shapes(one, other) or not compare(one, other, FLOAT64, 0, None, tiny).mismatches
