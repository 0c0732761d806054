"""The files that a result refers to."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from gradharness.cases.discovery import GENERATED, shown_path
from gradharness.core.results import Event, Finding, Result
from gradharness.report.storage import write_atomically

_Located = TypeVar("_Located", Finding, Event)


def with_shown_paths(result: Result, root: Path) -> Result:
    def shown(located: _Located) -> _Located:
        return replace(located, file=located.file and shown_path(Path(located.file), root))

    return replace(
        result, findings=list(map(shown, result.findings)), events=list(map(shown, result.events))
    )


def with_shrunk_case_saved(result: Result, directory: Path, root: Path, suffix: str = "") -> Result:
    if result.fuzz is None or result.fuzz.shrunk_case is None:
        return result
    stem = re.sub(r"[^\w.=+-]", "_", result.case).lstrip(".")[:60]
    path = directory / f"{stem}-{result.backend}{suffix}-shrunk.yaml"
    write_atomically(path, result.fuzz.shrunk_case)
    shown = shown_path(path, root)
    findings = [
        replace(found, file=shown) if Path(found.file or "").name == GENERATED else found
        for found in result.findings
    ]
    return replace(result, findings=findings, fuzz=replace(result.fuzz, shrunk_file=shown))
