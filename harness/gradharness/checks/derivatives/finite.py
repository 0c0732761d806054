"""`finite`: no NaN and no infinity in a gradient, where the value is finite."""

from collections.abc import Iterator

import numpy as np

from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.reference.compare import LEAVES_DESCRIBED
from gradharness.core.dtypes import HostArray, round_to
from gradharness.core.results import Finding, Remark, Report
from gradharness.oracle.comparison import Mismatch, all_finite, same_shapes
from gradharness.oracle.coordinates import Stream, only
from gradharness.oracle.locate import is_smooth
from gradharness.oracle.rounding import Values
from gradharness.oracle.wording import element, error_map, worst_index
from gradharness.run.observe import Observation, values
from gradharness.run.trial import Trial


def finite(trial: NumericTrial) -> Iterator[Report]:
    for kind, run in trial.runs_by_cotangent():
        bad = {path: g for path, g in values(run.gradients).items() if not np.isfinite(g).all()}
        if not bad:
            continue
        if not all_finite(trial.outputs):
            reason = f"the gradient of {', '.join(bad)} is not finite, but nor is the value"
            yield Remark("finite", "inconclusive", reason)
            return
        smooth, truth = _true_derivative(trial, run, bad)
        if trial.policy.excuse_singular_points and not smooth:
            yield Remark("finite", "inconclusive", "f has no finite derivative at this draw")
            return
        suffix = f" for {kind.name}" if kind else ""
        for path in list(bad)[:LEAVES_DESCRIBED]:
            yield _finding(trial, path, bad[path], suffix, truth)
            truth = None
        return


def _true_derivative(trial: NumericTrial, run: Observation, bad: Values) -> tuple[bool, str | None]:
    """Return whether f is differentiable by the bad elements, and a line about the first."""
    leaves = {leaf.path: leaf for leaf in trial.problem.leaves if leaf.path in bad}
    alike = same_shapes(bad, values(leaves))
    if not alike or not same_shapes(trial.reference.outputs, trial.outputs):
        return False, None
    differences = trial.stops.reference.differences(bad)
    claim, scale = differences.claim(run.cotangents, bad, 0.0), differences.scale
    suspects = np.flatnonzero(~np.isfinite(claim.gradient) & (scale > 0))
    if not suspects.size or not claim.cotangent.size:
        return False, None
    claim = claim.with_gradient(np.zeros(claim.gradient.size))
    if not is_smooth(claim, only(scale, suspects), Stream.SMOOTHNESS.generator(trial.policy.seed)):
        return False, None
    leaf, index = differences.space.element(int(suspects[0]))
    unit = only(scale, suspects[:1])
    gap, length = claim.gap(unit), float(unit.max())
    if not np.isfinite(round_to(4 * gap.right / length, leaves[leaf.path].dtype)):
        return False, f"the right value, {gap.right / length:.6g}, is too large for the dtype"
    if leaf.value.dtype.kind == "c" or claim.cotangent.size > 1 or not claim.cotangent.all():
        return True, "f is smooth there, so the gradient exists"
    length *= claim.cotangent[0]
    right = f"{gap.right / length + 0:.6g} +- {abs(gap.error_bar / length):.1g}"
    name = element(leaf.path, index)
    return True, f"f is smooth there: finite differences give {right} for {name}"


def _finding(
    trial: Trial, path: str, gradient: HostArray, suffix: str, truth: str | None
) -> Finding:
    bad, zeros = ~np.isfinite(gradient), np.zeros(gradient.shape)
    mismatch = Mismatch(path, gradient, zeros, zeros, np.where(bad, np.inf, 0))
    index = worst_index(mismatch)
    lines = [f"the gradient of {element(path, index)} is {gradient[index]}{suffix}"]
    leaf = next(leaf for leaf in trial.problem.leaves if leaf.path == path)
    if leaf.value.shape == gradient.shape:
        lines[0] += f", where the input is {leaf.value[index]:.6g} and the value is finite"
    if gradient.size > 1:
        lines.append(f"not finite: {int(bad.sum()):,} of {gradient.size:,} elements")
    message = "\n".join([*lines, truth] if truth else lines)
    return trial.finding("finite", "backward", message, leaf=path, error_map=error_map(mismatch))
