"""Whether two runs of one computation agree, as closely as rounding lets them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gradharness.checks.shared.runs import (
    is_wide,
    outputs_of,
    precision,
    pull_back,
    same_shapes,
    shared,
    values,
    widened,
)
from gradharness.leaves import Leaf
from gradharness.names import CheckName, Phase
from gradharness.observe import Observation, RunFailed, evaluate
from gradharness.oracle.comparison import BFLOAT16, TF32, Comparison, compare
from gradharness.oracle.rounding import Arrays, Computation, Mismatch, Probe
from gradharness.oracle.wording import describe, error_map
from gradharness.problem import Function, Tolerance
from gradharness.results import Finding
from gradharness.trial import Trial

_LEAVES_NAMED = 3


def compare_outputs(trial: Trial, found: Arrays, right: Arrays, exact: Function) -> Comparison:
    """`exact` is the function to learn from, in float64, what rounding can do."""

    def computation(function: Function) -> Computation:
        return lambda leaves: outputs_of(trial, function, leaves)

    leaves, subject = trial.problem.leaves, trial.problem.subject
    probe = probing(trial, leaves, computation(exact), computation(subject), found)
    # A forward pass may work in fewer bits than its dtype has: that is a choice, not a fault.
    return compare(found, right, precision(trial), BFLOAT16, probe, trial.problem.policy.tolerance)


def compare_gradients(
    trial: Trial,
    found: Arrays,
    right: Arrays,
    exact: Function,
    seeds: Mapping[str, Leaf],
    forward_precision: float = 0.0,
) -> Comparison:
    leaves, count = trial.problem.leaves, len(trial.problem.leaves)

    def computation(function: Function) -> Computation:
        def run(given: Sequence[Leaf]) -> Arrays:
            moved = dict(zip(seeds, given[count:], strict=True))
            return values(pull_back(trial, function, given[:count], moved).gradients)

        return run

    both = [*leaves, *(replace(seed, path=f"cotangent of {seed.path}") for seed in seeds.values())]
    probe = probing(trial, both, computation(exact), computation(trial.problem.subject), found)
    coarsest = max(forward_precision, TF32 if trial.backend.device == "cuda" else 0.0)
    return compare(found, right, precision(trial), coarsest, probe, trial.problem.policy.tolerance)


def probing(
    trial: Trial, leaves: Sequence[Leaf], exact: Computation, own: Computation, like: Arrays
) -> Probe:
    """Where f cannot run in float64, its own dtype stands in, and shows the conditioning alone."""

    def defined(computation: Computation, given: Sequence[Leaf]) -> Arrays | None:
        try:
            result = computation(given)
        except RunFailed:
            return None
        kept = result and {path: result[path] for path in like if path in result}
        return kept if kept and same_shapes(kept, like) else None

    def widest_possible(given: Sequence[Leaf]) -> Arrays | None:
        narrowed = (old.holding(new.value) for old, new in zip(leaves, given, strict=True))
        return defined(exact, given) if runs_wide(trial) else defined(own, list(narrowed))

    seed = trial.problem.policy.seed
    return Probe(leaves, widest_possible, lambda given: defined(own, given), seed)


@shared
def runs_wide(trial: Trial) -> bool:
    try:
        return same_shapes(wide_outputs(trial, trial.problem.reference), own_outputs(trial))
    except RunFailed:
        return False


@shared
def wide_leaves(trial: Trial) -> list[Leaf]:
    return widened(trial.problem.leaves)


@shared
def wide_outputs(trial: Trial, function: Function) -> Arrays:
    return outputs_of(trial, function, wide_leaves(trial))


def own_outputs(trial: Trial) -> Arrays:
    return values(trial.observation.outputs)


@shared
def is_random(trial: Trial) -> bool:
    """Whether the value depends on the seed, by more than the order of atomic additions."""
    problem, own = trial.problem, own_outputs(trial)
    for seed in (problem.policy.seed + 1, problem.policy.seed + 2):
        other = values(evaluate(problem.subject, problem.leaves, seed))
        if not same_shapes(other, own):
            return True
        loose = Tolerance(rtol=precision(trial) ** 0.5 / 4)
        if compare(other, own, precision(trial), 0.0, None, loose).mismatches:
            return True
    return False


def wide_pull_back(trial: Trial, function: Function, own: Observation) -> Observation:
    if function is trial.problem.subject and is_wide(trial.problem.leaves):
        return own
    return pull_back(trial, function, wide_leaves(trial), own.cotangents)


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
    for rank, mismatch in enumerate(mismatches[:_LEAVES_NAMED], 1):
        message = describe(mismatch, what, source)
        if rank == _LEAVES_NAMED and (others := [m.path for m in mismatches[rank:]]):
            message += f"\nalso wrong: {', '.join(others[:8])}{', ...' * (len(others) > 8)}"
        leaf = mismatch.path if mismatch.path in paths else None
        yield trial.finding(check, phase, message, leaf=leaf, error_map=error_map(mismatch))
