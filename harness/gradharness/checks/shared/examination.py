"""Judging one gradient at one point.

Finite differences verify a float64 gradient: the subject's own if it has one, else the reference's.
The gradient that the user really gets is then held to that one, element by element. With neither,
it is put to the finite differences itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from gradharness.checks.shared.agreement import compare_gradients, findings, hides_masks, is_random
from gradharness.checks.shared.differences import Differences
from gradharness.checks.shared.reference import WAY_OUT, differences, reference
from gradharness.checks.shared.runs import (
    gradients_fit,
    is_wide,
    learnt_precisions,
    own_outputs,
    precision,
    pull_back,
    pulled,
    same_shapes,
    values,
)
from gradharness.checks.shared.wide import is_exact_in_float64, wide_pull_back
from gradharness.cotangents import ONES
from gradharness.errors import Unsupported
from gradharness.observe import Observation, RunFailed
from gradharness.oracle.comparison import within
from gradharness.oracle.coordinates import within_domain
from gradharness.oracle.rounding import Arrays, Mismatch, ulps
from gradharness.oracle.surface import FLOAT64, norm
from gradharness.oracle.survey import faults
from gradharness.oracle.verify import SHARP, Verdict
from gradharness.problem import Function
from gradharness.results import Finding
from gradharness.trial import Trial

KINK = "f has a kink at the input"
_WORTH_A_NOTE = 1e-5


@dataclass(frozen=True)
class Examination:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubt: str | None = None  # why there is no answer
    kink: bool = False
    final: bool = False  # whether looking beside the point would not help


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
            return _told(trial, run, probe, verdict)
    return _on_its_own(trial, run, probe)


def _float64_gradients(trial: Trial, run: Observation) -> Iterator[tuple[Function, Arrays]]:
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
    trial: Trial, run: Observation, probe: Differences, wide: Arrays, verdict: Verdict | None
) -> bool:
    """A rule that works in float32 whatever it is given is no worse than a float32 input."""
    if not verdict or verdict.answer != "wrong" or is_wide(trial.problem.leaves):
        return False
    space = probe.space
    if verdict.gap.error > 1e-4 * norm(verdict.claim.gradient * probe.scale):
        return False
    whisker = space.leaves_at(space.point * (1 + 2.0**-40))
    nudged = values(pull_back(trial, trial.problem.subject, whisker, run.cotangents).gradients)
    leaf, _ = space.element(verdict.coordinate or 0)
    if (nudged[leaf.path] != wide[leaf.path]).mean() > 0.01:
        return False
    stride = space.leaves_at(space.point * (1 + 2.0**-16))
    moved = values(pull_back(trial, trial.problem.subject, stride, run.cotangents).gradients)
    return bool((moved[leaf.path] != wide[leaf.path]).mean() > 0.25)


def _loses_elements(own: Arrays, other: Arrays) -> bool:
    spoilt = [path for path, gradient in other.items() if not np.isfinite(gradient).all()]
    return any((np.isfinite(own[path]) & ~np.isfinite(other[path])).any() for path in spoilt)


def _hold_to(
    trial: Trial,
    run: Observation,
    probe: Differences,
    function: Function,
    verified: Arrays,
    verdict: Verdict,
) -> Examination | None:
    """None if the subject's own float64 gradient is still to come, and is the fairer measure."""
    basis, subject, own = reference(trial), trial.problem.subject, values(run.gradients)
    notes = _notes(trial, run, verdict)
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
    comparison = compare_gradients(
        trial, found, right, run.cotangents, function, basis.comparison, verified=True
    )
    if (
        comparison.mismatches
        and function is not subject
        and _reference_goes_first(trial)
        and is_exact_in_float64(trial)
    ):
        return None
    if comparison.mismatches and function is subject and hides_masks(trial) and is_random(trial):
        return _with_other_random_numbers(trial, run, probe, notes)
    if comparison.mismatches:
        source = "the verified float64 gradient is"
        return Examination(_findings(trial, run, comparison.mismatches, source))
    learnt_precisions(trial).append(comparison.precision)
    if comparison.looseness > 0.25 and verdict.gap.size > 1e3 * verdict.gap.bar:
        doubt = f"rounding alone moves the gradient by {comparison.looseness:.0%} in this dtype"
        if function is not subject:
            return Examination(doubt=f"{doubt}: check f in a wider dtype", final=True)
        notes.append(f"{doubt}; it is right in float64")
    return Examination(notes=notes)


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
        return Examination(notes=_notes(trial, run, verdict))
    return _told(trial, run, probe, verdict)


