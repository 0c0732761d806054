"""The page's header (verdict and machines) and its side list (failures, changes, notices)."""

from collections.abc import Iterator, Mapping, Sequence

from markupsafe import Markup

from gradharness.core.names import BACKENDS
from gradharness.core.results import NOWHERE, Environment, Finding, Outcome, Result, Run
from gradharness.report.baseline import Change, Comparison
from gradharness.report.markup import Content, badge, tag
from gradharness.report.matrix import Matrix, address, case_name, failing, grouped
from gradharness.report.table import link_to
from gradharness.report.text import location
from gradharness.report.verdict import Verdict, failed_checks, fails_run, item_name, unaccepted

# The most that the side list shows. The matrix leads to the rest.
_ENTRIES = 200
_UNFOLDED = 3
_FINDINGS = 5
_CHARACTERS = 400

_MEANINGS: dict[Outcome, str] = {
    "passed": "every check held, or the bug was caught",
    "failed": "a check failed, or a bug was not caught",
    "fixed": "marked known, yet it passed: fails the run",
    "known": "failed only as accepted, or as its test expects",
    "inconclusive": "not verified: fails the run in a case's example and in check()",
    "skipped": "did not run",
}


def render_header(run: Run, verdict: Verdict, comparison: Comparison | None) -> Markup:
    machines = run.machines or [run.environment]
    return tag(
        f"header.run-{verdict.state}",
        tag(
            "div.verdict",
            tag("h1", verdict.headline),
            (badge(outcome, f"{n:,} {outcome}") for outcome, n in verdict.counts.items()),
            tag("span.since", f"since the baseline: {comparison.counts_text()}")
            if comparison
            else None,
            tag("span.brand", "gradharness"),
        ),
        _legend(),
        (
            tag("p.machine", tag("b", f"#{number}") if run.machines else None, _facts(machine))
            for number, machine in enumerate(machines, 1)
        ),
    )


def render_overview(
    run: Run, matrix: Matrix, comparison: Comparison | None, changes: Mapping[str, Change]
) -> Markup:
    results = [result for row in matrix.rows for result in row.results]
    regressed = {key for key, change in changes.items() if change.kind == "regressed"}

    def listed(title: str, chosen: list[Result], *, folded: bool = False) -> Markup | None:
        """Render a section, with one entry for a case that fails alike on several backends."""
        alike = grouped(chosen, lambda result: (case_name(result), *failed_checks(result)))
        entries = [_entry(group, changes) for group in alike.values()]
        return _section(title, entries, len(chosen), folded=folded)

    def having(outcome: Outcome) -> list[Result]:
        calm = (r for r in results if not fails_run(r) and address(r) not in regressed)
        return [result for result in calm if result.outcome == outcome]

    failures = failing(results)
    return tag(
        "aside",
        _section("Problems", [tag("li", tag("pre", problem)) for problem in run.problems]),
        _versions(comparison) if comparison else None,
        listed("Regressed", [r for r in results if address(r) in regressed]),
        listed(
            "Other failures" if regressed else "Failures",
            [r for r in failures if address(r) not in regressed],
        ),
        _section(
            "sim and cuda disagree",
            [_disagreement(item) for row in matrix.rows for item in row.device_disagreements()],
        ),
        _other_changes(comparison) if comparison else None,
        listed("Inconclusive", having("inconclusive")),
        _section("Notices", [tag("li", notice) for notice in run.notices]),
        listed("Known failures", having("known"), folded=True),
        _packages(run.machines or [run.environment]),
        id="overview",
        aria_label="Overview",
    )


def _facts(machine: Environment) -> Iterator[Markup]:
    yield tag("b", machine.gpu or "no GPU")
    frameworks = (
        f"{name} {version}"
        for name, version in machine.packages.items()
        if name.partition("-cuda")[0] in BACKENDS and not name.endswith(("plugin", "pjrt"))
    )
    started = machine.started and machine.started.replace("T", " ").replace("+00:00", " UTC")
    facts = [*frameworks, f"Python {machine.python}", machine.platform, f"seed {machine.seed}"]
    yield from (tag("span", fact) for fact in (*facts, started) if fact)


