"""Deciding which of a test's findings are accepted, and what the test says of the entries."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from gradharness.core.names import ACCEPTED_FILE, GUARDS, CheckName
from gradharness.core.results import Finding, Result
from gradharness.suite.accepted.file import Entry
from gradharness.suite.accepted.places import Place, lies_in_package, place_of

# These say that code is slow or misplaced. Any other may mean that a number is wrong.
PLACEMENT: frozenset[CheckName] = frozenset({*GUARDS, "scaling", "device", "dtype"})
_FROM_THE_DRIVER = "compiled code ("  # how the message begins of a read that only a GPU shows


@dataclass(frozen=True)
class Met:
    place: Place
    count: int | Literal["any"]
    only_on_gpu: bool = False


@dataclass(frozen=True)
class Evidence:
    """What one result says of the entries."""

    test: str
    device: str
    met: list[Met] = field(default_factory=list)  # its accepted findings
    decided: list[CheckName] = field(default_factory=list)  # checks whose silence means something
    undecided: list[CheckName] = field(default_factory=list)
    wrong: list[CheckName] = field(default_factory=list)  # checks that need naming to be accepted


class Ratchet:
    """The accepted findings. With `accepting`, every new one too, if it is placement or `named`."""

    def __init__(
        self,
        entries: Sequence[Entry],
        root: Path,
        *,
        accepting: bool = False,
        named: Collection[CheckName] = (),
    ) -> None:
        self._by_place = {entry.place: entry for entry in entries if entry.place}
        self._packages = [entry for entry in entries if entry.package]
        self._root, self._accepting, self._named = root, accepting, named

    def accept(self, result: Result, test: str) -> Result:
        """Return the result with its accepted findings marked, and a word on those that grew."""
        counts = self._counts(result, result.findings)

        def marked(found: Finding) -> Finding:
            if found.accepted or found.fault != "code":
                return found
            place = place_of(found, result.case, self._root)
            entry = self._for_package(found, result) or self._by_place.get(place)
            allowed = _allowance(entry, test, _is_placement(found, result)) if entry else 0
            if entry and allowed and (result.kind == "fuzz" or counts[place] <= allowed):
                return replace(found, accepted=entry.reason or f"in {ACCEPTED_FILE}")
            if self._accepting and (_is_placement(found, result) or found.check in self._named):
                return replace(found, accepted=f"in {ACCEPTED_FILE}")
            grew = f"\nit grew: {counts[place]:,} now, and {allowed:,.0f} accepted"
            return replace(found, message=found.message + grew) if allowed else found

        return replace(result, findings=list(map(marked, result.findings)))

    def evidence(self, result: Result, test: str) -> Evidence:
        """Return the evidence of a result that `accept` has marked."""
        ours = [f for f in result.findings if f.accepted and self._is_listed(f, result)]
        from_driver = self._counts(
            result, [f for f in ours if f.message.startswith(_FROM_THE_DRIVER)]
        )
        new = [found for found in result.findings if not found.accepted and found.fault == "code"]
        return Evidence(
            test,
            result.device,
            [
                Met(place, "any" if result.kind == "fuzz" else n, from_driver[place] == n)
                for place, n in self._counts(result, ours).items()
            ],
            [check for check, status in result.checks.items() if status in ("passed", "failed")],
            [c for c, status in result.checks.items() if status in ("skipped", "inconclusive")],
            list(dict.fromkeys(found.check for found in new if not _is_placement(found, result))),
        )

    def _is_listed(self, found: Finding, result: Result) -> bool:
        """Return whether an accepted finding has an entry of its own, or is about to."""
        entry = self._by_place.get(place_of(found, result.case, self._root))
        reasons = (f"in {ACCEPTED_FILE}", entry and entry.reason)
        return found.accepted in reasons and not self._for_package(found, result)

    def _for_package(self, found: Finding, result: Result) -> Entry | None:
        entries = (entry for entry in self._packages if entry.check == found.check)
        covering = (entry for entry in entries if lies_in_package(found, str(entry.package)))
        return next(covering, None) if _is_placement(found, result) else None

    def _counts(self, result: Result, findings: Sequence[Finding]) -> Counter[Place]:
        counts: Counter[Place] = Counter()
        for found in findings:
            counts[place_of(found, result.case, self._root)] += found.count
        return counts


def _is_placement(found: Finding, result: Result) -> bool:
    """Return whether to accept this unasked. One that stopped the run would hide the gradient."""
    stopped_the_run = found.exception and result.checks.get("gradient") == "skipped"
    return found.check in PLACEMENT and not stopped_the_run


def _allowance(entry: Entry, test: str, is_placement: bool) -> float:
    """Return how often a test may meet a finding. A new test may do as much as any listed one."""
    if entry.tests is None:
        return math.inf
    if test in entry.tests:
        return math.inf if (count := entry.tests[test]) == "any" else count
    return max((n for n in entry.tests.values() if n != "any"), default=1) if is_placement else 0
