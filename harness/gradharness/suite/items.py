"""A case's test items (example, fuzzing, bugs), and running one. Independent of pytest."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from operator import call
from typing import TypeAlias

import numpy as np

from gradharness.backends.protocol import Backend
from gradharness.cases.build.loaded_code import case_settings
from gradharness.cases.build.problem import build_problem, resized
from gradharness.cases.build.undo_bug_patches import patches_undone
from gradharness.cases.culprit_case import write_culprit_case
from gradharness.cases.errors import CaseError
from gradharness.cases.schema.case import Case
from gradharness.cases.schema.sections import Known
from gradharness.checks.runner import run
from gradharness.core.errors import HarnessError, Unsupported
from gradharness.core.findings import error_result, fault_of
from gradharness.core.names import CHECK_NAMES, BackendName, CheckName
from gradharness.core.results import Kind, Result
from gradharness.core.source_lines import Site, raising_site
from gradharness.report.verdict import fails_run, undecided_checks
from gradharness.run.observe import RunFailed
from gradharness.suite.known import applicable, reasons_by_check, with_known_marked
from gradharness.suite.requirements import unmet_requirement
from gradharness.suite.settings import Settings

# Calls a run with a bug that may hang or crash, and reports either as that run's `error`.
CrashGuard: TypeAlias = Callable[[Callable[[], Result]], Result]


@dataclass(frozen=True)
class Item:
    case: Case
    backend: BackendName
    kind: Kind
    bug: str | None = None

    @property
    def name(self) -> str:
        parts = [self.backend, self.kind != "example" and self.kind, self.bug]
        return f"{self.case.name}[{'-'.join(part for part in parts if part)}]"

    @property
    def expected_error(self) -> str | None:
        """The `match` pattern of a bug that `error` should catch, or None for any other item."""
        bug = self.case.bugs[self.bug] if self.bug else None
        return bug.match if bug and "error" in bug.caught_by else None


def items_of(case: Case, settings: Settings) -> Iterator[Item]:
    for backend in case.backends:
        yield Item(case, backend, "example")
        if case.fuzzes and settings.fuzz != 0:
            yield Item(case, backend, "fuzz")
        for bug in case.bugs:
            if backend in case.bug_backends(bug):
                yield Item(case, backend, "bug", bug)


def run_item(
    item: Item,
    backend: Backend,
    settings: Settings,
    crash_guard: CrashGuard = call,
    on_loaded: Callable[[], None] = lambda: None,
) -> Result:
    """Run one item.

    If the case has a `known` entry for `error`, `on_loaded` is called once its code has loaded.
    Only a crash or a hang after that can be the known one.
    """
    case, seed = item.case, settings.seed
    try:
        if unmet := unmet_requirement(case, backend.device):
            return skipped_result(backend, unmet)
        # A case's module may change the framework's settings as it loads.
        with case_settings(case, backend, seed), np.errstate():
            if "error" in reasons_by_check(_known(item, backend.name, backend.device)):
                build_problem(case, backend, seed=seed)  # This loads the code.
                on_loaded()
            if item.bug is not None:
                result = _run_bug(case, item.bug, backend, settings, crash_guard)
            elif item.kind == "fuzz":
                result = _run_fuzz(item, backend, settings)
            else:
                result = _run_example(case, backend, seed)
    except Unsupported as limit:
        result = skipped_result(backend, str(limit))
    except (RunFailed, CaseError, HarnessError) as error:
        # f was never called, so `known` does not apply.
        message, site = _message_and_site(error)
        return error_result(backend.name, backend.device, message, site, fault_of(error))
    return final_result(item, result, settings)


def skipped_result(backend: Backend, reason: str) -> Result:
    return Result(backend=backend.name, device=backend.device, outcome="skipped", reason=reason)


def _message_and_site(error: RunFailed | CaseError | HarnessError) -> tuple[str, Site | None]:
    if isinstance(error, CaseError):
        return error.message, Site(error.file, error.line)
    return str(error), raising_site(error.error) if isinstance(error, RunFailed) else None


def _run_example(case: Case, backend: Backend, seed: int) -> Result:
    """Run the example. If a dim of size 0 left no gradient to check, check it at another size.

    This lets a failure that shrank to size 0 serve as a regression case once it is fixed.
    """
    result = run(build_problem(case, backend, seed=seed), write_case=write_culprit_case)
    empty = {n: min(2, d.sizes[-1]) for n, d in case.dims.items() if d.default == 0 < d.sizes[-1]}
    if not empty or result.outcome != "inconclusive":
        return result
    filled = run(build_problem(resized(case, empty), backend, seed=seed))
    sizes = ", ".join(f"{name}={size}" for name, size in empty.items())
    reasons = [f"the example is empty, so it was also run with {sizes}", filled.reason]
    return replace(filled, reason="; ".join(filter(None, reasons)))


def _run_fuzz(item: Item, backend: Backend, settings: Settings) -> Result:
    # Hypothesis is slow to import.
    from gradharness.suite.fuzz.search import fuzz_case

    def accept(result: Result) -> Result:
        return _with_accepted_marked(item, result, settings)

    return fuzz_case(item.case, backend, seed=settings.seed, examples=settings.fuzz, accept=accept)


def final_result(item: Item, result: Result, settings: Settings) -> Result:
    """Apply `known` and the accepted findings to a result, or `--grad-strict` in their place."""
    if settings.strict:
        # NumPy has no real device to run on instead, so what it lacks is no limit of `sim`.
        on_sim = result.device == "sim" and result.backend != "numpy"
        unverified = result.outcome == "inconclusive" or (result.outcome == "skipped" and on_sim)
        return replace(result, outcome="failed") if unverified else result
    known = reasons_by_check(_known(item, result.backend, result.device))
    if item.kind != "bug" and fails_run(replace(result, kind=item.kind)):
        result = _with_accepted_marked(item, result, settings)
        reasons = [found.accepted for found in result.findings]
        reasons += map(known.get, undecided_checks(result) if item.kind == "example" else ())
        if reasons and all(reasons):
            return replace(result, outcome="known", reason=_joined(reasons))
        return result
    # A known failure is fixed only if its check passed, not if the check could not run.
    statuses = {result.checks.get(check) for check in known} - {"not_applicable"}
    if item.kind == "example" and statuses == {"passed"}:
        reason = (
            f"{', '.join(known)} passes, but is `known` to fail ({_joined(known.values())}); "
            "remove the entry, or narrow its `versions`"
        )
        return replace(result, outcome="fixed", reason=reason)
    return result


def _known(item: Item, backend: str, device: str) -> list[Known]:
    return applicable(item.case.known, item.kind, backend, device)


def _with_accepted_marked(item: Item, result: Result, settings: Settings) -> Result:
    if settings.strict:
        return result
    result = with_known_marked(result, _known(item, result.backend, result.device))
    named = replace(result, case=item.case.name, kind=item.kind)
    return settings.ratchet.accept(named, item.name) if settings.ratchet else result


def _joined(reasons: Iterable[str | None]) -> str:
    return "; ".join(filter(None, dict.fromkeys(reasons)))


def _run_bug(
    case: Case, name: str, backend: Backend, settings: Settings, crash_guard: CrashGuard
) -> Result:
    """Run a bug item. It passes if a `caught_by` check fails with the bug and not without it."""
    bug, seed = case.bugs[name], settings.seed

    def catching(result: Result) -> set[CheckName]:
        return {
            found.check
            for found in result.findings
            if found.check in bug.caught_by and re.search(bug.match or "", found.message)
        }

    def with_bug(checks: Collection[CheckName]) -> Result:
        with patches_undone(lambda: build_problem(case, backend, seed=seed, bug=name)) as problem:
            return run(problem.without_culprit_search(), checks)

    clean = run(
        build_problem(case, backend, seed=seed).without_culprit_search(), only=bug.caught_by
    )
    if clean.outcome == "skipped":
        return clean
    may_crash = "error" in bug.caught_by and clean.outcome != "failed"
    bugged = crash_guard(lambda: with_bug(bug.caught_by)) if may_crash else with_bug(bug.caught_by)
    if bugged.outcome == "skipped":
        return bugged

    wanted = " or ".join(bug.caught_by)
    unproven = catching(clean) | {c for c in bug.caught_by if clean.checks.get(c) == "skipped"}
    if caught := catching(bugged) - unproven:
        return as_caught(bugged, caught)
    if unproven and clean.findings:
        reason = "the case fails without the bug, so catching the bug would prove nothing"
        return replace(clean, outcome="failed", reason=reason)
    if backend.device == "cpu" and "not_applicable" in map(clean.checks.get, bug.caught_by):
        return skipped_result(backend, f"{wanted} needs a device, and this run is on the cpu")
    if case.fuzzes and settings.fuzz != 0 and not case.fuzz.programs:
        from gradharness.suite.bug_draws import caught_on_a_draw  # Hypothesis is slow to import.

        if drawn := caught_on_a_draw(case, name, backend, settings, catching):
            return drawn
    states = ", ".join(f"{c}: {bugged.checks.get(c, 'not switched on')}" for c in bug.caught_by)
    matching = f" with a message matching {bug.match!r}" if bug.match else ""
    reason = f"the bug {name} was not caught by {wanted}{matching} ({states})"
    if bugged.checks.get("error") != "failed":
        bugged = with_bug(CHECK_NAMES)  # Another check may have caught it.
    return replace(bugged, outcome="failed", reason=reason)


def as_caught(result: Result, checks: Collection[CheckName]) -> Result:
    return replace(result, outcome="passed", reason=f"caught by {', '.join(sorted(checks))}")
