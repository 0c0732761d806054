"""Comparing a trial's outputs or gradients with others, as closely as rounding allows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from gradharness.checks.reference.precision import Precision
from gradharness.core.leaves import Leaf
from gradharness.core.names import CheckName, Phase
from gradharness.core.results import Finding
from gradharness.oracle.comparison import (
    Against,
    Comparison,
    Mismatch,
    Standard,
    compare,
    same_shapes,
)
from gradharness.oracle.rounding import Computation, RoundingProbe, Values
from gradharness.oracle.thresholds import BFLOAT16, TF32
from gradharness.oracle.wording import describe, error_map
from gradharness.run.observe import RunFailed, values
from gradharness.run.problem import Function
from gradharness.run.trial import Trial, renamed

LEAVES_DESCRIBED, LEAVES_NAMED = 3, 8


def compare_outputs(
    trial: Trial, precision: Precision, found: Values, right: Values, against: Against = "run"
) -> Comparison:
    subject, reference = trial.problem.subject, trial.problem.reference
    exact = partial(trial.evaluate, reference) if trial.runs_in_float64(reference) else None
    probe = rounding_probe(
        trial, trial.problem.leaves, exact, partial(trial.evaluate, subject), found
    )
    standard = Standard(
        precision.dtype,
        trial.policy.tolerance,
        probe,
        against,
        loose=trial.policy.loose_tolerance,
        known_epsilon=precision.forward,
        coarsest_epsilon=BFLOAT16,  # A forward pass in fewer bits is a choice, not a fault.
        right_in_float64=lambda: trial.is_exact_in_float64,
    )
    return compare(found, right, standard)


def compare_gradients(
    trial: Trial,
    precision: Precision,
    found: Values,
    right: Values,
    cotangents: Mapping[str, Leaf],
    exact: Function,
    against: Against = "run",
    forward: Comparison | None = None,
) -> Comparison:
    """Compare gradients, measuring the rounding error with `exact` in float64.

    `forward` is the comparison of the outputs of the same two runs.
    """
    subject, probe = trial.problem.subject, gradient_probe(trial, found, cotangents, exact)
    standard = replace(
        derivative_standard(trial, precision, probe, forward),
        against=against,
        right_in_float64=lambda: against == "verified" and exact is subject,
        jitters=() if against == "literal" else _jitters(trial, precision),
    )
    return compare(found, right, standard)


def gradient_probe(
    trial: Trial, like: Values, cotangents: Mapping[str, Leaf], exact: Function
) -> RoundingProbe:
    subject, count = trial.problem.subject, len(trial.problem.leaves)

    def gradients(function: Function, given: Sequence[Leaf]) -> Values:
        moved = dict(zip(cotangents, given[count:], strict=True))
        return values(trial.run(moved, leaves=given[:count], function=function).gradients)

    def make() -> RoundingProbe:
        leaves = [*trial.problem.leaves, *renamed(cotangents.values(), "cotangent")]
        wide = partial(gradients, exact) if trial.runs_in_float64(exact) else None
        return rounding_probe(trial, leaves, wide, partial(gradients, subject), like)

    is_first = cotangents is trial.observation.cotangents
    return trial.cached(("probe", exact, *like), make) if is_first else make()


def _jitters(trial: Trial, precision: Precision) -> list[tuple[float, float]]:
    """Return the moves that rounding may stand for: a few bits, then enough for a rare flip."""
    epsilon = max(precision.dtype, precision.forward)
    if epsilon < TF32:
        return [(16 * epsilon, 0.0), (512 * epsilon, 0.0)]
    # In 16 bits, adding 1 makes small values equal. A rule's own faults could hide behind that.
    return [(epsilon, 0.0)] + [(2 * epsilon, 1.0)] * (not trial.ran_rules)


def derivative_standard(
    trial: Trial, precision: Precision, probe: RoundingProbe, forward: Comparison | None
) -> Standard:
    """Return the standard for a derivative, which may be as coarse as the forward pass is."""
    seen = forward.epsilon if forward and not forward.mismatches else 0.0
    # A few outputs show that f narrows inside, but not how far: the derivative may show more.
    narrows = seen >= TF32 > precision.dtype
    return Standard(
        precision.dtype,
        trial.policy.tolerance,
        probe,
        loose=trial.policy.loose_tolerance,
        known_epsilon=max(seen, precision.coarsest),
        coarsest_epsilon=BFLOAT16 if narrows else TF32 if trial.backend.device == "cuda" else 0.0,
    )


def rounding_probe(
    trial: Trial, leaves: Sequence[Leaf], exact: Computation | None, own: Computation, like: Values
) -> RoundingProbe:
    """Return a probe of the arrays in `like`. With no `exact`, it shows the conditioning alone."""

    def if_defined(computation: Computation, given: Sequence[Leaf]) -> Values | None:
        try:
            result = computation(given) or {}
        except RunFailed:
            return None
        kept = {path: result[path] for path in like if path in result}
        return kept if same_shapes(kept, like) else None

    def widest_possible(given: Sequence[Leaf]) -> Values | None:
        if exact is not None:
            return if_defined(exact, given)
        return if_defined(own, [old.holding(x.value) for old, x in zip(leaves, given, strict=True)])

    return RoundingProbe(leaves, widest_possible, partial(if_defined, own), trial.policy.seed)


def digits_lost(what: str, comparison: Comparison) -> str:
    return (
        f"rounding alone moves the {what} by {comparison.excused:.0%} in this dtype: the formula "
        "is unstable at this input. Choose another input or a wider dtype, or give a `tolerance`"
    )


def findings(
    trial: Trial,
    check: CheckName,
    phase: Phase,
    mismatches: Sequence[Mismatch],
    what: str,
    source: str,
    pattern: str | None = None,
) -> Iterator[Finding]:
    """Yield a finding for each of the first few mismatches: "{what} x[0] is 1, but {source} 2"."""
    paths = {leaf.path for leaf in trial.problem.leaves}
    for rank, mismatch in enumerate(mismatches[:LEAVES_NAMED]):
        message = describe(mismatch, what, source, pattern)
        leaf = mismatch.path if mismatch.path in paths else None
        if rank < LEAVES_DESCRIBED:
            yield trial.finding(check, phase, message, leaf=leaf, error_map=error_map(mismatch))
        else:
            yield trial.finding(check, phase, message.partition("\n")[0], leaf=leaf)
    if others := [mismatch.path for mismatch in mismatches[LEAVES_NAMED:]]:
        yield trial.finding(check, phase, f"also wrong: {listed(others)}")


def listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:LEAVES_NAMED]) + ", ..." * (len(paths) > LEAVES_NAMED)
