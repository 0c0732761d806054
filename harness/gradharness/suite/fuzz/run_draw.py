"""Run the checks on one draw, and excuse failures at points where f has no derivative."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from gradharness.cases.build.problem import ProblemBuilder, resized
from gradharness.cases.schema.case import Case
from gradharness.checks.runner import run
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import HarnessError, Unsupported
from gradharness.core.findings import error_result, fault_of
from gradharness.core.leaves import Leaf
from gradharness.core.names import CHECK_NAMES, OPT_IN, CheckName
from gradharness.core.results import Remark, Result
from gradharness.core.source_lines import raising_site
from gradharness.oracle.thresholds import SINGULAR_JUMP
from gradharness.report.verdict import failed_checks
from gradharness.run.observe import RunFailed, evaluate
from gradharness.run.problem import Problem

# Scaling does not depend on the draw, and the example measures it.
PER_DRAW = frozenset(CHECK_NAMES) - {"scaling"}
LAYOUT_REFUSED = Remark("layout", "note", "f raises for some layouts, which were not fuzzed")
_NUMERIC = frozenset({"error", "value", "finite", "gradient", "layout", *OPT_IN})
_NUDGE = 1e-10  # relative


def run_draw(
    builder: ProblemBuilder, variant: Case, only: Collection[CheckName] = PER_DRAW
) -> Result:
    backend = builder.backend
    try:
        problem = builder.problem(variant, scalable=False)
        result = run(replace(problem, policy=problem.policy.for_fuzzing()), only)
    except HarnessError as error:  # If it were raised to Hypothesis, that would shrink it.
        return error_result(backend.name, backend.device, str(error), None, "harness")
    except RunFailed as failure:  # A module's factory raised at these sizes.
        site = raising_site(failure.error)
        return error_result(backend.name, backend.device, str(failure), site, fault_of(failure))
    if not blames_code(result):
        return result
    if _raised_in_forward(result) and _layouts(variant) != _layouts(builder.case):
        # A forward pass may refuse a layout, as `view` does: that misleads no caller.
        as_written = run_draw(builder, variant.with_arrays(_layouts(builder.case)), only)
        if not _raised_in_forward(as_written):
            return replace(as_written, remarks=[*as_written.remarks, LAYOUT_REFUSED])
    excusable = (failed := failed_checks(result)) and _NUMERIC.issuperset(failed)
    if excusable and _is_singular(problem, builder, variant):
        reason = "the function is not defined, or jumps, at these values"
        return Result(
            backend=backend.name, device=backend.device, outcome="inconclusive", reason=reason
        )
    return result


def blames_code(result: Result) -> bool:
    """Return False if a finding is a fault of gradharness or a failed import.

    Such a result says nothing about the draw, so it is reported as it is: not excused or shrunk.
    """
    return all(found.fault == "code" for found in result.findings)


def _raised_in_forward(result: Result) -> bool:
    return any(found.check == "error" and found.phase == "forward" for found in result.findings)


def _layouts(case: Case) -> dict[str, dict[str, str]]:
    return {path: {"layout": spec.layout} for path, spec in case.arrays.items()}


def _is_singular(problem: Problem, builder: ProblemBuilder, variant: Case) -> bool:
    """Return whether the reference raises, is not finite or jumps at this draw's values.

    Zeros and ties can make a matrix singular, for example. Then `solve` may raise, or return
    whatever rounding makes of a division by zero, and neither is a bug.
    """
    rng = np.random.default_rng(0)
    try:
        if (here := _values(problem)) is None:
            # If it fails at random values too, the code is wrong at these sizes.
            plain = variant.with_arrays({path: {"layout": "contiguous"} for path in variant.arrays})
            return _values(builder.problem(resized(plain, {}), scalable=False)) is not None
        near = _values(problem, lambda leaf: _nudged(leaf, rng))
    except (RunFailed, HarnessError, Unsupported):  # With no evidence, the failure stands.
        return False
    if near is None or near.shape != here.shape:
        return True
    return bool((np.abs(near - here) > SINGULAR_JUMP * (1 + np.abs(here).max(initial=0))).any())


def _nudged(leaf: Leaf, rng: np.random.Generator) -> Leaf:
    if not leaf.grad:
        return leaf
    noise = rng.uniform(_NUDGE / 2, _NUDGE, leaf.value.shape)
    if leaf.domain:  # Keep its zeros and its symmetry.
        return leaf.holding(leaf.value * (1 - noise - noise.mT))
    return leaf.holding(np.where(leaf.value == 0, noise, leaf.value * (1 - noise)))


def _values(problem: Problem, change: Callable[[Leaf], Leaf] = lambda x: x) -> HostArray | None:
    """Return the reference's outputs, flattened, or None if it raises or one is not finite."""
    leaves = [change(replace(leaf.widened(), layout="contiguous")) for leaf in problem.leaves]
    try:
        outputs = evaluate(problem.reference, leaves, problem.policy.seed)
    except RunFailed as failure:
        if fault_of(failure) != "code":
            raise
        return None
    values = np.concatenate([output.value.ravel() + 0.0 for output in outputs])
    return values if np.isfinite(values).all() else None
