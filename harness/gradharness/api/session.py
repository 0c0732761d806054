"""What a test runner may do with the calls of `check` and `guard`: accept findings, and report."""

from dataclasses import replace
from typing import Protocol

from gradharness.core.dependencies import installed_name, related_line
from gradharness.core.findings import located
from gradharness.core.results import CallKind, Finding, Result
from gradharness.core.source_lines import Site
from gradharness.report.verdict import unaccepted, undecided_checks


class Session(Protocol):
    device: str  # for the drop-ins, which have no keyword for it
    seed: int
    strict: bool

    def accept(self, result: Result) -> Result:
        """Return the result with its accepted findings marked."""

    def record(self, result: Result, site: Site | None) -> None: ...


current: Session | None = None  # set by the pytest plugin, in a project that has opted in


def concluded(result: Result, kind: CallKind, site: Site | None) -> Result:
    """Return the final result of a call at `site`, and record it in the session if there is one."""
    findings = [_with_caller(found, site) for found in result.findings] if site else result.findings
    result = replace(result, kind=kind, findings=findings)
    if (session := current) is None:
        return result
    result = session.accept(result)
    if result.outcome == "failed" and result.findings and not unaccepted(result):
        if undecided_checks(result):
            result = replace(result, outcome="inconclusive")
        else:
            reasons = dict.fromkeys(str(found.accepted) for found in result.findings)
            result = replace(result, outcome="known", reason="; ".join(reasons))
    session.record(result, site)
    return result


def _with_caller(found: Finding, site: Site) -> Finding:
    """Give the caller's line to a finding that has none of the user's."""
    if found.file is None:
        return located(found, site)
    if found.related is None and installed_name(found.file) and not installed_name(site.file):
        return replace(found, related=related_line("called from", site))
    return found
