"""The fuzz item of a case: draw inputs or programs until one fails, and then shrink it."""

import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradharness.backends.protocol import Backend
from gradharness.cases.build.problem import ProblemBuilder
from gradharness.cases.discovery import GENERATED
from gradharness.cases.errors import Invalid
from gradharness.cases.schema.case import Case
from gradharness.cases.writing import dump
from gradharness.core.names import OPT_IN, CheckName
from gradharness.core.results import Finding, FuzzReport, Remark, Result, Status
from gradharness.report.verdict import newly_failed_checks
from gradharness.run.arming import proving_once
from gradharness.suite.fuzz import engine
from gradharness.suite.fuzz.plan import plan
from gradharness.suite.fuzz.programs import programs
from gradharness.suite.fuzz.run_draw import (
    LAYOUT_REFUSED,
    PER_DRAW,
    RANKS_REFUSED,
    UNEVEN_REFUSED,
    blames_code,
    run_draw,
)
from gradharness.suite.fuzz.shrinking import Shrinker, reloaded
from gradharness.suite.fuzz.space import Space

# Fractions of the case's timeout, after which no new draw or shrinking step starts.
_DRAWING_ENDS, _SHRINKING_ENDS = 0.5, 0.75
_DEFAULT_PROGRAMS = 20
# A check that could not decide one draw has still passed if it decided another.
_PRECEDENCE: tuple[Status, ...] = ("failed", "passed", "inconclusive", "skipped", "not_applicable")


@proving_once()
def fuzz_case(
    case: Case,
    backend: Backend,
    *,
    seed: int,
    examples: int | None,
    accept: Callable[[Result], Result] = lambda result: result,
) -> Result:
    """Draw until there is a finding that `accept` does not mark, and shrink that draw."""
    if case.fuzz.programs:
        return _fuzz_programs(case, backend, seed, examples, accept)
    started = time.monotonic()
    builder = ProblemBuilder(case, backend, seed=seed)
    space = Space(
        case, builder.used_dims, has_layouts=backend.mutable, equal_shards=backend.name == "jax"
    )
    subject = builder.problem(case, scalable=False).subject
    budget = case.fuzz.examples if examples is None else examples
    draws = plan(space, builder.seed, budget, compiles=subject.staged is not subject)
    if not draws:
        raise case.origin.error(Invalid("leaves nothing that can be drawn", "fuzz"))
    only = PER_DRAW
    if examples is None and case.fuzz.checks is not None:
        only -= set(OPT_IN) - set(case.fuzz.checks)
    tally = _Tally(builder.used_dims)
    for draw in draws:
        if tally.draws and time.monotonic() > started + _DRAWING_ENDS * case.timeout:
            break
        variant = space.variant(draw)
        result = accept(run_draw(builder, variant, only, confirmed=True))
        tally.add(variant, result)
        if not blames_code(result):
            return replace(result, kind="fuzz", fuzz=tally.report())
        if new := newly_failed_checks(result):
            deadline = started + _SHRINKING_ENDS * case.timeout
            shrinker = Shrinker(builder, space, new[0], deadline, accept)
            failure = shrinker.report(draw, result, tally.report())
            return replace(failure, kind="fuzz", checks=tally.result().checks | failure.checks)
    result = tally.result()
    if tally.draws < len(draws):
        cut = f"only {tally.draws} of {len(draws)} draws fitted in the case's timeout"
        return replace(result, reason="; ".join(filter(None, [result.reason, cut])))
    return result


def _fuzz_programs(
    case: Case,
    backend: Backend,
    seed: int,
    examples: int | None,
    accept: Callable[[Result], Result],
) -> Result:
    deadline = time.monotonic() + _SHRINKING_ENDS * case.timeout
    tally, results = _Tally([]), dict[str, Result]()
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
        failed = newly_failed_checks(accept(results[text]))
        target = target or next(iter(failed), None)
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


class _Tally:
    """Combines the results of many draws into one."""

    def __init__(self, dims: list[str]) -> None:
        self.draws = self._undecided = 0
        self._sizes: dict[str, set[int]] = {dim: set() for dim in dims}
        self._layouts: set[str] = set()
        self._dtypes: set[str] = set()
        # For each check and status, the first result that had it.
        self._first_with: dict[CheckName, dict[Status, Result]] = defaultdict(dict)
        self._findings: dict[object, Finding] = {}  # the first at each line
        self._notes: list[Remark] = []
        self._first: Result | None = None

    def add(self, variant: Case, result: Result) -> None:
        self.draws += 1
        refused = [note for note in (UNEVEN_REFUSED, RANKS_REFUSED) if note in result.remarks]
        self._notes += refused
        for dim, sizes in () if refused else self._sizes.items():
            sizes.add(variant.sizes[dim])
        if LAYOUT_REFUSED in result.remarks:
            self._notes.append(LAYOUT_REFUSED)
        else:
            self._layouts |= {spec.layout for spec in variant.arrays.values()}
        self._dtypes |= {spec.dtype for spec in variant.arrays.values()}
        self._undecided += result.outcome in {"inconclusive", "skipped"}
        self._first = self._first or result
        for found in result.findings:
            self._findings.setdefault((found.check, found.file, found.line, found.leaf), found)
        # An empty gradient is right whatever the code does, so it does not count as a pass.
        if result.outcome == "failed" or any(
            leaf.gradient and 0 not in leaf.input.shape for leaf in result.leaves
        ):
            for check, status in result.checks.items():
                self._first_with[check].setdefault(status, result)

    def report(self) -> FuzzReport:
        sizes = {dim: sorted(sizes) for dim, sizes in self._sizes.items()}
        layouts, dtypes = sorted(self._layouts), sorted(self._dtypes)
        return FuzzReport(self.draws, sizes, layouts, dtypes, self._undecided)

    def result(self) -> Result:
        assert self._first is not None
        checks = {
            check: min(seen, key=_PRECEDENCE.index) for check, seen in self._first_with.items()
        }
        shown = [(check, self._first_with[check][status]) for check, status in checks.items()]
        remarks = [r for check, draw in shown for r in draw.remarks if r.check == check]
        result = replace(
            self._first,
            kind="fuzz",
            outcome="failed" if "failed" in checks.values() else "passed",
            reason=None,
            checks=checks,
            findings=list(self._findings.values()),
            remarks=list(dict.fromkeys(remarks + self._notes)),
            fuzz=self.report(),
        )
        if result.outcome == "failed" or (checks and "inconclusive" not in checks.values()):
            return result
        if not checks and self._first.outcome == "skipped":
            return replace(result, outcome="skipped", reason=self._first.reason)
        undecided = [r.message for r in result.remarks if r.status == "inconclusive"]
        why = "; ".join(undecided) or self._first.reason or "every gradient was empty"
        reason = f"none of the {self.draws} draws could be decided: {why}"
        return replace(result, outcome="inconclusive", reason=reason)
