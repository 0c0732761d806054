"""`forward_mode`: the tangents of the outputs against finite differences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.reference.compare import findings
from gradharness.checks.reference.finite_differences import FiniteDifferences
from gradharness.checks.reference.tangents import compare_tangents, random_tangents
from gradharness.checks.variants import check_variants
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.results import Finding, Remark, Report
from gradharness.hooking.cotangent_match import mismatches
from gradharness.oracle import thresholds
from gradharness.oracle.comparison import Mismatch, mismatch, same_shapes
from gradharness.oracle.coordinates import Vector, dot, norm
from gradharness.oracle.rounding import Values, magnitude
from gradharness.oracle.slopes import Slope
from gradharness.oracle.thresholds import WIDEST_ERROR_BAR, rounding_rtol
from gradharness.run.observe import Fetched, RunFailed, values
from gradharness.run.trial import Trial, in_float64, widened

_MOST_LEAVES_APART = 8  # After a failure, so few leaves are tried one by one to name the wrong one.


def forward_mode(trial: NumericTrial) -> Iterator[Report]:
    if not trial.has_elements:
        yield Remark("forward_mode", "not_applicable", "there is no element to differentiate")
        return
    if not same_shapes(trial.reference.outputs, trial.outputs):
        yield Remark("forward_mode", "inconclusive", "the reference returns other shapes than f")
        return
    paths = sorted(leaf.path for leaf in trial.differentiated)
    found, settled = _along_random_direction(trial, paths)
    if found and 1 < len(paths) <= _MOST_LEAVES_APART:
        alone = (_along_random_direction(trial, [path])[0] for path in paths)
        found = next(filter(None, alone), found)
    reports = [*(found or check_variants("forward_mode", trial, in_addition=True))]
    yield from reports
    if settled or any(isinstance(report, Finding) for report in reports):
        return
    doubt = "finite differences do not settle at the input"
    if not trial.policy.excuse_singular_points and trial.nearby:
        found, settled = _along_random_direction(trial.nearby, paths)
        yield from found
    if settled:
        yield Remark("forward_mode", "note", f"{doubt}, so it was checked just beside it")
    else:
        yield Remark("forward_mode", "inconclusive", doubt)


def _along_random_direction(
    trial: NumericTrial, paths: Sequence[str]
) -> tuple[list[Finding], bool]:
    """Return the findings, and whether finite differences could judge every output."""
    reference = trial.stops.reference
    tangents = random_tangents(reference, paths)
    given = [*trial.problem.leaves, *tangents]
    fetched = trial.jvp(given)
    if misplaced := list(_outside_their_spaces(trial, fetched)):
        return misplaced, True
    own, differences = values(fetched), reference.differences(paths)
    differences.coarsen(trial.precision.rounding)
    wide = _in_float64(trial, given, own)
    direction = differences.space.vector(values(tangents))

    def against(slope: Slope) -> tuple[list[Mismatch], bool]:
        return _against_slope(differences, slope, wide or own, is_float64=wide is not None)

    wrong, settled = against(differences.quick_slope(direction))
    if wrong or not settled:
        wrong, settled = against(differences.f.slope(direction))
        # Rounding inside f and ties mislead a single direction, but not the gradient's examination.
        unexamined = trial.policy.expect.grad or trial.policy.forward_only
        examined = not unexamined and trial.gradients_fit(trial.observation)
        trusted = examined and not trial.gradient_verdict.findings
        if trusted and _matches_gradient(differences, direction, own):
            wrong, settled = [], settled or not trial.gradient_verdict.doubt
    source = "finite differences give"
    if not wrong and settled and wide and not trial.is_float64 and reference.comparison:
        wrong = compare_tangents(reference, trial.precision, tangents, own, wide)
        source = "in float64 it is"
    what = f"along a random direction in {', '.join(paths[:3])}, the tangent of"
    found = findings(trial, "forward_mode", "forward", wrong, what, source)
    return [replace(one, leaf=paths[0] if len(paths) == 1 else None) for one in found], settled


def _outside_their_spaces(trial: Trial, tangents: Mapping[str, Fetched]) -> Iterator[Finding]:
    for output in trial.inexact_outputs:
        path, site = output.path, trial.problem.subject.site
        reports = mismatches(f"the tangent of {path}", path, output.info, tangents[path].info, site)
        if found := next((report for report in reports if isinstance(report, Finding)), None):
            yield replace(found, check="forward_mode", phase="forward", leaf=None)


def _in_float64(trial: NumericTrial, given: Sequence[Leaf], own: Values) -> Values | None:
    """Return the subject's tangents in float64, if it has any that can be trusted."""
    if trial.is_float64:
        return own
    function = trial.reference.function
    is_stand_in = function is not trial.problem.subject and function.backend is trial.backend
    if is_stand_in or not in_float64(trial.reference.leaves):
        return None
    try:
        wide = values(trial.jvp(widened(given)))
    except (RunFailed, Unsupported):
        return None
    return wide if same_shapes(wide, own) else None


def _against_slope(
    differences: FiniteDifferences, slope: Slope, found: Values, *, is_float64: bool
) -> tuple[list[Mismatch], bool]:
    """Return the tangents that differ from a slope, and whether it resolves every output."""
    trial, tolerance = differences.trial, differences.trial.policy.tolerance
    size = np.abs(slope.value) + np.abs(slope.value).sum() / max(slope.value.size, 1)
    narrow_rtol = max(4 * rounding_rtol(trial.epsilon), thresholds.TANGENT_RTOL)
    rtol = tolerance.rtol or (thresholds.TANGENT_FLOAT64_RTOL if is_float64 else narrow_rtol)
    flat = thresholds.FLAT_ERROR_BAR * differences.f.is_float64
    resolved = ~slope.kinked & (slope.error_bar <= WIDEST_ERROR_BAR * size + flat)
    limits = np.where(resolved, 2 * slope.error_bar + rtol * size + (tolerance.atol or 0), np.inf)
    allowed, wrong = differences.as_outputs(limits, np.inf), []
    for path, right in differences.as_outputs(slope.value, np.nan).items():
        judged = np.isfinite(allowed[path])
        claimed, true = np.where(judged, found[path], 0), np.where(judged, right, 0)
        wrong.append(mismatch(path, claimed, true, magnitude(allowed[path])))
    return [m for m in wrong if m], bool(resolved.size and resolved.all())


def _matches_gradient(differences: FiniteDifferences, direction: Vector, tangents: Values) -> bool:
    """Apply the dot-product test: both modes must give the same slope of `<cotangent, f>`."""
    trial, run = differences.trial, differences.trial.observation
    claim = differences.claim(run.cotangents, values(run.gradients), 0)
    forward = claim.cotangent * differences.of_outputs(tangents)
    error = abs(forward.sum() - dot(claim.gradient, direction))
    rtol = max(min(rounding_rtol(trial.epsilon), WIDEST_ERROR_BAR), rounding_rtol(claim.f.epsilon))
    return bool(error <= rtol * norm(forward) < np.inf)
