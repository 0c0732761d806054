"""Slips in a rule that the wrong numbers alone do not show, each found by one more experiment."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gradharness.checks.shared.differences import Differences
from gradharness.checks.shared.runs import gradients_fit, identical, pull_back, pulled, values
from gradharness.core.results import Finding
from gradharness.oracle.coordinates import as_vector
from gradharness.oracle.locate import only
from gradharness.oracle.surface import norm
from gradharness.run.cotangents import CONSTANT
from gradharness.run.observe import RunFailed
from gradharness.run.trial import Trial

_STEP = 2.0**-12


def diagnosed(trial: Trial, probe: Differences, found: list[Finding]) -> list[Finding]:
    """The findings against the guarded run's gradient, with the pattern if this tells more."""
    pattern = _pattern(trial, probe, [finding.leaf for finding in found if finding.leaf])
    if pattern is None:
        return found
    plain = [finding.message.partition("\npattern: ")[0] for finding in found]
    pairs = zip(found, plain, strict=True)
    return [replace(finding, message=f"{text}\npattern: {pattern}") for finding, text in pairs]


def _pattern(trial: Trial, probe: Differences, wrong: Collection[str]) -> str | None:
    try:
        if _ignores_cotangent(trial, wrong):
            return "the same for every cotangent: the rule does not use it"
        if probe.agrees(trial.observation.cotangents, values(trial.observation.gradients)):
            return None  # The error is too small for any of these.
        if _rounds_cotangent(trial, probe):
            return "right for a cotangent of few bits: the rule rounds it to a narrower dtype"
        if _lacks_conjugate(trial, probe, wrong):
            return "a conjugate is missing: the rule must multiply by the derivative's conjugate"
    except RunFailed:
        return None
    if all(_lacks_transpose(trial, probe, path) for path in wrong):
        return "a transpose is missing: the rule applies the Jacobian, not its transpose"
    return None


def _ignores_cotangent(trial: Trial, wrong: Collection[str]) -> bool:
    runs = trial.observation, pulled(trial, CONSTANT)
    one, other = ({path: run.gradients[path].value for path in wrong} for run in runs)
    return identical(one, other) and all(gradient.any() for gradient in one.values())


def _rounds_cotangent(trial: Trial, probe: Differences) -> bool:
    problem, given = trial.problem, trial.observation.cotangents
    seeds = {path: seed.holding(np.round(seed.value * 32) / 32) for path, seed in given.items()}
    run = pull_back(trial, problem.subject, problem.leaves, seeds)
    return gradients_fit(trial, run) and probe.agrees(seeds, values(run.gradients))


def _lacks_conjugate(trial: Trial, probe: Differences, wrong: Collection[str]) -> bool:
    run, problem = trial.observation, trial.problem
    if not any(np.iscomplexobj(seed.value) for seed in run.cotangents.values()):
        return False
    seeds = {path: seed.holding(seed.value.conj()) for path, seed in run.cotangents.items()}
    other = values(pull_back(trial, problem.subject, problem.leaves, seeds).gradients)
    mended = values(run.gradients) | {path: other[path].conj() for path in wrong}
    return probe.agrees(run.cotangents, mended)


def _lacks_transpose(trial: Trial, probe: Differences, path: str) -> bool:
    run = trial.observation
    found, seed = as_vector([run.gradients[path].value]), probe.of_outputs(values(run.cotangents))
    if found.size != seed.size or path not in probe.space.spans:
        return False
    direction = only(probe.scale, probe.space.spans[path])
    direction[probe.space.spans[path]] = seed
    return norm(probe.surface.secant(direction, _STEP) - found) < 1e-6 * norm(found)
