"""A run's verdict. It passes only if it is complete, verified something and failed nothing."""

from collections import Counter
from typing import Literal, NamedTuple

from gradharness.core.names import CHECK_NAMES, CheckName
from gradharness.core.results import CALL_KINDS, Finding, Outcome, Result, Run

# Worst first. The marks tell outcomes apart where colour cannot.
MARKS: dict[Outcome, str] = {
    "failed": "✕",
    "fixed": "!",
    "inconclusive": "?",
    "known": "▲",
    "passed": "✓",
    "skipped": "∅",
}

_EXIT_CODES = {"passed": 0, "failed": 1, "unverified": 1, "incomplete": 2}  # pytest's


class Verdict(NamedTuple):
    state: Literal["passed", "failed", "incomplete", "unverified"]
    headline: str
    counts: dict[Outcome, int]  # worst first, without zeros

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.state]

    def __str__(self) -> str:
        counts = ", ".join(f"{n:,} {outcome}" for outcome, n in self.counts.items())
        return f"{self.headline} ({counts or 'no results'})"


def verdict_of(run: Run) -> Verdict:
    seen = Counter(result.outcome for result in run.results)
    counts = {outcome: seen[outcome] for outcome in MARKS if seen[outcome]}
    failing = sum(map(fails_run, run.results))
    whole = run.complete and not run.missing_shards
    if failing or run.problems:
        causes = [f"{failing:,} of {counted(len(run.results), 'item')}"] if failing else []
        causes += [counted(len(run.problems), "problem")] if run.problems else []
        unfinished = "" if whole else ", in an incomplete run"
        return Verdict("failed", f"Failed: {' and '.join(causes)}{unfinished}", counts)
    if not run.complete:
        return Verdict("incomplete", "Incomplete: the run was cut short", counts)
    if not set(map(str, run.missing_shards)).isdisjoint(map(str, run.shards)):
        return Verdict(
            "incomplete", "Incomplete: the shards did not collect the same tests", counts
        )
    if run.missing_shards:
        lacking = ", ".join(map(str, run.missing_shards))
        return Verdict("incomplete", f"Incomplete: no results of shard {lacking}", counts)
    if not seen["passed"] and not seen["known"]:
        return Verdict("unverified", "Nothing was verified", counts)
    parts = [f"{counted(seen['passed'], 'item')} verified"] if seen["passed"] else []
    parts += [counted(seen["known"], "known failure")] if seen["known"] else []
    return Verdict("passed", f"Passed: {', '.join(parts)}", counts)


def fails_run(result: Result) -> bool:
    """Return whether a result fails the run. Of inconclusive results, only examples do."""
    unverified = result.outcome == "inconclusive" and result.kind == "example"
    return unverified or result.outcome in ("failed", "fixed")


def severity(result: Result) -> int:
    """Return a sort key that puts the worst result first."""
    return list(MARKS).index(result.outcome)


def failed_checks(result: Result) -> list[CheckName]:
    """Return the checks that failed. A caught bug has findings, but no failed checks."""
    if result.outcome == "passed":
        return []
    found = {finding.check for finding in result.findings}
    return [name for name in CHECK_NAMES if name in found or result.checks.get(name) == "failed"]


def unaccepted(result: Result) -> list[Finding]:
    return [found for found in result.findings if found.accepted is None]


def newly_failed_checks(result: Result) -> list[CheckName]:
    """Return the checks that failed, without those of which every finding is accepted."""
    accepted = {f.check for f in result.findings} - {f.check for f in unaccepted(result)}
    return [check for check in failed_checks(result) if check not in accepted]


def undecided_checks(result: Result) -> list[CheckName]:
    """Return the inconclusive checks, unless a wrong value or a NaN explains them."""
    if "failed" in (result.checks.get("value"), result.checks.get("finite")):
        return []
    return [check for check, status in result.checks.items() if status == "inconclusive"]


def item_name(result: Result) -> str:
    """Return the id without its file, so that a case keeps its name when it is moved."""
    if result.kind in CALL_KINDS:
        return result.id  # Tests in different files may share a name.
    if result.id:
        return result.id.split("::", 1)[-1]
    variant = {"example": "", "fuzz": "-fuzz", "bug": f"-bug-{result.bug}"}[result.kind]
    return f"{result.case}[{result.backend}{variant}]"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
