"""Making findings that point at the user's code."""

import linecache
from dataclasses import replace
from typing import Any

from gradharness.core.errors import HarnessError
from gradharness.core.names import CheckName, Phase
from gradharness.core.results import Fault, Finding, Remark, Result
from gradharness.core.source_lines import Site


def finding(
    check: CheckName, phase: Phase, message: str, site: Site | None, **details: Any
) -> Finding:
    found = Finding(check, phase, message, **details)
    return found if site is None else located(found, site)


def located(found: Finding, site: Site) -> Finding:
    """Return the finding at this line, with the line's source text."""
    text = linecache.getline(site.file, site.line).strip() or None
    return replace(found, file=site.file, line=site.line, text=text)


def introduced(label: str, found: Finding) -> Finding:
    """Prefix the message with a label that says how the finding's run was different."""
    return replace(found, message=f"{label} {found.message}")


def fault_of(error: BaseException) -> Fault:
    """Return who is at fault for an exception, going by it and by those that caused it."""
    if isinstance(error, HarnessError):
        return "harness"
    if isinstance(error, ImportError | SyntaxError):
        return "loading"
    return fault_of(error.__cause__) if error.__cause__ else "code"


def unaudited(reason: str) -> Remark:
    """Return the remark that says why the CUDA driver was not watched."""
    return Remark("host_read", "note", f"not audited: {reason}", "unaudited")


def error_result(
    backend: str, device: str, message: str, site: Site | None, fault: Fault = "code"
) -> Result:
    """Return the result of an item or a draw that ended before its checks could run."""
    found = finding("error", "forward", message, site, fault=fault)
    return Result(
        backend=backend,
        device=device,
        outcome="failed",
        checks={"error": "failed"},
        findings=[found],
    )
