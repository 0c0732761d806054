"""A case's fuzz item."""

import time
from collections.abc import Collection
from dataclasses import replace

from gradharness.backends.protocol import Backend
from gradharness.cases.errors import Fault
from gradharness.cases.posing import Poser
from gradharness.cases.schema import Case
from gradharness.core.names import OPT_IN, CheckName
from gradharness.core.results import FuzzReport, Result
from gradharness.run.arming import proving_once
from gradharness.suite.fuzz.judging import PER_DRAW, failed_checks, judge
from gradharness.suite.fuzz.plan import plan
from gradharness.suite.fuzz.shrinking import Shrinker
from gradharness.suite.fuzz.space import Draw, Space
from gradharness.suite.fuzz.standalone import fails_by_itself, standalone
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
    poser = Poser(case, backend, seed=seed)
    space = Space(case, poser.used_dims, has_layouts=backend.mutable)
    subject = poser.problem(case, scalable=False).subject
    budget = case.fuzz.examples if examples is None else examples
    draws = plan(space, poser.seed, budget, compiles=subject.staged is not subject)
    if not draws:
        raise case.origin.error(Fault("leaves nothing that can be drawn", "fuzz"))
    only = PER_DRAW
    if examples is None and case.fuzz.checks is not None:
        only -= set(OPT_IN) - set(case.fuzz.checks)
    tally = Tally(poser.used_dims)
    for draw in draws:
        if tally.draws and time.monotonic() > started + _DRAWING_ENDS * case.timeout:
            break
        variant = space.variant(draw)
        result = judge(poser, variant, only)
        tally.add(variant, result)
        if new := [check for check in failed_checks(result) if check not in known]:
            shrinker = Shrinker(poser, space, new[0], started + _SHRINKING_ENDS * case.timeout)
            failure = _shrunk(poser, shrinker, draw, variant, result, new[0], tally.report())
            return replace(failure, kind="fuzz", checks=tally.result().checks | failure.checks)
    result = tally.result()
    if tally.draws < len(draws):
        cut = f"only {tally.draws} of {len(draws)} draws fitted in the case's timeout"
        return replace(result, reason="; ".join(filter(None, [result.reason, cut])))
    return result


def _shrunk(
    poser: Poser,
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
    if check in failed_checks(again := judge(poser, smallest)):
        variant, result = smallest, again
    text = standalone(variant, poser.backend, poser.seed, check)
    if not fails_by_itself(text, poser.case, poser.backend, check):
        notes.append("the shrunk case did not fail when run by itself")
    reason = "; ".join([f"draw {report.draws} failed; {_described(variant, poser)}", *notes])
    return replace(result, reason=reason, fuzz=replace(report, shrunk_case=text))


def _described(variant: Case, poser: Poser) -> str:
    sizes = [f"{dim}={variant.sizes[dim]}" for dim in poser.used_dims]
    arrays = variant.arrays.items()
    layouts = [f"{path} {spec.layout}" for path, spec in arrays if spec.layout != "contiguous"]
    return f"shrunk to {', '.join(sizes + layouts) or 'the values in the shrunk case'}"
