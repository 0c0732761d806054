"""The test items of a case, and what each one's result means. Nothing here knows of pytest."""

import re
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from operator import call
from typing import TypeAlias

import numpy as np
from packaging.specifiers import SpecifierSet

from gradharness.backends.protocol import Backend
from gradharness.cases.build.loaded_code import case_settings, import_beside
from gradharness.cases.build.problem import build_problem
from gradharness.cases.build.undo_bug_patches import patches_undone
from gradharness.cases.errors import CaseError
from gradharness.cases.schema.case import Case
from gradharness.checks.runner import run
from gradharness.core.errors import HarnessError, Unsupported
from gradharness.core.findings import error_result, fault_of
from gradharness.core.names import CHECK_NAMES, BackendName, CheckName
from gradharness.core.results import Kind, Result
from gradharness.core.source_lines import Site, raising_site
from gradharness.report.verdict import is_no_evidence
from gradharness.run.observe import RunFailed
from gradharness.suite.settings import Settings

# Calls a run that may well hang or crash, and sees to it that either is an `error` of that run.
Shelter: TypeAlias = Callable[[Callable[[], Result]], Result]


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
    def awaited_error(self) -> str | None:
        """For a bug that `error` is to catch, the pattern of its message."""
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
    shelter: Shelter = call,
    excuse_errors: Callable[[], None] = lambda: None,
) -> Result:
    """`excuse_errors` is called once a crash or a hang could be the one that is `known`."""
    if missing := _missing_requirement(item.case, backend):
        return skipped_result(backend, missing)
    try:
        # A case's module may change the framework's settings as it loads.
        with case_settings(item.case, backend, settings.seed), np.errstate():
            if "error" in _known_failures(item, backend.name, backend.device):
                build_problem(item.case, backend, seed=settings.seed)  # It loads the code.
                excuse_errors()
            if item.bug is not None:
                result = _run_bug(item.case, item.bug, backend, settings.seed, shelter)
            elif item.kind == "fuzz":
                result = _run_fuzz(item, backend, settings)
            else:
                result = run(build_problem(item.case, backend, seed=settings.seed))
    except Unsupported as limit:
        return skipped_result(backend, str(limit))
    except (RunFailed, CaseError, HarnessError) as error:
        # The case never got to its function, so this is not what `known` speaks of.
        return error_result(backend.name, backend.device, *_explained(error), fault_of(error))
    return judge(item, result, settings)


def skipped_result(backend: Backend, reason: str) -> Result:
    return Result(backend=backend.name, device=backend.device, outcome="skipped", reason=reason)


def _explained(error: RunFailed | CaseError | HarnessError) -> tuple[str, Site | None]:
    if isinstance(error, CaseError):
        return error.message, Site(error.file, error.line)
    return str(error), raising_site(error.error) if isinstance(error, RunFailed) else None


def _missing_requirement(case: Case, backend: Backend) -> str | None:
    for requirement in case.requires:
        if requirement.casefold() in ("cuda", "gpu"):
            if backend.device != "cuda":
                return "needs a real GPU"
        elif not _importable(requirement, case):
            return f"needs the package {requirement}, which is not installed"
    return None


def _importable(name: str, case: Case) -> bool:
    import_beside(case)
    try:
        return name in sys.modules or find_spec(name) is not None
    except ImportError:
        return False


def _run_fuzz(item: Item, backend: Backend, settings: Settings) -> Result:
    # Hypothesis is slow to import.
    from gradharness.suite.fuzz.programs import fuzz_programs
    from gradharness.suite.fuzz.search import fuzz_case

    fuzz = fuzz_programs if item.case.fuzz.programs else fuzz_case
    known = () if settings.strict else _known_failures(item, backend.name, backend.device)
    return fuzz(item.case, backend, seed=settings.seed, examples=settings.fuzz, known=known)


def judge(item: Item, result: Result, settings: Settings) -> Result:
    """Apply what the case says is `known`, or strictness."""
    if settings.strict:
        return replace(result, outcome="failed") if result.outcome == "inconclusive" else result
    known = _known_failures(item, result.backend, result.device)
    if result.outcome == "failed":
        failed = [check for check, status in result.checks.items() if status == "failed"]
        excusable = item.kind != "bug" and not any(map(is_no_evidence, result.findings))
        if failed and excusable and all(check in known for check in failed):
            return replace(result, outcome="known", reason=_reasons(known, failed))
    elif item.kind == "example" and known:
        # Only a check that passed is fixed: one that could not run or decide has shown nothing.
        statuses = {result.checks.get(check) for check in known} - {"not_applicable"}
        if statuses == {"passed"}:
            reason = (
                f"{', '.join(known)} passes, but is `known` to fail ({_reasons(known, known)}); "
                "remove the entry, or narrow its `versions`"
            )
            return replace(result, outcome="fixed", reason=reason)
    return result


def _known_failures(item: Item, backend: str, device: str) -> dict[CheckName, str]:
    return {
        check: entry.reason
        for entry in item.case.known
        if entry.kind in (None, item.kind)
        and (not entry.backend or backend in entry.backend)
        and (not entry.device or device in entry.device)
        and (not entry.versions or _version_matches(backend, entry.versions))
        for check in entry.check
    }


def _version_matches(package: str, versions: str) -> bool:
    return SpecifierSet(versions).contains(str(sys.modules[package].__version__), prereleases=True)


def _reasons(known: dict[CheckName, str], checks: Collection[CheckName]) -> str:
    return "; ".join(dict.fromkeys(known[check] for check in checks))


def _run_bug(case: Case, name: str, backend: Backend, seed: int, shelter: Shelter) -> Result:
    """A bug passes when one of its checks fails with it, and does not without it."""
    bug = case.bugs[name]

    def catching(result: Result) -> set[CheckName]:
        return {
            found.check
            for found in result.findings
            if found.check in bug.caught_by and re.search(bug.match or "", found.message)
        }

    def with_bug(checks: Collection[CheckName]) -> Result:
        with patches_undone(lambda: build_problem(case, backend, seed=seed, bug=name)) as problem:
            return run(problem, checks)

    clean = run(build_problem(case, backend, seed=seed), only=bug.caught_by)
    if clean.outcome == "skipped":
        return clean
    may_die = "error" in bug.caught_by and clean.outcome != "failed"
    bugged = shelter(lambda: with_bug(bug.caught_by)) if may_die else with_bug(bug.caught_by)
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
    states = ", ".join(f"{c}: {bugged.checks.get(c, 'not switched on')}" for c in bug.caught_by)
    matching = f" with a message matching {bug.match!r}" if bug.match else ""
    reason = f"the bug {name} was not caught by {wanted}{matching} ({states})"
    if bugged.checks.get("error") != "failed":
        bugged = with_bug(CHECK_NAMES)  # Another check may have caught it.
    return replace(bugged, outcome="failed", reason=reason)


def as_caught(result: Result, checks: Collection[CheckName]) -> Result:
    return replace(result, outcome="passed", reason=f"caught by {', '.join(sorted(checks))}")
