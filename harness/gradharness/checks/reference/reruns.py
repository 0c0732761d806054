"""Whether a second run gives what the first did, apart from the order of atomic additions."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from gradharness.checks.reference.compare import findings
from gradharness.checks.reference.precision import Precision
from gradharness.core.errors import Unsupported
from gradharness.core.names import Phase
from gradharness.core.results import Finding
from gradharness.oracle.comparison import Standard, agree, compare, identical, same_shapes, within
from gradharness.oracle.rounding import Values, magnitude
from gradharness.oracle.thresholds import FLOAT64, REORDERING_MARGIN, gross_rtol
from gradharness.run.observe import Observation, RunFailed, values
from gradharness.run.trial import Trial, coarsest_epsilon


def rerun_findings(trial: Trial, precision: Callable[[], Precision]) -> list[Finding]:
    """Return how a second run differs. `precision` is costly, and needed only if one does."""
    with suppress(RunFailed, Unsupported):  # `layout` needs this run too, which saves one.
        changes, first = trial.layout_changes[:1], trial.observation
        if any(_agree(trial, trial.run_in_layout(change, first)) for change in changes):
            return []
    for run in _reruns(trial):
        outputs, gradients = values(run.outputs), values(run.gradients)
        found = compare_with_first_run(trial, precision, outputs, gradients, "in a second run")
        if not found:
            break
    return found


def _agree(trial: Trial, run: Observation) -> bool:
    """Return whether a run gives the first one's results, but for their last bits."""
    standard, first = Standard(trial.epsilon, trial.policy.tolerance), trial.observation
    pairs = (values(run.outputs), trial.outputs), (values(run.gradients), values(first.gradients))
    return all(
        identical(*pair) or (same_shapes(*pair) and agree(*pair, standard)) for pair in pairs
    )


def _reruns(trial: Trial) -> Iterator[Observation]:
    """Yield runs of which any that agrees with the first shows f to be repeatable."""
    first, subject = trial.observation, trial.problem.subject
    yield trial.run(first.cotangents)
    if subject.staged is not subject and not trial.policy.prefer_staged:
        yield trial.run(run_as=subject)  # The first run was eager, and a compiler rounds otherwise.


def compare_with_first_run(
    trial: Trial, precision: Callable[[], Precision], outputs: Values, gradients: Values, label: str
) -> list[Finding]:
    """Return how a repetition of the first run differs from it by more than reordering explains."""
    passes: list[tuple[Phase, str, Values]] = [
        ("forward", "value", outputs),
        ("backward", "gradient", gradients),
    ]
    for phase, noun, after in passes:
        before = _results(trial.observation, phase)
        if identical(after, before):
            continue
        if not same_shapes(after, before):
            return [trial.finding("repeatable", phase, f"{label} the arrays have other shapes")]
        changed = compare(after, before, Standard(trial.epsilon, trial.policy.tolerance)).mismatches
        if changed and not _is_reordering(trial, precision(), phase, after):
            what, source = f"{label} the {noun} of", "in the first it was"
            return list(findings(trial, "repeatable", phase, changed, what, source))
    return []


def _results(run: Observation, phase: Phase) -> Values:
    return values(run.outputs if phase == "forward" else run.gradients)


def _is_reordering(trial: Trial, precision: Precision, phase: Phase, after: Values) -> bool:
    """Return whether a difference is as from atomic additions: small, and gone in float64."""
    before, epsilon = _results(trial.observation, phase), precision.dtype
    largest = max(float(magnitude(array).max(initial=0)) for array in before.values())
    small = within(after, before, 0, 2 * gross_rtol(precision.coarsest) * largest)
    if precision.coarsest > epsilon or trial.is_float64 or not trial.is_exact_in_float64:
        return small
    cotangents, leaves = trial.observation.cotangents, trial.float64_leaves
    try:
        one, other = (_results(trial.run(cotangents, leaves=leaves), phase) for _ in range(2))
    except RunFailed:
        return small
    stays_narrow = coarsest_epsilon(array.dtype.name for array in one.values()) > FLOAT64
    if stays_narrow or not same_shapes(one, other) or identical(one, other):
        return small
    # Where the terms of a sum cancel, the rounding is large beside the result, in both dtypes.
    spread = max(float(magnitude(one[path] - other[path]).max(initial=0)) for path in one)
    scaled = REORDERING_MARGIN * spread * epsilon / FLOAT64
    vanishes = spread <= max(4 * epsilon * largest, 1e-13)
    return vanishes and (small or within(after, before, 0, scaled))
