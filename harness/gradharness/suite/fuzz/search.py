"""The fuzz item of a case: draw inputs or programs until one fails, and then shrink it."""

import time
import zlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from gradharness.backends.protocol import Backend
from gradharness.cases.build.problem import ProblemBuilder
from gradharness.cases.discovery import GENERATED
from gradharness.cases.errors import Invalid
from gradharness.cases.schema.case import Case
from gradharness.cases.writing import dump
from gradharness.core.names import OPT_IN, CheckName
from gradharness.core.results import Result
from gradharness.report.verdict import failed_checks
from gradharness.run.arming import proving_once
from gradharness.suite.fuzz import engine
from gradharness.suite.fuzz.plan import plan
from gradharness.suite.fuzz.programs import programs
from gradharness.suite.fuzz.run_draw import PER_DRAW, blames_code, run_draw
from gradharness.suite.fuzz.shrinking import Shrinker, reloaded
from gradharness.suite.fuzz.space import Space
from gradharness.suite.fuzz.tally import Tally

# Fractions of the case's timeout, after which no new draw or shrinking step starts.
_DRAWING_ENDS, _SHRINKING_ENDS = 0.5, 0.75
_DEFAULT_PROGRAMS = 20


def fuzz_case(
    case: Case,
    backend: Backend,
    *,
    seed: int,
    examples: int | None,
    known: Collection[CheckName] = (),
) -> Result:
    """Draw until a check fails that is not `known`, and shrink that draw."""
    fuzz = _fuzz_programs if case.fuzz.programs else _fuzz_inputs
    return fuzz(case, backend, seed, examples, known)


@proving_once()
def _fuzz_inputs(
    case: Case, backend: Backend, seed: int, examples: int | None, known: Collection[CheckName]
) -> Result:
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
        result = run_draw(builder, variant, only)
        tally.add(variant, result)
        if not blames_code(result):
            return replace(result, kind="fuzz", fuzz=tally.report())
        if new := [check for check in failed_checks(result) if check not in known]:
            shrinker = Shrinker(builder, space, new[0], started + _SHRINKING_ENDS * case.timeout)
            failure = shrinker.report(draw, result, tally.report())
            return replace(failure, kind="fuzz", checks=tally.result().checks | failure.checks)
    result = tally.result()
    if tally.draws < len(draws):
        cut = f"only {tally.draws} of {len(draws)} draws fitted in the case's timeout"
        return replace(result, reason="; ".join(filter(None, [result.reason, cut])))
    return result


def _fuzz_programs(
    case: Case, backend: Backend, seed: int, examples: int | None, known: Collection[CheckName]
) -> Result:
    deadline = time.monotonic() + _SHRINKING_ENDS * case.timeout
    tally, results = Tally([]), dict[str, Result]()
    faults: list[Result] = []  # not the code's; the first one ends the search
    target: CheckName | None = None

    def fails(program: dict[str, Any]) -> bool:
        nonlocal target
        text = _case_text(program, case, backend, seed)
        if text not in results:
            if (results and time.monotonic() > deadline) or faults:
                return False
            variant = reloaded(text, case, GENERATED)
            results[text] = run_draw(ProblemBuilder(variant, backend, seed=seed), variant)
            if target is None:
                tally.add(variant, results[text])
        if not blames_code(results[text]):
            faults.append(results[text])
            return False
        failed = failed_checks(results[text])
        target = target or next((check for check in failed if check not in known), None)
        return target in failed

    smallest = engine.find(
        programs(), fails, examples or case.fuzz.examples or _DEFAULT_PROGRAMS, seed
    )
    if smallest is None:
        return replace(faults[0], kind="fuzz", fuzz=tally.report()) if faults else tally.result()
    text = _case_text(smallest, case, backend, seed)
    reason = f"program {tally.draws} failed, and shrank to:\n\n{smallest['code'].rstrip()}"
    report = replace(tally.report(), shrunk_case=text)
    return replace(results[text], kind="fuzz", reason=reason, fuzz=report)


def _case_text(program: dict[str, Any], case: Case, backend: Backend, seed: int) -> str:
    return dump(
        {
            "name": f"{case.name}_{backend.name}_{zlib.crc32(repr(program).encode()):08x}",
            "title": "Each gradient of a generated program mirrors its input",
            "backends": list(dict.fromkeys(["numpy", backend.name])),  # NumPy is the reference.
            "seed": seed,
            "fuzz": False,
            **program,
        }
    )
