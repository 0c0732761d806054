"""Making findings that point at the user's code."""

import linecache
from typing import Any

from gradharness.names import CheckName, Phase
from gradharness.results import Finding
from gradharness.sites import Site


def finding(
    check: CheckName, phase: Phase, message: str, site: Site | None, **details: Any
) -> Finding:
    if site is None:
        return Finding(check, phase, message, **details)
    text = linecache.getline(site.file, site.line).strip() or None
    return Finding(check, phase, message, site.file, site.line, text, **details)
