"""Whether two runs of one computation agree, as closely as rounding lets them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gradharness.checks.shared.runs import (
    learnt_precisions,
    outputs_of,
    precision,
    pull_back,
    same_shapes,
    shared,
    values,
)
from gradharness.checks.shared.wide import is_exact_in_float64, runs_wide
from gradharness.core.leaves import Leaf
from gradharness.core.names import CheckName, Phase
from gradharness.core.results import Finding
from gradharness.oracle.comparison import Comparison, Standard, compare, within
from gradharness.oracle.rounding import Computation, Mismatch, Probe, Values
from gradharness.oracle.surface import BFLOAT16, TF32
from gradharness.oracle.wording import describe, error_map
from gradharness.run import cotangents
from gradharness.run.observe import RunFailed, observe
from gradharness.run.problem import Function
from gradharness.run.trial import Trial

LEAVES_NAMED = 3


def compare_outputs(
    trial: Trial, found: Values, right: Values, *, true: bool = False, literal: bool = False
) -> Comparison:
    """`right` is another run's, unless it is the `true` value or a `literal` one."""

    def computation(function: Function) -> Computation:
        return lambda leaves: outputs_of(trial, function, leaves)

    problem = trial.problem
    exact = computation(problem.reference) if runs_wide(trial, problem.reference) else None
    standard = standard_for(trial, problem.leaves, exact, computation(problem.subject), found)
    # A forward pass may work in fewer bits than its dtype has: that is a choice, not a fault.
    standard = replace(
        standard, coarsest=BFLOAT16, right_in_float64=lambda: is_exact_in_float64(trial)
    )
    firm = (true or literal) and not problem.policy.drawn
    return compare(found, right, replace(standard, literal=literal, firm=firm))


def compare_gradients(
    trial: Trial,
    found: Values,
    right: Values,
    seeds: Mapping[str, Leaf],
    exact: Function,
    forward: Comparison | None = None,
    *,
    verified: bool = False,
    literal: bool = False,
) -> Comparison:
    """What rounding can do is learnt from `exact` in float64, where it may have been `verified`."""
    subject, leaves = trial.problem.subject, trial.problem.leaves

    def computation(function: Function) -> Computation:
        def run(given: Sequence[Leaf]) -> Values:
            moved = dict(zip(seeds, given[len(leaves) :], strict=True))
            return values(pull_back(trial, function, given[: len(leaves)], moved).gradients)

        return run

    both = [*leaves, *(replace(seed, path=f"cotangent of {seed.path}") for seed in seeds.values())]
    wide = computation(exact) if runs_wide(trial, exact) else None
    standard = standard_for(trial, both, wide, computation(subject), found, forward)
    standard = replace(standard, right_in_float64=lambda: verified and exact is subject)
    firm = (verified or literal) and not trial.problem.policy.drawn
    return compare(found, right, replace(standard, literal=literal, firm=firm))


def standard_for(
    trial: Trial,
    leaves: Sequence[Leaf],
    exact: Computation | None,
    own: Computation,
    like: Values,
    forward: Comparison | None = None,
) -> Standard:
    """With no `exact`, the own dtype stands in for float64, and shows the conditioning alone."""

    def defined(computation: Computation, given: Sequence[Leaf]) -> Values | None:
        try:
            result = computation(given) or {}
        except RunFailed:
            return None
        kept = {path: result[path] for path in like if path in result}
        return kept if same_shapes(kept, like) else None

    def widest_possible(given: Sequence[Leaf]) -> Values | None:
        if exact is not None:
            return defined(exact, given)
        return defined(own, [old.holding(x.value) for old, x in zip(leaves, given, strict=True)])

    policy = trial.problem.policy
    seen = [forward.precision] if forward and not forward.mismatches else []
    # A few outputs show that f narrows inside, but not how far: the gradient may show more.
    narrows = any(found >= TF32 > precision(trial) for found in seen)
    return Standard(
        precision(trial),
        policy.tolerance,
        Probe(leaves, widest_possible, lambda given: defined(own, given), policy.seed),
        coarsest=BFLOAT16 if narrows else TF32 if trial.backend.device == "cuda" else 0.0,
        known=max([0.0, *seen, *learnt_precisions(trial)]),
    )


def digits_lost(what: str, comparison: Comparison) -> str:
    return (
        f"rounding alone moves the {what} by {comparison.looseness:.0%} in this dtype: the formula "
        "is unstable at this input. Choose another input or a wider dtype, or give a `tolerance`"
    )


@shared
def is_random(trial: Trial) -> bool:
    """Whether f depends on the seed, by more than the order of atomic additions."""
    problem, first = trial.problem, trial.observation
    make, rtol = cotangents.signed(problem.policy.seed), precision(trial) ** 0.5 / 4
    for offset in range(1, 5):
        run = observe(problem.subject, problem.leaves, make, problem.policy.seed + offset)
        pairs = [(values(run.outputs), values(first.outputs))]
        if hides_masks(trial):
            pairs.append((values(run.gradients), values(first.gradients)))
        if not all(same_shapes(*pair) and within(*pair, rtol) for pair in pairs):
            return True
    return False


def hides_masks(trial: Trial) -> bool:
    """Over a zero, another random mask gives the same value and yet another gradient."""
    return not all(leaf.value.all() for leaf in trial.problem.leaves if leaf.grad)


def findings(
    trial: Trial,
    check: CheckName,
    phase: Phase,
    mismatches: Sequence[Mismatch],
    what: str,
    source: str,
) -> Iterator[Finding]:
    """`what` and `source` frame the message: "{what} x[0] is 1, but {source} 2"."""
    paths = {leaf.path for leaf in trial.problem.leaves}
    for rank, mismatch in enumerate(mismatches[:LEAVES_NAMED], 1):
        message = describe(mismatch, what, source)
        if rank == LEAVES_NAMED and (others := [m.path for m in mismatches[rank:]]):
            message += f"\nalso wrong: {', '.join(others[:8])}{', ...' * (len(others) > 8)}"
        leaf = mismatch.path if mismatch.path in paths else None
        yield trial.finding(check, phase, message, leaf=leaf, error_map=error_map(mismatch))
