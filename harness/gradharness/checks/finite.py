"""`finite`: no NaN and no infinity in a gradient, where the value is finite."""

from collections.abc import Iterator

import numpy as np

from gradharness.checks.shared.agreement import LEAVES_NAMED
from gradharness.checks.shared.blame import blame_rule
from gradharness.checks.shared.reference import differences, reference
from gradharness.checks.shared.runs import every_run, own_outputs, same_shapes, shared, values
from gradharness.core.dtypes import HostArray, round_to
from gradharness.core.results import Finding, Remark
from gradharness.oracle.locate import is_smooth, only
from gradharness.oracle.rounding import Mismatch
from gradharness.oracle.wording import element, error_map, worst_index
from gradharness.run.observe import Observation
from gradharness.run.trial import Trial


@shared
def finite(trial: Trial) -> list[Finding | Remark]:
    return list(_finite(trial))


def _finite(trial: Trial) -> Iterator[Finding | Remark]:
    outputs = own_outputs(trial).values()
    for kind, run in every_run(trial):
        spoilt = {path: g for path, g in values(run.gradients).items() if not np.isfinite(g).all()}
        if not spoilt:
            continue
        if not all(np.isfinite(output).all() for output in outputs):
            reason = f"the gradient of {', '.join(spoilt)} is not finite, but nor is the value"
            yield Remark("finite", "inconclusive", reason)
            return
        smooth, right = _what_is_right(trial, run, spoilt)
        if trial.problem.policy.drawn and not smooth:
            yield Remark("finite", "inconclusive", "f has no finite derivative at this draw")
            return
        suffix = f" for {kind.name}" if kind else ""
        for path in list(spoilt)[:LEAVES_NAMED]:
            yield blame_rule(trial, _finding(trial, path, spoilt[path], suffix, right))
            right = None
        return


def _what_is_right(
    trial: Trial, run: Observation, spoilt: dict[str, HostArray]
) -> tuple[bool, str | None]:
    """Whether f is differentiable by the spoilt elements, and the derivative by the first."""
    leaves = {leaf.path: leaf for leaf in trial.problem.leaves if leaf.path in spoilt}
    alike = same_shapes(spoilt, {path: leaf.value for path, leaf in leaves.items()})
    if not alike or not same_shapes(reference(trial).outputs, own_outputs(trial)):
        return False, None
    probe = differences(trial, frozenset(spoilt))
    claim = probe.claim(run.cotangents, spoilt, 0.0)
    suspects = np.flatnonzero(~np.isfinite(claim.gradient) & (probe.scale > 0))
    claim = claim.with_gradient(np.zeros(claim.gradient.size))
    rng = np.random.default_rng([trial.problem.policy.seed, 5])
    if not suspects.size or not claim.cotangent.size:
        return False, None
    if not is_smooth(claim, only(probe.scale, suspects), rng):
        return False, None
    leaf, index = probe.space.element(int(suspects[0]))
    unit = only(probe.scale, suspects[:1])
    gap, length = claim.gap(unit, claim.surface.slope(unit)), float(unit.max())
    if not np.isfinite(round_to(4 * gap.right / length, leaves[leaf.path].dtype)):
        return False, f"the right value, {gap.right / length:.6g}, is too large for the dtype"
    if leaf.value.dtype.kind == "c" or claim.cotangent.size > 1 or not claim.cotangent.all():
        return True, "f is smooth there, so the gradient exists"
    length *= claim.cotangent[0]
    right = f"{gap.right / length + 0:.6g} +- {abs(gap.bar / length):.1g}"
    return (
        True,
        f"f is smooth there: finite differences give {right} for {element(leaf.path, index)}",
    )


def _finding(
    trial: Trial, path: str, gradient: HostArray, suffix: str, right: str | None
) -> Finding:
    spoilt, zeros = ~np.isfinite(gradient), np.zeros(gradient.shape)
    mismatch = Mismatch(path, gradient, zeros, zeros, np.where(spoilt, np.inf, 0))
    index = worst_index(mismatch)
    lines = [f"the gradient of {element(path, index)} is {gradient[index]}{suffix}"]
    leaf = next(leaf for leaf in trial.problem.leaves if leaf.path == path)
    if leaf.value.shape == gradient.shape:
        lines[0] += f", where the input is {leaf.value[index]:.6g} and the value is finite"
    if gradient.size > 1:
        lines.append(f"not finite: {int(spoilt.sum()):,} of {gradient.size:,} elements")
    message = "\n".join([*lines, right] if right else lines)
    return trial.finding("finite", "backward", message, leaf=path, error_map=error_map(mismatch))
