"""Running one draw."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gradharness.cases.posing import Poser, resized
from gradharness.cases.schema import Case
from gradharness.findings import finding
from gradharness.names import CHECK_NAMES, CheckName
from gradharness.observe import RunFailed, evaluate
from gradharness.problem import Problem
from gradharness.results import Remark, Result
from gradharness.runner import run
from gradharness.sites import raising_site

# The example has measured the scaling, which does not depend on the draw.
PER_DRAW = frozenset(CHECK_NAMES) - {"scaling"}
LAYOUT_REFUSED = Remark("layout", "note", "f raises for some layouts, which were not fuzzed")
_POLE = 1e10  # what rounding makes of a division by zero


def judge(poser: Poser, variant: Case, only: Collection[CheckName] = PER_DRAW) -> Result:
    backend = poser.backend
    try:
        problem = poser.problem(variant, scalable=False)
    except RunFailed as failure:  # A module's factory raised at these sizes.
        error = finding("error", failure.phase, str(failure), raising_site(failure.error))
        return Result(
            backend=backend.name,
            device=backend.device,
            outcome="failed",
            checks={"error": "failed"},
            findings=[error],
        )
    result = run(replace(problem, policy=replace(problem.policy, drawn=True)), only)
    if _raised_in_forward(result) and _layouts(variant) != _layouts(poser.case):
        # Code may insist on a layout, as `view` does, since its caller is told at once.
        as_written = judge(poser, variant.with_arrays(_layouts(poser.case)), only)
        if not _raised_in_forward(as_written):
            return replace(as_written, remarks=[*as_written.remarks, LAYOUT_REFUSED])
    if result.outcome == "failed" and _outside_domain(poser, variant, problem, result):
        reason = "the function is not defined at these values"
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


def _outside_domain(poser: Poser, variant: Case, problem: Problem, result: Result) -> bool:
    """Zeros and ties make a matrix singular, say, and then it is right for `solve` to raise."""
    largest = _largest_value(problem)
    if not (largest is None or (_raised_in_forward(result) and not largest < _POLE)):
        return False
    # What also goes wrong at ordinary values is a fault of the code at these sizes.
    ordinary = poser.problem(resized(_contiguous(variant), {}), scalable=False)
    return (usual := _largest_value(ordinary)) is not None and usual < _POLE


def _largest_value(problem: Problem) -> float | None:
    """Of the reference; None if it raises."""
    leaves = [replace(leaf.widened(), layout="contiguous") for leaf in problem.leaves]
    try:
        outputs = evaluate(problem.reference, leaves, problem.policy.seed)
    except RunFailed:
        return None
    return float(np.max([np.abs(output.value).max(initial=0) for output in outputs]))


def _contiguous(case: Case) -> Case:
    return case.with_arrays({path: {"layout": "contiguous"} for path in case.arrays})
