"""What changed since an earlier run."""

from collections import Counter, defaultdict
from typing import Literal, NamedTuple, TypeAlias, get_args

from gradharness.core.results import Environment, Finding, Outcome, Result, Run
from gradharness.report.verdict import failed_checks, fails_run, item_name, severity

# "changed" is any other change, such as from passed to skipped, or from failed to known.
ChangeKind: TypeAlias = Literal["regressed", "fixed", "changed", "new", "gone"]
KINDS: tuple[ChangeKind, ...] = get_args(ChangeKind)

_BROKEN: tuple[Outcome, ...] = ("failed", "known")
_NAMES_SHOWN = 10


class Change(NamedTuple):
    kind: ChangeKind
    result: Result  # for an item that is gone, the baseline's
    before: Result | None = None


class VersionChange(NamedTuple):
    name: str  # a package, "python", "gpu" or "seed"
    before: str | None
    after: str | None

    def __str__(self) -> str:
        return f"{self.name} {self.before or 'none'} -> {self.after or 'none'}"


class Comparison(NamedTuple):
    changes: list[Change]
    versions: list[VersionChange]

    def of(self, kind: ChangeKind) -> list[Change]:
        return [change for change in self.changes if change.kind == kind]

    def counts_text(self) -> str:
        counts = {kind: len(self.of(kind)) for kind in KINDS}
        return ", ".join(f"{n:,} {kind}" for kind, n in counts.items() if n) or "no item changed"

    def lines(self) -> list[str]:
        """Return the comparison as lines of text."""
        lines = [f"since the baseline: {self.counts_text()}"]
        for kind in ("regressed", "fixed"):
            if names := [item_name(change.result) for change in self.of(kind)]:
                more = (
                    f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
                )
                lines.append(f"  {kind}: {', '.join(names[:_NAMES_SHOWN])}{more}")
        if self.versions:
            lines.append(f"  environment: {', '.join(map(str, self.versions))}")
        return lines


def compare(run: Run, baseline: Run) -> Comparison:
    earlier = defaultdict(list)
    for result in baseline.results:
        earlier[item_name(result)].append(result)
    changes = []
    for result in run.results:
        before = _counterpart(result, earlier.get(item_name(result), []))
        if kind := _kind(before, result):
            changes.append(Change(kind, result, before))
    present = {item_name(result) for result in run.results}
    changes += [Change("gone", old[0]) for name, old in earlier.items() if name not in present]
    return Comparison(changes, _version_changes(baseline.environment, run.environment))


def _counterpart(result: Result, candidates: list[Result]) -> Result | None:
    """Return the baseline's result on the same device, or failing that on another."""
    return min(candidates, key=lambda c: (c.device != result.device, severity(c)), default=None)


def _kind(before: Result | None, after: Result) -> ChangeKind | None:
    if before is None:
        return "new"
    if fails_run(after) and after.outcome != "fixed":
        worse = any(before.checks.get(check) == "passed" for check in failed_checks(after))
        if worse or before.outcome not in (*_BROKEN, after.outcome):
            return "regressed"
    if before.outcome in _BROKEN and after.outcome in _BROKEN and new_findings(before, after):
        return "regressed"
    if before.outcome in _BROKEN and after.outcome in ("passed", "fixed"):
        return "fixed"
    return None if before.outcome == after.outcome else "changed"


def new_findings(before: Result, after: Result) -> list[Finding]:
    """Return the findings that the baseline's result lacks, or has less often.

    A finding is known by the text of its line, which survives edits elsewhere in the file. Draws
    differ in size, so fuzzing is not held to its counts.
    """
    old, new = _counts(before), _counts(after)
    grown = new - old if after.kind != "fuzz" else new.keys() - old.keys()
    ran = {check for check, status in before.checks.items() if status in ("passed", "failed")}
    return [f for f in after.findings if _identity(f) in grown and f.check in ran]


def _identity(found: Finding) -> tuple[object, ...]:
    return found.check, found.leaf, found.text


def _counts(result: Result) -> Counter[tuple[object, ...]]:
    counts: Counter[tuple[object, ...]] = Counter()
    for found in result.findings:
        counts[_identity(found)] += found.count
    return counts


def _version_changes(before: Environment, after: Environment) -> list[VersionChange]:
    old, new = _versions(before), _versions(after)
    return [
        VersionChange(name, old.get(name), new.get(name))
        for name in {**new, **old}
        if old.get(name) != new.get(name)
    ]


def _versions(environment: Environment) -> dict[str, str | None]:
    others = {"python": environment.python, "gpu": environment.gpu, "seed": str(environment.seed)}
    return {**environment.packages, **others}
