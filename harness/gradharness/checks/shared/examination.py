"""Judging one gradient at one point.

Finite differences verify a float64 gradient: the subject's own if it has one, else the reference's.
The gradient that the user really gets is then held to that one, element by element. With neither,
it is put to the finite differences itself.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gradharness.checks.shared.agreement import (
    compare_gradients,
    digits_lost,
    hides_masks,
    is_random,
)
from gradharness.checks.shared.differences import Differences
from gradharness.checks.shared.nearby import another
from gradharness.checks.shared.reference import differences, reference
from gradharness.checks.shared.runs import (
    gradients_fit,
    is_wide,
    learnt_precisions,
    own_outputs,
    precision,
    pull_back,
    scaled,
    values,
)
from gradharness.checks.shared.verdicts import Examination, findings_of, in_words, notes_on
from gradharness.checks.shared.wide import is_exact_in_float64, wide_pull_back
from gradharness.core.errors import Unsupported
from gradharness.oracle.comparison import Comparison
from gradharness.oracle.coordinates import within_domain
from gradharness.oracle.rounding import Values, ulps
from gradharness.oracle.rounds import SHARP, Verdict
from gradharness.oracle.surface import FLOAT64, TF32, norm
from gradharness.run.observe import Observation, RunFailed
from gradharness.run.problem import Function
from gradharness.run.trial import Trial

_FEW_OUTPUTS = 4


def examine(trial: Trial, run: Observation, moving: frozenset[str]) -> Examination:
    probe, subject = differences(trial, moving), trial.problem.subject
    if not probe.surface.y.size:
        return Examination(doubt="the value of f is not finite", final=True)
    for function, gradients in _float64_gradients(trial, run):
        # A rule for float32 may well have constants of seven digits.
        rtol = SHARP if precision(trial) == FLOAT64 else 1e-6
        verdict = probe.verify(run.cotangents, gradients, rtol)
        if verdict and verdict.answer == "right":
            if held := _hold_to(trial, run, probe, function, gradients, verdict):
                return held
        elif function is subject and not _is_narrow_rule(trial, run, probe, gradients, verdict):
            return in_words(trial, run, probe, verdict)
    return _on_its_own(trial, run, probe)


def _float64_gradients(trial: Trial, run: Observation) -> Iterator[tuple[Function, Values]]:
    basis, subject = reference(trial), trial.problem.subject
    if not is_wide(basis.leaves):
        return
    functions = list(dict.fromkeys([subject, basis.function]))
    if _reference_goes_first(trial):
        functions.reverse()
    own = values(run.gradients)
    for function in functions:
        try:
            wide = wide_pull_back(trial, function, run)
        except (RunFailed, Unsupported):
            continue
        gradients = values(wide.gradients)
        if not gradients_fit(trial, wide) or _loses_elements(own, gradients):
            continue
        if function is basis.function or is_exact_in_float64(trial):
            yield function, gradients


def _reference_goes_first(trial: Trial) -> bool:
    """On a draw, since the subject may have to be compiled again for float64."""
    return trial.problem.policy.drawn and not is_wide(trial.problem.leaves)


def _is_narrow_rule(
    trial: Trial, run: Observation, probe: Differences, wide: Values, verdict: Verdict | None
) -> bool:
    """A rule that works in float32, or in the inputs' 16 bits, whatever it is given.

    That is no worse than the inputs are. It shows as a gradient that moves in stairs so wide.
    """
    if not verdict or verdict.answer != "wrong" or is_wide(trial.problem.leaves):
        return False
    space, own = probe.space, precision(trial)
    path = space.element(verdict.coordinate or 0)[0].path

    def share_changed(step: float, *, cotangent: bool = False) -> float:
        leaves = space.leaves_at(space.point * (1 + step))
        seeds = scaled(run.cotangents, 1 + step if cotangent else 1)
        moved = pull_back(trial, trial.problem.subject, leaves, seeds).gradients[path]
        return np.count_nonzero(moved.value != wide[path]) / (np.count_nonzero(wide[path]) or 1)

    error = verdict.gap.error / (norm(verdict.claim.gradient * probe.scale) or np.nan)
    if error <= 1e-4 and share_changed(2.0**-40) <= 0.01 and share_changed(2.0**-16) > 0.25:
        return True
    return (
        own >= TF32
        and error <= 4 * ulps(own)
        and share_changed(2.0**-16, cotangent=True) <= 0.01
        and share_changed(4 * own, cotangent=True) > 0.25
    )


def _loses_elements(own: Values, other: Values) -> bool:
    spoilt = [path for path, gradient in other.items() if not np.isfinite(gradient).all()]
    return any((np.isfinite(own[path]) & ~np.isfinite(other[path])).any() for path in spoilt)


def _hold_to(
    trial: Trial,
    run: Observation,
    probe: Differences,
    function: Function,
    verified: Values,
    verdict: Verdict,
) -> Examination | None:
    """None if the subject's own float64 gradient is still to come, and is the fairer measure."""
    basis, subject, own = reference(trial), trial.problem.subject, values(run.gradients)
    notes = notes_on(trial, run, verdict)
    if function is subject and is_wide(trial.problem.leaves):
        return Examination(notes=notes)
    if basis.comparison is None:
        return _with_other_random_numbers(trial, run, probe, notes)
    # What is not finite is for `finite` to judge.
    leaves = probe.space.moving
    found = {leaf.path: within_domain(leaf, own[leaf.path]) for leaf in leaves}
    right = {leaf.path: within_domain(leaf, verified[leaf.path]) for leaf in leaves}
    for path, gradient in found.items():
        if not (finite := np.isfinite(gradient)).all():
            found[path], right[path] = (
                np.where(finite, gradient, 0),
                np.where(finite, right[path], 0),
            )
    held = partial(compare_gradients, trial, found, right, run.cotangents, function, verified=True)
    comparison = held(basis.comparison)
    if comparison.mismatches and (coarser := _coarser_elsewhere(trial, basis.comparison)):
        comparison = held(coarser)
    if comparison.mismatches:
        if function is not subject and _reference_goes_first(trial) and is_exact_in_float64(trial):
            return None
        if function is subject and hides_masks(trial) and is_random(trial):
            return _with_other_random_numbers(trial, run, probe, notes)
        source = "the verified float64 gradient is"
        return Examination(findings_of(trial, run, comparison.mismatches, source))
    learnt_precisions(trial).append(comparison.precision)
    sloped = verdict.gap.size > 1e3 * verdict.gap.bar
    if comparison.lost and sloped:
        return Examination(notes=notes, doubt=digits_lost("gradient", comparison), final=True)
    if comparison.looseness > 0.25 and sloped:
        doubt = f"rounding alone moves the gradient by {comparison.looseness:.0%} in this dtype"
        if function is not subject:
            return Examination(doubt=f"{doubt}: check f in a wider dtype", final=True)
        notes.append(f"{doubt}; it is right in float64")
    return Examination(notes=notes)


