"""Findings grouped by their source line, so that many failures read as a list of places to mend."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gradharness.core.results import Finding, Result
from gradharness.report.matrix import case_name
from gradharness.report.text import location
from gradharness.report.verdict import counted, fails_run


class Line(NamedTuple):
    location: str
    met: list[tuple[Result, Finding]]

    @property
    def text(self) -> str | None:
        return next((found.text for _, found in self.met if found.fault != "harness"), None)

    @property
    def checks(self) -> list[str]:
        return list(dict.fromkeys(found.check for _, found in self.met))

    @property
    def tests(self) -> int:
        """How many tests or cases meet it."""
        return len({case_name(result) for result, _ in self.met})

    def __str__(self) -> str:
        return f"{self.location}: {', '.join(self.checks)} in {counted(self.tests, 'test')}"


def is_new(result: Result, found: Finding) -> bool:
    """Return whether this finding fails the run."""
    return fails_run(result) and found.accepted is None


def by_line(results: Iterable[Result], *, only_new: bool = False) -> list[Line]:
    """Return the lines that fail the run and then the accepted ones, each by how many meet them."""
    met = defaultdict(list)
    for result in results:
        for found in result.findings if result.outcome != "passed" else ():  # not a caught bug's
            if is_new(result, found) or not only_new:
                met[location(found) or "no line"].append((result, found))
    lines = [Line(*pair) for pair in met.items()]
    return sorted(lines, key=lambda x: (not any(is_new(*m) for m in x.met), -x.tests, x.location))
