"""The oracle's verdict on a gradient, put into findings, notes and doubts."""

from dataclasses import dataclass, field, replace

import numpy as np

from gradharness.checks.shared.agreement import findings
from gradharness.checks.shared.differences import Differences
from gradharness.checks.shared.reference import WAY_OUT, reference
from gradharness.checks.shared.runs import (
    pulled,
    same_shapes,
    values,
)
from gradharness.core.results import Finding
from gradharness.oracle.comparison import within
from gradharness.oracle.rounding import Mismatch
from gradharness.oracle.rounds import Verdict
from gradharness.oracle.survey import faults
from gradharness.run.cotangents import ONES
from gradharness.run.observe import Observation, RunFailed
from gradharness.run.trial import Trial

KINK = "f has a kink at the input"
_WORTH_A_NOTE = 1e-5


@dataclass(frozen=True)
class Examination:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubt: str | None = None  # why there is no answer
    kink: bool = False
    final: bool = False  # whether looking beside the point would not help


def notes_on(trial: Trial, run: Observation, verdict: Verdict) -> list[str]:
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


def in_words(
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
        return Examination(findings_of(trial, run, wrong, "finite differences give"))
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


def findings_of(
    trial: Trial, run: Observation, wrong: list[Mismatch], source: str
) -> list[Finding]:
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
