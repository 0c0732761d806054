"""Wording a wrong gradient, and finding the mistake behind it with a few more runs."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from gradharness.checks.reference.compare import LEAVES_NAMED, findings
from gradharness.checks.reference.finite_differences import FiniteDifferences
from gradharness.core.results import Finding
from gradharness.oracle.comparison import Mismatch, identical, same_shapes, within
from gradharness.oracle.coordinates import as_vector, norm, only
from gradharness.oracle.verify import Verdict
from gradharness.run.cotangents import CONSTANT, ONES
from gradharness.run.observe import Observation, RunFailed, values
from gradharness.run.trial import Trial

_STEP = 2.0**-12


def gradient_findings(
    differences: FiniteDifferences, run: Observation, wrong: Sequence[Mismatch], source: str
) -> list[Finding]:
    """Describe wrong elements. The gradient of a scalar is quoted for a cotangent of 1."""
    trial, what = differences.trial, "the gradient of"
    pattern = _mistake(differences, run, [mismatch.path for mismatch in wrong[:LEAVES_NAMED]])
    cotangents = [leaf.value for leaf in run.cotangents.values()]
    if run is trial.observation and sum(cotangent.size for cotangent in cotangents) != 1:
        what = f"for a random cotangent, {what}"
    elif run is trial.observation:
        g = np.concatenate([cotangent.ravel() for cotangent in cotangents]).item()
        if _is_proportional(trial, g):
            wrong = [
                replace(m, found=m.found / g, right=m.right / g, allowed=m.allowed / abs(g))
                for m in wrong
            ]
        else:
            what = f"for a cotangent of {g:g}, {what}"
    return list(findings(trial, "gradient", "backward", wrong, what, source, pattern))


def slope_finding(differences: FiniteDifferences, run: Observation, verdict: Verdict) -> Finding:
    """Return the finding for a wrong slope that no single element could be blamed for."""
    gap, tied = verdict.gap, verdict.coordinate is None
    first = int(np.flatnonzero(verdict.direction)[0]) if tied else verdict.coordinate
    leaf, _ = differences.space.element(first or 0)
    along = "as tied values move together" if tied else "along one direction"
    message = (
        f"{along}, the gradient gives a slope of {gap.found:.6g}, "
        f"but finite differences give {gap.right:.6g} +- {gap.error_bar:.1g}"
    )
    of_ties = "the shares of tied elements do not add up to the whole" if tied else None
    if pattern := _mistake(differences, run, [leaf.path]) or of_ties:
        message += f"\npattern: {pattern}"
    return differences.trial.finding("gradient", "backward", message, leaf=leaf.path)


def _is_proportional(trial: Trial, cotangent: complex) -> bool:
    try:
        scaled = {path: g * cotangent for path, g in values(trial.run_with(ONES).gradients).items()}
    except RunFailed:
        return False
    own = values(trial.observation.gradients)
    return not cotangent.imag and same_shapes(scaled, own) and within(scaled, own, 1e-2)


def _mistake(
    differences: FiniteDifferences, run: Observation, wrong: Collection[str]
) -> str | None:
    """Return the common mistake that explains the first run's wrong leaves, if one does."""
    if run is not differences.trial.observation:
        return None
    try:
        if _ignores_cotangent(differences.trial, wrong):
            return "the same for every cotangent: the rule does not use it"
        if differences.looks_right(run.cotangents, values(run.gradients)):
            return None  # The error is too small for any of these.
        if _rounds_cotangent(differences, run):
            return "right for a cotangent of few bits: the rule rounds it to a narrower dtype"
        if _lacks_conjugate(differences, run, wrong):
            return "a conjugate is missing: the rule must multiply by the derivative's conjugate"
    except RunFailed:
        return None
    if all(_lacks_transpose(differences, run, path) for path in wrong):
        return "a transpose is missing: the rule applies the Jacobian, not its transpose"
    return None


def _ignores_cotangent(trial: Trial, wrong: Collection[str]) -> bool:
    runs = trial.observation, trial.run_with(CONSTANT)
    one, other = ({path: run.gradients[path].value for path in wrong} for run in runs)
    return identical(one, other) and all(gradient.any() for gradient in one.values())


def _rounds_cotangent(differences: FiniteDifferences, run: Observation) -> bool:
    trial = differences.trial
    short = {path: g.holding(np.round(g.value * 32) / 32) for path, g in run.cotangents.items()}
    other = trial.run(short)
    return trial.gradients_fit(other) and differences.looks_right(short, values(other.gradients))


def _lacks_conjugate(
    differences: FiniteDifferences, run: Observation, wrong: Collection[str]
) -> bool:
    if not any(np.iscomplexobj(leaf.value) for leaf in run.cotangents.values()):
        return False
    conjugated = {path: leaf.holding(leaf.value.conj()) for path, leaf in run.cotangents.items()}
    other = values(differences.trial.run(conjugated).gradients)
    corrected = values(run.gradients) | {path: other[path].conj() for path in wrong}
    return differences.looks_right(run.cotangents, corrected)


def _lacks_transpose(differences: FiniteDifferences, run: Observation, path: str) -> bool:
    found, spans = as_vector([run.gradients[path].value]), differences.space.spans
    cotangent = differences.of_outputs(values(run.cotangents))
    if found.size != cotangent.size or path not in spans:
        return False
    direction = only(differences.scale, spans[path])
    direction[spans[path]] = cotangent
    return norm(differences.f.central_difference(direction, _STEP) - found) < 1e-6 * norm(found)
