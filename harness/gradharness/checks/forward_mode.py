"""`forward_mode`: the tangents of the outputs against finite differences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradharness.checks.errors import raised_under
from gradharness.checks.gradient import gradient
from gradharness.checks.shared.agreement import findings
from gradharness.checks.shared.differences import Differences
from gradharness.checks.shared.nearby import nearby
from gradharness.checks.shared.pushing import push, tangents_apart, tangents_for
from gradharness.checks.shared.reference import differences, reference
from gradharness.checks.shared.runs import (
    differentiated,
    inexact_outputs,
    is_wide,
    own_outputs,
    precision,
    same_shapes,
    tried_alone,
    values,
    widened,
)
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.results import Finding, Remark, Status
from gradharness.hooking.cotangent_match import mismatches
from gradharness.oracle.coordinates import Vector
from gradharness.oracle.rounding import Mismatch, Values, magnitude, mismatch, ulps
from gradharness.oracle.rounds import COARSEST
from gradharness.oracle.surface import Slope, dot, norm
from gradharness.run.observe import Fetched, RunFailed
from gradharness.run.trial import Trial

_LEAVES_TOLD_APART = 8


def forward_mode(trial: Trial) -> Iterator[Finding | Remark]:
    paths = frozenset(leaf.path for leaf in differentiated(trial))
    if not paths or not any(output.value.size for output in inexact_outputs(trial)):
        yield Remark("forward_mode", "not_applicable", "there is no element to differentiate")
        return
    if not same_shapes(reference(trial).outputs, own_outputs(trial)):
        yield Remark("forward_mode", "inconclusive", "the reference returns other shapes than f")
        return
    found, settled = _along(trial, paths)
    if found and 1 < len(paths) <= _LEAVES_TOLD_APART:
        alone = (_along(trial, frozenset([path]))[0] for path in sorted(paths))
        found = next(filter(None, alone), found)
    found = found or list(_with_the_others_fixed(trial))
    yield from found
    if found or settled:
        return
    doubt = "finite differences do not settle at the input"
    if not trial.problem.policy.drawn and (neighbour := nearby(trial)):
        found, settled = _along(neighbour, paths)
        yield from found
    if settled:
        yield Remark("forward_mode", "note", f"{doubt}, so it was checked just beside it")
    else:
        yield Remark("forward_mode", "inconclusive", doubt)


def _along(trial: Trial, paths: frozenset[str]) -> tuple[list[Finding], bool]:
    """The findings, and whether finite differences could judge every output."""
    leaves, tangents = trial.problem.leaves, tangents_for(trial, paths)
    pushed = push(trial, [*leaves, *tangents])
    if misplaced := list(_outside_their_spaces(trial, pushed)):
        return misplaced, True
    probe, own = differences(trial, paths), values(pushed)
    wide = _in_float64(trial, [*leaves, *tangents], own)
    direction = probe.space.vector(values(tangents))

    def judged(slope: Slope) -> tuple[list[Mismatch], bool]:
        return _against_slope(trial, probe, slope, wide or own, wide is not None)

    wrong, settled = judged(probe.glance(direction))
    if wrong or not settled:
        # Stairs and ties mislead a single direction, and `gradient` sees through them.
        reverse = _status_of_gradient(trial)
        wrong, settled = judged(probe.surface.slope(direction))
        if reverse != "failed" and _matches_gradient(trial, probe, direction, own):
            wrong, settled = [], settled or reverse == "passed"
    source = "finite differences give"
    if not wrong and settled and wide and not is_wide(leaves) and reference(trial).comparison:
        wrong, source = tangents_apart(trial, tangents, own, wide), "in float64 it is"
    what = f"along a random direction in {', '.join(sorted(paths)[:3])}, the tangent of"
    found = findings(trial, "forward_mode", "forward", wrong, what, source)
    return [replace(f, leaf=min(paths) if len(paths) == 1 else None) for f in found], settled


def _with_the_others_fixed(trial: Trial) -> Iterator[Finding]:
    """A rule gets no tangent at all for a fixed argument, which must do what zeros do."""
    leaves = trial.problem.leaves
    for path in (leaf.path for leaf in tried_alone(trial)):
        tangents, how = tangents_for(trial, frozenset([path])), f"with only {path} differentiated,"
        try:
            found = values(push(trial, [*leaves, *(t for t in tangents if t.path == path)], path))
        except RunFailed as failure:
            yield raised_under("forward_mode", how, failure, trial)
            return
        right = values(push(trial, [*leaves, *tangents]))
        if wrong := tangents_apart(trial, tangents, found, right):
            what, source = f"{how} the tangent of", "with zeros for the other tangents it is"
            yield from findings(trial, "forward_mode", "forward", wrong, what, source)
            return


def _outside_their_spaces(trial: Trial, pushed: Mapping[str, Fetched]) -> Iterator[Finding]:
    for output in inexact_outputs(trial):
        path, site = output.path, trial.problem.subject.site
        reports = mismatches(f"the tangent of {path}", path, output.info, pushed[path].info, site)
        if found := next((report for report in reports if isinstance(report, Finding)), None):
            yield replace(found, check="forward_mode", phase="forward", leaf=None)


def _in_float64(trial: Trial, given: Sequence[Leaf], own: Values) -> Values | None:
    basis, problem = reference(trial), trial.problem
    if is_wide(given):
        return own
    stand_in = basis.function is not problem.subject and basis.function.backend is trial.backend
    if stand_in or not is_wide(basis.leaves):
        return None
    try:
        wide = values(push(trial, widened(given)))
    except (RunFailed, Unsupported):
        return None
    return wide if same_shapes(wide, own) else None


def _against_slope(
    trial: Trial, probe: Differences, slope: Slope, found: Values, wide: bool
) -> tuple[list[Mismatch], bool]:
    size = np.abs(slope.value) + np.abs(slope.value).sum() / max(slope.value.size, 1)
    tolerance = trial.problem.policy.tolerance
    rtol = tolerance.rtol or (1e-6 if wide else max(4 * ulps(precision(trial)), 1e-4))
    flat = 1e-9 * probe.surface.is_wide
    resolved = ~slope.kinked & (slope.bar <= COARSEST * size + flat)
    bars = np.where(resolved, 2 * slope.bar + rtol * size + (tolerance.atol or 0), np.inf)
    right, allowed = probe.as_outputs(slope.value, np.nan), probe.as_outputs(bars, np.inf)
    wrong = []
    for path, array in right.items():
        judged = np.isfinite(allowed[path])
        claimed, true = np.where(judged, found[path], 0), np.where(judged, array, 0)
        wrong.append(mismatch(path, claimed, true, magnitude(allowed[path])))
    return [m for m in wrong if m], bool(resolved.size and resolved.all())


def _status_of_gradient(trial: Trial) -> Status:
    policy = trial.problem.policy
    if "gradient" in policy.skip or policy.expect.grad:
        return "failed"  # It need not be the derivative.
    said = {"failed" if isinstance(r, Finding) else r.status for r in gradient(trial)} - {"note"}
    return "failed" if "failed" in said else "inconclusive" if said else "passed"


def _matches_gradient(trial: Trial, probe: Differences, direction: Vector, pushed: Values) -> bool:
    """The dot-product test: both modes give the same slope of `<cotangent, f>`."""
    run = trial.observation
    claim = probe.claim(run.cotangents, values(run.gradients), 0)
    forward = claim.cotangent * probe.of_outputs(pushed)
    error, rounding = abs(forward.sum() - dot(claim.gradient, direction)), claim.surface.epsilon
    allowed = max(min(ulps(precision(trial)), COARSEST), ulps(rounding)) * norm(forward)
    return bool(error <= allowed < np.inf)
