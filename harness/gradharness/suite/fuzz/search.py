"""A case's fuzz item."""

import time
from collections.abc import Collection
from dataclasses import replace

from gradharness.backends.protocol import Backend
from gradharness.cases.build.problem import ProblemBuilder
from gradharness.cases.errors import Invalid
from gradharness.cases.schema.case import Case
from gradharness.core.names import OPT_IN, CheckName
from gradharness.core.results import FuzzReport, Result
from gradharness.run.arming import proving_once
from gradharness.suite.fuzz.plan import plan
from gradharness.suite.fuzz.run_draw import PER_DRAW, failed_checks, judge
from gradharness.suite.fuzz.shrinking import Shrinker, fails_by_itself, standalone
from gradharness.suite.fuzz.space import Draw, Space
from gradharness.suite.fuzz.tally import Tally

# The shares of the case's timeout after which no further draw or shrinking step begins.
_DRAWING_ENDS, _SHRINKING_ENDS = 0.5, 0.75


@proving_once()
def fuzz_case(
    case: Case,
    backend: Backend,
    *,
    seed: int,
    examples: int | None,
    known: Collection[CheckName] = (),
) -> Result:
    """Draw until a check fails that is not `known`, and shrink that draw."""
    started = time.monotonic()
    builder = ProblemBuilder(case, backend, seed=seed)
    space = Space(case, builder.used_dims, has_layouts=backend.mutable)
    subject = builder.problem(case, scalable=False).subject
    budget = case.fuzz.examples if examples is None else examples
    draws = plan(space, builder.seed, budget, compiles=subject.staged is not subject)
    if not draws:
        raise case.origin.error(Invalid("leaves nothing that can be drawn", "fuzz"))
    only = PER_DRAW
    if examples is None and case.fuzz.checks is not None:
        only -= set(OPT_IN) - set(case.fuzz.checks)
    tally = Tally(builder.used_dims)
    for draw in draws:
        if tally.draws and time.monotonic() > started + _DRAWING_ENDS * case.timeout:
            break
        variant = space.variant(draw)
        result = judge(builder, variant, only)
        tally.add(variant, result)
        if new := [check for check in failed_checks(result) if check not in known]:
            shrinker = Shrinker(builder, space, new[0], started + _SHRINKING_ENDS * case.timeout)
            failure = _shrunk(builder, shrinker, draw, variant, result, new[0], tally.report())
            return replace(failure, kind="fuzz", checks=tally.result().checks | failure.checks)
    result = tally.result()
    if tally.draws < len(draws):
        cut = f"only {tally.draws} of {len(draws)} draws fitted in the case's timeout"
        return replace(result, reason="; ".join(filter(None, [result.reason, cut])))
    return result


def _shrunk(
    builder: ProblemBuilder,
    shrinker: Shrinker,
    draw: Draw,
    variant: Case,
    result: Result,
    check: CheckName,
    report: FuzzReport,
) -> Result:
    smallest = shrinker.shrunk(draw)
    notes = ["shrinking was cut short"] if shrinker.exhausted else []
    # Shrinking ran the one check alone, and a failure that comes and goes may have gone.
    if check in failed_checks(again := judge(builder, smallest)):
        variant, result = smallest, again
    text = standalone(variant, builder.backend, builder.seed, check)
    if not fails_by_itself(text, builder.case, builder.backend, check):
        notes.append("the shrunk case did not fail when run by itself")
    reason = "; ".join([f"draw {report.draws} failed; {_described(variant, builder)}", *notes])
    return replace(result, reason=reason, fuzz=replace(report, shrunk_case=text))


def _described(variant: Case, builder: ProblemBuilder) -> str:
    sizes = [f"{dim}={variant.sizes[dim]}" for dim in builder.used_dims]
    arrays = variant.arrays.items()
    layouts = [f"{path} {spec.layout}" for path, spec in arrays if spec.layout != "contiguous"]
    return f"shrunk to {', '.join(sizes + layouts) or 'the values in the shrunk case'}"
