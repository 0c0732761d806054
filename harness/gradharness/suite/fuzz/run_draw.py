"""Running one draw."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from gradharness.cases.build.problem import ProblemBuilder, resized
from gradharness.cases.schema.case import Case
from gradharness.checks.runner import run
from gradharness.core.dtypes import HostArray
from gradharness.core.findings import error_result, fault_of
from gradharness.core.leaves import Leaf
from gradharness.core.names import CHECK_NAMES, OPT_IN, CheckName
from gradharness.core.results import Remark, Result
from gradharness.core.source_lines import raising_site
from gradharness.run.observe import RunFailed, evaluate
from gradharness.run.problem import Problem

# The example has measured the scaling, which does not depend on the draw.
PER_DRAW = frozenset(CHECK_NAMES) - {"scaling"}
LAYOUT_REFUSED = Remark("layout", "note", "f raises for some layouts, which were not fuzzed")
_NUMERIC = frozenset({"error", "value", "finite", "gradient", "layout", *OPT_IN})
_NUDGE, _JUMP = 1e-10, 1e-3  # both relative


def judge(builder: ProblemBuilder, variant: Case, only: Collection[CheckName] = PER_DRAW) -> Result:
    backend = builder.backend
    try:
        problem = builder.problem(variant, scalable=False)
    except RunFailed as failure:  # A module's factory raised at these sizes.
        site = raising_site(failure.error)
        return error_result(backend.name, backend.device, str(failure), site, fault_of(failure))
    result = run(replace(problem, policy=replace(problem.policy, drawn=True)), only)
    if _raised_in_forward(result) and _layouts(variant) != _layouts(builder.case):
        # Code may insist on a layout, as `view` does, since its caller is told at once.
        as_written = judge(builder, variant.with_arrays(_layouts(builder.case)), only)
        if not _raised_in_forward(as_written):
            return replace(as_written, remarks=[*as_written.remarks, LAYOUT_REFUSED])
    excusable = (failed := failed_checks(result)) and _NUMERIC.issuperset(failed)
    if excusable and is_singular(problem, lambda: _ordinary(builder, variant)):
        reason = "the function is not defined, or jumps, at these values"
        return Result(
            backend=backend.name, device=backend.device, outcome="inconclusive", reason=reason
        )
    return result


def failed_checks(result: Result) -> list[CheckName]:
    return [check for check, status in result.checks.items() if status == "failed"]


def _raised_in_forward(result: Result) -> bool:
    return any(found.check == "error" and found.phase == "forward" for found in result.findings)


def _layouts(case: Case) -> dict[str, dict[str, str]]:
    return {path: {"layout": spec.layout} for path, spec in case.arrays.items()}


def _ordinary(builder: ProblemBuilder, variant: Case) -> Problem:
    contiguous = variant.with_arrays({path: {"layout": "contiguous"} for path in variant.arrays})
    return builder.problem(resized(contiguous, {}), scalable=False)


def is_singular(problem: Problem, ordinary: Callable[[], Problem]) -> bool:
    """Whether the reference fails or jumps here. `ordinary` has the same sizes and plain values."""
    here = _values(problem, _wide(problem))
    if here is None:
        # What is no better at ordinary values is a fault of the code at these sizes.
        other = ordinary()
        return _values(other, _wide(other)) is not None
    rng = np.random.default_rng(0)
    near = _values(problem, [_nudged(leaf, rng) for leaf in _wide(problem)])
    if near is None or near.shape != here.shape:
        return True
    return bool((np.abs(near - here) > _JUMP * (1 + np.abs(here).max(initial=0))).any())


def _wide(problem: Problem) -> list[Leaf]:
    return [replace(leaf.widened(), layout="contiguous") for leaf in problem.leaves]


def _nudged(leaf: Leaf, rng: np.random.Generator) -> Leaf:
    if not leaf.grad:
        return leaf
    noise = rng.uniform(_NUDGE / 2, _NUDGE, leaf.value.shape)
    if leaf.domain:  # It keeps its zeros and its symmetry.
        return leaf.holding(leaf.value * (1 - noise - noise.mT))
    return leaf.holding(np.where(leaf.value == 0, noise, leaf.value * (1 - noise)))


def _values(problem: Problem, leaves: Sequence[Leaf]) -> HostArray | None:
    """All that the reference gives; None if it raises, or if any of it is not finite."""
    try:
        outputs = evaluate(problem.reference, leaves, problem.policy.seed)
    except RunFailed:
        return None
    values = np.concatenate([output.value.ravel() + 0.0 for output in outputs])
    return values if np.isfinite(values).all() else None