def _notes(trial: Trial, run: Observation, verdict: Verdict) -> list[str]:
    notes = []
    arrays = [*values(run.outputs).values(), *values(run.gradients).values()]
    if not all(np.isfinite(array).all() for array in arrays):
        notes.append("only the finite elements were checked")
    if not verdict.claim.surface.is_wide or _WORTH_A_NOTE < verdict.resolution < 1:
        resolved = f"finite differences resolve {verdict.resolution:.0e} of the gradient"
        cause = _cause(trial, verdict)
        notes.append(f"{cause}, so {resolved}" if cause else resolved)
    return notes


def _cause(trial: Trial, verdict: Verdict) -> str | None:
    if verdict.claim.surface.is_wide:
        return None
    return reference(trial).caveat or "f rounds to a narrower dtype inside"


def _told(
    trial: Trial, run: Observation, probe: Differences, verdict: Verdict | None
) -> Examination:
    """Any verdict but "right", in words."""
    if verdict is None:
        return Examination(doubt="no element of the gradient is finite", final=True)
    gap = verdict.gap
    if verdict.answer == "kink":
        return Examination(doubt=KINK, kink=True)
    if verdict.answer == "unsure":
        if cause := _cause(trial, verdict):
            resolved = f"finite differences resolve only {verdict.resolution:.0e} of the gradient"
            return Examination(doubt=f"{cause}, so {resolved}; {WAY_OUT}")
        doubt = "finite differences do not settle: f jumps, ends or is too noisy at the input"
        return Examination(doubt=doubt, kink=True)
    if wrong := list(faults(verdict, probe.space, probe.scale, brief=trial.problem.policy.drawn)):
        return Examination(_findings(trial, run, wrong, "finite differences give"))
    tied = verdict.coordinate is None
    first = int(np.flatnonzero(verdict.direction)[0]) if tied else verdict.coordinate
    leaf, _ = probe.space.element(first or 0)
    along = "as tied values move together" if tied else "along one direction"
    message = (
        f"{along}, the gradient gives a slope of {gap.found:.6g}, "
        f"but finite differences give {gap.right:.6g} +- {gap.bar:.1g}"
    )
    if tied:
        message += "\npattern: the shares of tied elements do not add up to the whole"
    return Examination([replace(trial.finding("gradient", "backward", message), leaf=leaf.path)])


def _findings(trial: Trial, run: Observation, wrong: list[Mismatch], source: str) -> list[Finding]:
    """The gradient of a scalar is quoted as the user knows it, for a cotangent of 1."""
    seeds = [seed.value for seed in run.cotangents.values()]
    what = "the gradient of"
    if run is trial.observation and sum(seed.size for seed in seeds) != 1:
        what = f"for a random cotangent, {what}"
    elif run is trial.observation:
        seed = np.concatenate([seed.ravel() for seed in seeds]).item()
        if _is_proportional(trial, seed):
            wrong = [
                replace(
                    m, found=m.found / seed, right=m.right / seed, allowed=m.allowed / abs(seed)
                )
                for m in wrong
            ]
        else:
            what = f"for a cotangent of {seed:g}, {what}"
    return list(findings(trial, "gradient", "backward", wrong, what, source))


def _is_proportional(trial: Trial, seed: complex) -> bool:
    try:
        scaled = {path: g * seed for path, g in values(pulled(trial, ONES).gradients).items()}
    except RunFailed:
        return False
    own = values(trial.observation.gradients)
    return not seed.imag and same_shapes(scaled, own) and within(scaled, own, 1e-2)
