"""What a case's `known` entries make of a result."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.specifiers import SpecifierSet

from gradharness.cases.schema.sections import Known
from gradharness.core.names import CheckName, lies_in
from gradharness.core.results import Finding, Kind, Result


def applicable(entries: Sequence[Known], kind: Kind, backend: str, device: str) -> list[Known]:
    """Return the entries that apply to an item of this kind, here."""
    return [
        entry
        for entry in entries
        if entry.kind in (None, kind)
        and (not entry.backend or backend in entry.backend)
        and (not entry.device or device in entry.device)
        and (not entry.versions or _version_matches(backend, entry.versions))
    ]


def reasons_by_check(entries: Sequence[Known]) -> dict[CheckName, str]:
    return {check: entry.reason for entry in entries for check in entry.check}


def with_known_marked(result: Result, entries: Sequence[Known]) -> Result:
    """Mark each finding that an entry covers as accepted, for that entry's reason."""

    def marked(found: Finding) -> Finding:
        reason = next((entry.reason for entry in entries if _covers(entry, found)), None)
        return replace(found, accepted=reason) if reason else found

    return replace(result, findings=list(map(marked, result.findings)))


def _covers(entry: Known, found: Finding) -> bool:
    return (
        found.fault == "code"
        and found.check in entry.check
        and (not entry.leaf or any(lies_in(found.leaf or "", name) for name in entry.leaf))
        and (not entry.line or any(_is_at(found, str(line)) for line in entry.line))
        and re.search(entry.match or "", found.message) is not None
    )


def _is_at(found: Finding, line: str) -> bool:
    """Return whether `line` is the finding's: as NUMBER, FILE:NUMBER or a part of its code."""
    if place := re.fullmatch(r"(?:(.+\.\w+):)?([0-9]+)", line):
        in_file = not place[1] or f"/{Path(found.file or '').as_posix()}".endswith(f"/{place[1]}")
        return in_file and found.line == int(place[2])
    return line in (found.text or "")


def _version_matches(package: str, versions: str) -> bool:
    return SpecifierSet(versions).contains(str(sys.modules[package].__version__), prereleases=True)
