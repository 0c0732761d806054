"""`repeatable`: two runs from the same inputs and seed agree, as do two passes over one graph."""

from collections.abc import Callable, Iterable, Iterator

from gradharness.checks.shared.agreement import findings
from gradharness.checks.shared.blame import blame_rule
from gradharness.checks.shared.runs import (
    identical,
    is_wide,
    learnt_precisions,
    precision,
    pull_back,
    same_shapes,
    shared,
    tries_rules,
    values,
)
from gradharness.checks.shared.wide import is_exact_in_float64, wide_leaves
from gradharness.core.errors import Unsupported
from gradharness.core.names import CheckName, Phase
from gradharness.core.results import Finding, Remark
from gradharness.oracle.comparison import Standard, compare, within
from gradharness.oracle.rounding import Values, magnitude, precision_of
from gradharness.oracle.surface import FLOAT64
from gradharness.run import cotangents
from gradharness.run.observe import Observation, RunFailed, observe
from gradharness.run.trial import Trial

Reading = Callable[[Observation], Values]

_READINGS: list[tuple[Phase, str, Reading]] = [
    ("forward", "the value of", lambda run: values(run.outputs)),
    ("backward", "the gradient of", lambda run: values(run.gradients)),
]


def repeatable(trial: Trial) -> Iterable[Finding | Remark]:
    return unrepeatable(trial) or _second_pass(trial)


def _second_pass(trial: Trial) -> Iterator[Finding | Remark]:
    """A rule may work in place on what it saved, which `retain_graph` and `jacobian` then meet."""
    if not tries_rules(trial):
        return
    problem, subject, seed = trial.problem, trial.problem.subject, trial.problem.policy.seed
    make, again = cotangents.signed(seed), "a second backward pass over one graph"
    try:
        run = observe(subject, problem.leaves, make, seed, run_as=subject, writes=False, again=True)
    except (RunFailed, Unsupported) as refusal:  # Whoever tries it is told, so nothing is hidden.
        yield Remark("repeatable", "note", f"{again} raises {str(refusal).splitlines()[0]}")
        return
    yield from (blame_rule(trial, found) for found in _differences(trial, run, again))


@shared
def unrepeatable(trial: Trial) -> list[Finding]:
    """How two runs differ. If they do, no other check can learn anything from a rerun."""
    if reproductions(trial):
        return []
    problem, seed = trial.problem, trial.problem.policy.seed
    subject, leaves = problem.subject, problem.leaves
    found = list(
        _differences(trial, pull_back(trial, subject, leaves, trial.observation.cotangents))
    )
    if found and subject.staged is not subject and not problem.policy.drawn:
        # The first run was eager, and a compiler may round otherwise: like must meet like.
        eager = observe(subject, leaves, cotangents.signed(seed), seed, run_as=subject)
        return list(_differences(trial, eager))
    return found


@shared
def reproductions(trial: Trial) -> list[CheckName]:
    """The checks whose own run gave what the first one did, which saves making one here."""
    return []


def _differences(
    trial: Trial, second: Observation, again: str = "a second run"
) -> Iterator[Finding]:
    problem, first = trial.problem, trial.observation
    for phase, what, read in _READINGS:
        before, after = read(first), read(second)
        if identical(after, before):
            continue
        if not same_shapes(after, before):
            yield trial.finding("repeatable", phase, f"{again} gives arrays of other shapes")
            return
        standard = Standard(precision(trial), problem.policy.tolerance)
        changed = compare(after, before, standard).mismatches
        if changed and not _is_rounding(trial, after, before, read):
            what = f"in {again} {what}"
            yield from findings(trial, "repeatable", phase, changed, what, "in the first it was")
            return


def _is_rounding(trial: Trial, after: Values, before: Values, read: Reading) -> bool:
    """Atomic additions come in any order. What that does is small, and vanishes in float64."""
    problem, narrow = trial.problem, [p for p in learnt_precisions(trial) if p > precision(trial)]
    largest = max(float(magnitude(array).max(initial=0)) for array in before.values())
    small = within(after, before, 0, 2 * max([precision(trial), *narrow]) ** 0.5 * largest)
    if narrow or is_wide(problem.leaves) or not is_exact_in_float64(trial):
        return small
    leaves, seeds = wide_leaves(trial), trial.observation.cotangents
    try:
        one, other = (read(pull_back(trial, problem.subject, leaves, seeds)) for _ in range(2))
    except RunFailed:
        return small
    if not same_shapes(one, other) or precision_of(a.dtype.name for a in one.values()) > FLOAT64:
        return small
    if identical(one, other):
        return small
    # Where the terms of a sum cancel, the rounding is large beside the result, in both dtypes.
    spread = max(float(magnitude(one[path] - other[path]).max(initial=0)) for path in one)
    scaled = 64 * spread * precision(trial) / FLOAT64
    vanishes = spread <= max(4 * precision(trial) * largest, 1e-13)
    return vanishes and (small or within(after, before, 0, scaled))