def _coarser_elsewhere(trial: Trial, here: Comparison) -> Comparison | None:
    """A loss that is worked out in 16 bits, as under autocast, can come out right by chance."""
    if sum(output.size for output in own_outputs(trial).values()) > _FEW_OUTPUTS:
        return None
    there = reference(another(trial, 1, None)).comparison
    return there if there and there.precision >= TF32 > here.precision else None


def _with_other_random_numbers(
    trial: Trial, run: Observation, probe: Differences, notes: list[str]
) -> Examination:
    """The float64 run says nothing of the elements of this one, which has to answer for itself."""
    problem = trial.problem
    narrow = Differences(
        trial, problem.subject, problem.leaves, own_outputs(trial), probe.space.spans
    )
    alone = _on_its_own(trial, run, narrow)
    if alone.doubt:
        notes = [*notes, "f draws other random numbers in float64, where alone it was verified"]
    return Examination(alone.findings, notes)


def _on_its_own(trial: Trial, run: Observation, probe: Differences) -> Examination:
    """With no way to measure how rounding moves the gradient, only a plain error counts."""
    comparison = reference(trial).comparison
    worked_in = comparison.precision if comparison and not comparison.mismatches else 0.0
    worked_in = max(worked_in, precision(trial))
    rtol = SHARP if worked_in == FLOAT64 else max(ulps(worked_in), 5e-5)
    verdict = probe.verify(run.cotangents, values(run.gradients), rtol, rounded=worked_in > FLOAT64)
    if verdict and verdict.answer == "right":
        return Examination(notes=notes_on(trial, run, verdict))
    return in_words(trial, run, probe, verdict)
