"""Run the checks on one draw, and excuse failures at points where f has no derivative."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gradharness.backends.distributed import RanksDisagree
from gradharness.cases.build.problem import ProblemBuilder, resized
from gradharness.cases.errors import CaseError
from gradharness.cases.schema.case import Case
from gradharness.checks.runner import run
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import HarnessError, Unsupported
from gradharness.core.findings import error_result, fault_of
from gradharness.core.leaves import Leaf
from gradharness.core.names import CHECK_NAMES, OPT_IN, CheckName
from gradharness.core.results import Remark, Result
from gradharness.core.source_lines import raising_site
from gradharness.oracle.thresholds import FLOAT64, SINGULAR_JUMP
from gradharness.report.verdict import failed_checks
from gradharness.run.observe import RunFailed, evaluate
from gradharness.run.problem import Problem
from gradharness.run.trial import in_float64, widened
from gradharness.suite.fuzz.overflow import overflows
from gradharness.suite.fuzz.space import with_equal_shards

# Scaling does not depend on the draw, and the example measures it.
PER_DRAW = frozenset(CHECK_NAMES) - {"scaling"}
LAYOUT_REFUSED = Remark("layout", "note", "f raises for some layouts, which were not fuzzed")
UNEVEN_REFUSED = Remark("sharding", "note", "f raises for unequal shards, which were not fuzzed")
RANKS_REFUSED = Remark(
    "sharding", "note", "f raises on some numbers of ranks, which were not fuzzed"
)
_NUMERIC = frozenset[CheckName](
    {"sharding", "error", "value", "finite", "gradient", "layout", *OPT_IN}
)
_LARGE = 8
_NUDGE = 1e-10  # relative
_FAR = 1e7  # nudges, in a long step of finite differences


def run_draw(
    builder: ProblemBuilder,
    variant: Case,
    only: Collection[CheckName] = PER_DRAW,
    *,
    final: bool = False,
    confirmed: bool = False,
) -> Result:
    """Run one draw. Only for the `final` one is a culprit worth the search.

    To be `confirmed`, a wrong gradient takes an eager run too, which is too slow for shrinking.
    """
    backend = builder.backend
    try:
        problem = builder.problem(variant, scalable=False)
        policy = replace(problem.policy.for_fuzzing(), names_culprit=final)
        result = run(replace(problem, policy=policy), only)
    except HarnessError as error:  # If it were raised to Hypothesis, that would shrink it.
        return error_result(backend.name, backend.device, str(error), None, "harness")
    except CaseError as error:
        if not (variant.ranks and variant.modules):
            raise
        # Only now is it known that a module's parameters cannot be sharded at these sizes.
        return _undecided(builder, error.message)
    except RunFailed as failure:  # A module's factory raised at these sizes.
        site = raising_site(failure.error)
        return error_result(backend.name, backend.device, str(failure), site, fault_of(failure))
    if not blames_code(result):
        return result
    for note, easier in _easier_draws(builder.case, variant) if _raised_in_forward(result) else ():
        if not _raised_in_forward(instead := run_draw(builder, easier, only)):
            return replace(instead, remarks=[*instead.remarks, note])
    numeric = [check for check in failed_checks(result) if check in _NUMERIC]
    if not numeric or not (reason := _excuse(problem, builder, variant, result, confirmed)):
        return result
    if len(numeric) == len(failed_checks(result)):
        return _undecided(builder, reason)
    # What the guards saw does not depend on the numbers, and stands.
    return replace(
        result,
        checks=result.checks | dict.fromkeys(numeric, "inconclusive"),
        findings=[found for found in result.findings if found.check not in numeric],
        remarks=[*result.remarks, *(Remark(check, "inconclusive", reason) for check in numeric)],
    )


def _excuse(
    problem: Problem, builder: ProblemBuilder, variant: Case, result: Result, confirmed: bool
) -> str | None:
    """Return why the numeric findings on this draw prove nothing, if they do not."""
    failed = _NUMERIC.intersection(failed_checks(result))
    if _is_singular(problem, builder, variant):
        return "the function is not defined, or jumps, at these values"
    if _has_large_values(variant):
        if overflows(problem):
            return "f itself overflows at these values"
        if "finite" not in failed and _passes_in_float64(problem, failed):
            return "f saturates, and loses its digits, at these values"
    if confirmed and failed == {"gradient"} and _is_only_wrong_compiled(problem):
        return "the gradient is wrong only as this draw was compiled"
    if failed == {"second_order"} and _hides_its_curvature(problem, result):
        return "rounding or jumps hide the second derivative at these values"
    return None


def _is_only_wrong_compiled(problem: Problem) -> bool:
    """Run a compiled draw eagerly. Our quick compilation may round one value in two ways.

    That makes any number of 0 / 0, as in `std` of equal values.
    """
    if problem.subject.staged is problem.subject:
        return False
    policy = replace(problem.policy.for_fuzzing(), prefer_staged=False)
    return run(replace(problem, policy=policy), ["gradient"]).outcome != "failed"


def _undecided(builder: ProblemBuilder, reason: str) -> Result:
    name, device = builder.backend.name, builder.backend.device
    return Result(backend=name, device=device, outcome="inconclusive", reason=reason)


def _easier_draws(case: Case, variant: Case) -> Iterator[tuple[Remark, Case]]:
    """Yield the draw without each thing that a forward pass may refuse, as that misleads nobody."""
    if _layouts(variant) != _layouts(case):
        yield LAYOUT_REFUSED, variant.with_arrays(_layouts(case))
    if (even := with_equal_shards(case, variant.sizes)) != variant.sizes:
        yield UNEVEN_REFUSED, resized(variant, even)
    elif (own := variant.sizes | {name: case.sizes[name] for name in case.ranks}) != even:
        yield RANKS_REFUSED, resized(variant, own)


def _passes_in_float64(problem: Problem, checks: Collection[CheckName]) -> bool:
    if in_float64(problem.leaves) or "error" in checks:
        return False
    leaves = [replace(x, is_widened=False) for x in widened(problem.leaves)]  # inputs of their own
    wide = replace(problem, leaves=leaves, policy=problem.policy.for_fuzzing())
    return run(wide, {*checks, "error"}).outcome == "passed"


def _hides_its_curvature(problem: Problem, result: Result) -> bool:
    """Return whether f is flat even in float64, is a fine sawtooth, or only lacks the digits."""
    if any(re.search(r"\bis \(?-?(nan|inf)", found.message) for found in result.findings):
        return False
    with suppress(RunFailed, HarnessError, Unsupported):
        here, near, far = (_values_nearby(problem, nudges) for nudges in (0, 1, _FAR))
        if here is None or near is None or far is None:
            return False
        if here.shape == near.shape == far.shape:
            change, predicted = np.abs(far - here), _FAR * np.abs(near - here)
            noise = FLOAT64 * np.abs(here)
            if (change <= noise).all() or np.mean(predicted > 4 * (change + _FAR * noise)) > 1 / 2:
                return True
    return _passes_in_float64(problem, ["second_order"])


def _has_large_values(variant: Case) -> bool:
    """Return whether an input is beyond what a normal draw gives."""
    values = (spec.value for spec in variant.arrays.values() if spec.value is not None)
    return any(np.abs(np.asarray(value, complex)).max(initial=0) > _LARGE for value in values)


def blames_code(result: Result) -> bool:
    """Return False if a finding is a fault of gradharness or a failed import.

    Such a result says nothing about the draw, so it is reported as it is: not excused or shrunk.
    """
    return all(found.fault == "code" for found in result.findings)


def _raised_in_forward(result: Result) -> bool:
    """Return whether f raised there. Ranks that would hang have not refused anything."""
    return any(
        found.phase == "forward"
        and (found.check == "error" or found.exception == RanksDisagree.__name__)
        for found in result.findings
    )


def _layouts(case: Case) -> dict[str, dict[str, str]]:
    return {path: {"layout": spec.layout} for path, spec in case.arrays.items()}


def _is_singular(problem: Problem, builder: ProblemBuilder, variant: Case) -> bool:
    """Return whether the reference raises, is not finite or jumps at this draw's values.

    Zeros and ties can make a matrix singular, for example. Then `solve` may raise, or return
    whatever rounding makes of a division by zero, and neither is a bug.
    """
    try:
        if (here := _values(problem)) is None:
            # If it fails at random values too, the code is wrong at these sizes.
            plain = variant.with_arrays({path: {"layout": "contiguous"} for path in variant.arrays})
            return _values(builder.problem(resized(plain, {}), scalable=False)) is not None
        near, opposite = _values_nearby(problem, 1), _values_nearby(problem, -1)
    except (RunFailed, HarnessError, Unsupported):  # With no evidence, the failure stands.
        return False
    if near is None or near.shape != here.shape:
        return True
    # The other side may be outside f's domain, as below a zero, which excuses nothing.
    sides = [near] if opposite is None or opposite.shape != here.shape else [near, opposite]
    return bool((np.abs(sides - here) > SINGULAR_JUMP * (1 + np.abs(here).max(initial=0))).any())


def _values_nearby(problem: Problem, nudges: float) -> HostArray | None:
    rng = np.random.default_rng(0)
    return _values(problem, lambda leaf: _nudged(leaf, rng, nudges))


def _nudged(leaf: Leaf, rng: np.random.Generator, times: float) -> Leaf:
    if not leaf.grad:
        return leaf
    noise = times * rng.uniform(_NUDGE / 2, _NUDGE, leaf.value.shape)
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
