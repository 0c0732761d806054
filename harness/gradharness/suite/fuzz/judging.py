"""Running one draw."""

from collections.abc import Collection
from dataclasses import replace

from gradharness.cases.posing import Poser, resized
from gradharness.cases.schema import Case
from gradharness.checks.runner import run
from gradharness.core.findings import error_result, fault_of
from gradharness.core.names import CHECK_NAMES, OPT_IN, CheckName
from gradharness.core.results import Remark, Result
from gradharness.core.source_lines import raising_site
from gradharness.run.observe import RunFailed
from gradharness.run.problem import Problem
from gradharness.suite.fuzz.singular import is_singular

# The example has measured the scaling, which does not depend on the draw.
PER_DRAW = frozenset(CHECK_NAMES) - {"scaling"}
LAYOUT_REFUSED = Remark("layout", "note", "f raises for some layouts, which were not fuzzed")
_NUMERIC = frozenset({"error", "value", "finite", "gradient", "layout", *OPT_IN})


def judge(poser: Poser, variant: Case, only: Collection[CheckName] = PER_DRAW) -> Result:
    backend = poser.backend
    try:
        problem = poser.problem(variant, scalable=False)
    except RunFailed as failure:  # A module's factory raised at these sizes.
        site = raising_site(failure.error)
        return error_result(backend.name, backend.device, str(failure), site, fault_of(failure))
    result = run(replace(problem, policy=replace(problem.policy, drawn=True)), only)
    if _raised_in_forward(result) and _layouts(variant) != _layouts(poser.case):
        # Code may insist on a layout, as `view` does, since its caller is told at once.
        as_written = judge(poser, variant.with_arrays(_layouts(poser.case)), only)
        if not _raised_in_forward(as_written):
            return replace(as_written, remarks=[*as_written.remarks, LAYOUT_REFUSED])
    excusable = (failed := failed_checks(result)) and _NUMERIC.issuperset(failed)
    if excusable and is_singular(problem, lambda: _ordinary(poser, variant)):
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


def _ordinary(poser: Poser, variant: Case) -> Problem:
    contiguous = variant.with_arrays({path: {"layout": "contiguous"} for path in variant.arrays})
    return poser.problem(resized(contiguous, {}), scalable=False)
