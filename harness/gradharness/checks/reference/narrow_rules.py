"""Holding a rule in 16 bits to what rounding should cost, as kernel libraries do."""

from contextlib import suppress
from functools import cache

from gradharness.checks.reference.compare import findings, gradient_probe
from gradharness.core.errors import Unsupported
from gradharness.core.results import Finding
from gradharness.oracle.comparison import all_finite, same_shapes
from gradharness.oracle.rounding import Values
from gradharness.oracle.sixteen_bits import coarser_than_plain, persistent_errors
from gradharness.oracle.thresholds import TF32, Tolerance
from gradharness.run.observe import RunFailed, values
from gradharness.run.problem import Function
from gradharness.run.trial import Trial

_WHAT, _SOURCE = "for a random cotangent, the gradient of", "the verified float64 gradient is"


def faults_under_rounding(
    trial: Trial, found: Values, right: Values, exact: Function
) -> list[Finding]:
    """Return what is wrong with the first run's gradient, which is within its bands of `right`."""
    epsilon, cotangents = trial.epsilon, trial.observation.cotangents
    if epsilon < TF32 or not trial.tries_rules or trial.policy.tolerance != Tolerance():
        return []
    if any(leaf.domain for leaf in trial.problem.leaves) or not all_finite(right):
        return []
    probe, plain = (
        gradient_probe(trial, found, cotangents, exact),
        cache(lambda: _plain(trial, right)),
    )
    same = exact is trial.problem.subject
    if wrong := list(persistent_errors(found, right, plain, probe, epsilon, same_formula=same)):
        return list(findings(trial, "gradient", "backward", wrong, _WHAT, _SOURCE))
    if (usual := plain()) and (
        coarse := list(coarser_than_plain(found, right, usual, probe, epsilon))
    ):
        pattern = (
            f"{coarse[0][1]:.0f} times the error of plain code in this dtype: a sum or an "
            "intermediate value may need float32"
        )
        wrong = [mismatch for mismatch, _ in coarse]
        return list(findings(trial, "gradient", "backward", wrong, _WHAT, _SOURCE, pattern))
    return []


def _plain(trial: Trial, like: Values) -> Values | None:
    """Return the framework's own gradient of the reference's forward code, in the same dtypes."""
    reference = trial.problem.reference
    function = reference if reference.backend is trial.backend else trial.problem.subject
    with suppress(RunFailed, Unsupported):
        gradients = values(trial.run_without_rules(function).gradients)
        kept = {path: gradients[path] for path in like}
        return kept if same_shapes(kept, like) and all_finite(kept) else None
    return None
