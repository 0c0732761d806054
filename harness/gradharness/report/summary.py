"""A run in Markdown, for GitHub's step summary."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gradharness.core.results import Environment, Result, Run
from gradharness.report.baseline import Comparison
from gradharness.report.lines import by_line
from gradharness.report.text import location
from gradharness.report.verdict import (
    MARKS,
    fails_run,
    item_name,
    newly_failed_checks,
    unaccepted,
    verdict_of,
)

# GitHub drops a summary of more than 1 MiB.
_ROWS = 50
_CHARACTERS = 300
_ICONS = {"passed": "✅", "failed": "❌", "incomplete": "⚠️", "unverified": "⚠️"}


def render_summary(run: Run, comparison: Comparison | None) -> str:
    verdict = verdict_of(run)
    sections = [
        [f"## {_ICONS[verdict.state]} gradharness: {verdict.headline}"],
        [_environment(run.environment)],
        _bullets("Problems", run.problems),
        _counts(run.results),
        _bullets("Since the baseline", comparison.lines() if comparison else []),
        _lines(run.results),
        _failures(list(filter(fails_run, run.results))),
        _bullets("Notices", run.notices),
    ]
    return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def _environment(environment: Environment) -> str:
    packages = [f"{name} {version}" for name, version in environment.packages.items()]
    facts = [environment.gpu or "no GPU", f"Python {environment.python}", *packages]
    return " · ".join(map(_code, [*facts, f"seed {environment.seed}"]))


def _counts(results: Sequence[Result]) -> Iterator[str]:
    counts = Counter((result.backend, result.device, result.outcome) for result in results)
    outcomes = [outcome for outcome in MARKS if any(key[2] == outcome for key in counts)]
    rows = [
        [_code(backend), _code(device), *(str(counts[backend, device, o]) for o in outcomes)]
        for backend, device in sorted({key[:2] for key in counts})
    ]
    return _table(["backend", "device", *outcomes], rows)


def _lines(results: Sequence[Result]) -> Iterator[str]:
    lines = by_line(results, only_new=True)
    if any(line.tests > 1 for line in lines):  # Otherwise the failures say as much.
        yield "### Lines to mend\n"
        rows = [
            [str(x.tests), *_cells(x.location, ", ".join(x.checks), x.text or "")]
            for x in lines[:_ROWS]
        ]
        yield from _table(["tests", "where", "check", "code"], rows)
        yield from _more(len(lines))


def _failures(results: Sequence[Result]) -> Iterator[str]:
    if results:
        yield "### Failures\n"
    yield from _table(["item", "check", "where", "finding"], list(map(_failure, results[:_ROWS])))
    yield from _more(len(results))


def _failure(result: Result) -> list[str]:
    first = next(iter(unaccepted(result)), None)
    return _cells(
        f"{item_name(result)} on {result.device}",
        ", ".join(newly_failed_checks(result)) or result.outcome,
        location(first) if first else "",
        first.message if first else result.reason or "",
    )


def _cells(*texts: str) -> list[str]:
    return [_code(text).replace("|", r"\|") for text in texts]


def _bullets(title: str, texts: Sequence[str]) -> Iterator[str]:
    if texts:
        yield f"### {title}\n"
    yield from (f"- {_code(text)}" for text in texts[:_ROWS])
    yield from _more(len(texts))


def _more(total: int) -> Iterator[str]:
    if total > _ROWS:
        yield f"\nThe report has {total - _ROWS:,} more."


def _table(header: Sequence[str], rows: Sequence[Iterable[str]]) -> Iterator[str]:
    if rows:
        for row in (header, ["---"] * len(header), *rows):
            yield f"| {' | '.join(row)} |"


def _code(text: str) -> str:
    """Return the text as a code span, where GitHub renders no markup, link or mention."""
    line = " ".join(text.split())
    line = line if len(line) <= _CHARACTERS else f"{line[:_CHARACTERS]}…"
    longest = max(map(len, re.findall("`+", line)), default=0)
    fence, gap = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{gap}{line}{gap}{fence}" if line else ""