def _section(
    title: str, entries: Sequence[Content], count: int = 0, *, folded: bool = False
) -> Markup | None:
    """Render a list. A `folded` one starts closed, if it is long."""
    if not entries:
        return None
    more = len(entries) - _ENTRIES
    heading = tag("h2", title, tag("small", f"{count or len(entries):,}"))
    items = tag(
        "ul", entries[:_ENTRIES], tag("li.more", f"and {more:,} more") if more > 0 else None
    )
    is_open = None if folded and len(entries) > _UNFOLDED else ""
    return tag("section", tag("details", tag("summary", heading), items, open=is_open))


def _entry(alike: list[Result], changes: Mapping[str, Change]) -> Iterator[Markup]:
    """Render a group of results. It is a generator so that entries not shown cost nothing."""
    first, *others = (_result(result, changes.get(address(result))) for result in alike)
    names = (item_name(r).removeprefix(case_name(r)).strip("[]") for r in alike[1:])
    summary = tag("summary", f"and {len(others)} more:", ", ".join(dict.fromkeys(names)))
    yield tag("li", first, tag("details", summary, others) if others else None)


def _result(result: Result, change: Change | None) -> Markup:
    """Render a result. Without scripts, the link in its cell scrolls to this element."""
    findings = unaccepted(result) or result.findings
    more = len(findings) - _FINDINGS
    return tag(
        "div.result",
        _named(result, change),
        tag("p", _cut(result.reason)) if result.reason else None,
        map(_finding, findings[:_FINDINGS]),
        tag("p", f"and {more:,} more") if more > 0 else None,
        id=f"result={address(result)}",
    )


def _named(result: Result, change: Change | None = None) -> Content:
    facts = [f"on {result.device}"] if result.device != NOWHERE else []
    if change is not None:
        facts.append(f"was {change.before.outcome}" if change.before else "new")
    name = tag("a", item_name(result), href=link_to(result))
    return [badge(result.outcome), name, tag("small", " · ".join(facts))]


def _finding(finding: Finding) -> Markup:
    place = location(finding)
    return tag(
        "div.finding",
        tag("p", tag("b", finding.check), _cut(finding.message)),
        tag("small", f"{finding.phase} pass", place and f"at {place}"),
        tag("code", _cut(finding.text)) if finding.text and finding.fault != "harness" else None,
    )


def _disagreement(results: list[Result]) -> Markup:
    lines = (tag("p", _named(result), ", ".join(failed_checks(result))) for result in results)
    return tag("li", lines)


def _versions(comparison: Comparison) -> Markup:
    rows = [
        tag("li", tag("b", version.name), f"{version.before or 'none'} → {version.after or 'none'}")
        for version in comparison.versions
    ]
    unchanged = tag("li", "Same versions, GPU and seed.")
    return tag(
        "section",
        tag("h2", "Environment since the baseline"),
        tag("ul.versions", rows or unchanged),
    )


def _other_changes(comparison: Comparison) -> Iterator[Markup | None]:
    def moved(change: Change) -> Iterator[Markup]:
        yield tag("li", _named(change.result, change))

    def gone(change: Change) -> Iterator[Markup]:
        yield tag("li", item_name(change.result), tag("small", f"was {change.result.outcome}"))

    yield _section("Fixed", list(map(moved, comparison.of("fixed"))))
    yield _section("Changed otherwise", list(map(moved, comparison.of("changed"))))
    yield _section("New", list(map(moved, comparison.of("new"))), folded=True)
    yield _section("Gone", list(map(gone, comparison.of("gone"))), folded=True)


def _legend() -> Markup:
    rows = [tag("li", badge(outcome), meaning) for outcome, meaning in _MEANINGS.items()]
    dashed = tag("span.badge.passed.off-gpu", "dashed")
    return tag(
        "details.help",
        tag("summary", "Legend and keys"),
        tag(
            "div",
            tag(
                "ul.legend",
                rows,
                tag("li", dashed, "ran on a simulated device or the cpu, not a GPU"),
            ),
            tag(
                "small", "Keys: / searches, j and k step through failures, arrows move, Esc closes."
            ),
        ),
    )


def _packages(machines: Sequence[Environment]) -> Markup:
    names = sorted({name for machine in machines for name in machine.packages})
    rows = (
        tag("tr", tag("td", name), (tag("td", m.packages.get(name, "none")) for m in machines))
        for name in names
    )
    return tag("details", tag("summary", "All package versions"), tag("table.plain", rows))


def _cut(text: str) -> str:
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}…"
