"""`forward_mode`: the tangents of the outputs against finite differences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradharness.checks.gradient import gradient
from gradharness.checks.shared.agreement import findings, standard_for
from gradharness.checks.shared.derived import renamed, tangents_of
from gradharness.checks.shared.differences import Differences
from gradharness.checks.shared.nearby import nearby
from gradharness.checks.shared.reference import differences, reference
from gradharness.checks.shared.runs import (
    differentiated,
    inexact_outputs,
    is_wide,
    own_outputs,
    precision,
    same_shapes,
    values,
    widened,
)
from gradharness.errors import Unsupported
from gradharness.guards.recorder import quiet
from gradharness.leaves import Leaf
from gradharness.observe import Fetched, RunFailed, blaming, evaluating, fetch
from gradharness.oracle.comparison import compare
from gradharness.oracle.coordinates import mirrored
from gradharness.oracle.rounding import Arrays, Mismatch, magnitude, mismatch, ulps
from gradharness.oracle.surface import dot, norm, random_direction
from gradharness.oracle.verify import COARSEST
from gradharness.results import Finding, Remark
from gradharness.spaces import mismatches
from gradharness.trial import Trial

_LEAVES_TRIED_ALONE = 8


def forward_mode(trial: Trial) -> Iterator[Finding | Remark]:
    paths = frozenset(leaf.path for leaf in differentiated(trial))
    if not paths or not any(output.value.size for output in inexact_outputs(trial)):
        yield Remark("forward_mode", "not_applicable", "there is no element to differentiate")
        return
    if not same_shapes(reference(trial).outputs, own_outputs(trial)):
        yield Remark("forward_mode", "inconclusive", "the reference returns other shapes than f")
        return
    found, settled = _along(trial, paths)
    if found and 1 < len(paths) <= _LEAVES_TRIED_ALONE:
        alone = (_along(trial, frozenset([path]))[0] for path in sorted(paths))
        found = next(filter(None, alone), found)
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


def tangents_for(trial: Trial, paths: frozenset[str]) -> list[Leaf]:
    """For each differentiated leaf: random within its domain if it is in `paths`, else zero."""
    probe = differences(trial, paths)
    space, rng = probe.space, np.random.default_rng([trial.problem.policy.seed, 7])
    direction = random_direction(rng, probe.scale)
    moves = {leaf.path: mirrored(leaf, space.part(direction, leaf)) for leaf in space.moving}
    return [
        replace(leaf, layout="contiguous").holding(moves.get(leaf.path, np.zeros(leaf.value.shape)))
        for leaf in trial.problem.leaves
        if leaf.grad
    ]


def _along(trial: Trial, paths: frozenset[str]) -> tuple[list[Finding], bool]:
    """The findings, and whether finite differences could judge every output."""
    leaves, tangents = trial.problem.leaves, tangents_for(trial, paths)
    pushed = _push(trial, [*leaves, *tangents])
    if misplaced := list(_outside_their_spaces(trial, pushed)):
        return misplaced, True
    probe, own = differences(trial, paths), values(pushed)
    wide = _in_float64(trial, [*leaves, *tangents], own)
    wrong, settled = _against_differences(trial, probe, tangents, wide or own, wide is not None)
    if wrong and _matches_verified_gradient(trial, probe, tangents, own):
        wrong, settled = [], True
    source = "finite differences give"
    if not wrong and settled and wide and not is_wide(leaves) and reference(trial).comparison:
        wrong, source = _against_float64(trial, tangents, own, wide), "in float64 it is"
    what = f"along a random direction in {', '.join(sorted(paths)[:3])}, the tangent of"
    found = findings(trial, "forward_mode", "forward", wrong, what, source)
    return [replace(f, leaf=min(paths) if len(paths) == 1 else None) for f in found], settled


def _push(trial: Trial, given: Sequence[Leaf]) -> dict[str, Fetched]:
    """`given` holds the inputs, then their tangents."""
    subject, inexact = trial.problem.subject, {output.path for output in inexact_outputs(trial)}
    with (
        quiet(),
        evaluating(trial.backend, given, trial.problem.policy.seed) as arrays,
        blaming("forward"),
    ):
        _, pushed = tangents_of(subject, trial.problem.leaves, arrays)
        pairs = zip(subject.output_paths, pushed, strict=True)
        return {path: fetch(trial.backend, path, t) for path, t in pairs if path in inexact}


def _outside_their_spaces(trial: Trial, pushed: Mapping[str, Fetched]) -> Iterator[Finding]:
    for output in inexact_outputs(trial):
        path, site = output.path, trial.problem.subject.site
        reports = mismatches(f"the tangent of {path}", path, output.info, pushed[path].info, site)
        if found := next((report for report in reports if isinstance(report, Finding)), None):
            yield replace(found, check="forward_mode", phase="forward", leaf=None)


def _in_float64(trial: Trial, given: Sequence[Leaf], own: Arrays) -> Arrays | None:
    basis, problem = reference(trial), trial.problem
    if is_wide(given):
        return own
    stand_in = basis.function is not problem.subject and basis.function.backend is trial.backend
    if stand_in or not is_wide(basis.leaves):
        return None
    try:
        wide = values(_push(trial, widened(given)))
    except (RunFailed, Unsupported):
        return None
    return wide if same_shapes(wide, own) else None


def _against_differences(
    trial: Trial, probe: Differences, tangents: Sequence[Leaf], found: Arrays, wide: bool
) -> tuple[list[Mismatch], bool]:
    slope = probe.surface.slope(probe.space.vector(values(tangents)))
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


def _matches_verified_gradient(
    trial: Trial, probe: Differences, tangents: Sequence[Leaf], pushed: Arrays
) -> bool:
    """Stairs and ties mislead a single direction, which `gradient` has already seen through."""
    policy, run = trial.problem.policy, trial.observation
    if "gradient" in policy.skip or policy.expect.grad:
        return False
    if any(isinstance(r, Finding) or r.status != "note" for r in gradient(trial)):
        return False
    claim = probe.claim(run.cotangents, values(run.gradients), 0)
    forward = claim.cotangent * probe.of_outputs(pushed)
    backward = dot(claim.gradient, probe.space.vector(values(tangents)))
    rounding = ulps(max(precision(trial), claim.surface.epsilon))
    return abs(forward.sum() - backward) <= min(rounding, COARSEST) * norm(forward) < np.inf


def _against_float64(
    trial: Trial, tangents: Sequence[Leaf], own: Arrays, wide: Arrays
) -> list[Mismatch]:
    def computation(given: Sequence[Leaf]) -> Arrays:
        return values(_push(trial, given))

    finite = {path: np.isfinite(y) for path, y in own_outputs(trial).items() if path in own}
    own, wide = ({p: np.where(finite[p], t[p], 0) for p in finite} for t in (own, wide))
    given = [*trial.problem.leaves, *renamed(tangents, "tangent", grad=True)]
    forward = reference(trial).comparison
    standard = standard_for(trial, given, computation, computation, own, forward)
    return compare(own, wide, replace(standard, right_in_float64=lambda: True)).mismatches
