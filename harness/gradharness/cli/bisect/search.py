"""Binary search along a line of releases or commits, some of which cannot be judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

_INWARD = 5  # how many to try in place of an end that cannot be judged


@dataclass(frozen=True)
class Judgement:
    state: Literal["passes", "fails", "skipped"]
    detail: str = ""
    checks: frozenset[str] = frozenset()  # those that failed; if none did, those that passed

    def __str__(self) -> str:
        return f"{self.state} ({self.detail})" if self.detail else self.state

    def bearing_on(self, failure: "Judgement") -> "Judgement":
        """Another failure is not this one, and a pass without its checks is no pass."""
        if self.state == "skipped" or self.checks & failure.checks:
            return self
        if self.state == "fails":
            return Judgement("skipped", f"fails in another way: {self.detail}")
        return Judgement("skipped", f"{', '.join(sorted(failure.checks))} cannot be checked here")


Judge = Callable[[str], Judgement]


@dataclass(frozen=True)
class Flip:
    before: str
    after: str
    broke: bool  # whether the case passes before and fails after, or the reverse
    failure: Judgement
    skipped: Sequence[str]  # what lies between the two, none of which could be judged


class NoFlip(ValueError):
    """The two ends do not differ, or cannot be judged."""


def find_flip(
    line: Sequence[str],
    judge: Judge,
    progress: Callable[[str, Judgement, int | None], None],
    label: Callable[[str], str] = str,
) -> Flip:
    """`line` runs from old to new. `progress` hears of each step, and how many are left to try."""
    seen: dict[int, Judgement] = {}

    def end(indices: range) -> int:
        for index in indices[:_INWARD]:
            if index not in seen:
                seen[index] = judge(line[index])
                progress(line[index], seen[index], None)
            if seen[index].state != "skipped":
                return index
        first = indices[0]
        raise NoFlip(f"cannot judge {label(line[first])} or those near it: {seen[first].detail}")

    low = end(range(len(line)))
    if low == len(line) - 1:
        raise NoFlip(f"only {label(line[low])} can be judged, where the case {seen[low]}")
    high = end(range(len(line) - 1, low, -1))
    if seen[low].state == seen[high].state:
        raise NoFlip(
            f"no flip: the case {seen[low]} at {label(line[low])}, "
            f"and {seen[high]} at {label(line[high])}"
        )

    broke = seen[high].state == "fails"
    failure, passing = (seen[high], low) if broke else (seen[low], high)
    if (unproven := seen[passing].bearing_on(failure)).state == "skipped":
        raise NoFlip(f"cannot judge {label(line[passing])}: {unproven.detail}")

    def untried() -> list[int]:
        return [index for index in range(low + 1, high) if index not in seen]

    while candidates := untried():
        middle = candidates[len(candidates) // 2]
        seen[middle] = judge(line[middle]).bearing_on(failure)
        if seen[middle].state == seen[low].state:
            low = middle
        elif seen[middle].state == seen[high].state:
            high = middle
        progress(line[middle], seen[middle], len(untried()))
    return Flip(line[low], line[high], broke, seen[high if broke else low], line[low + 1 : high])
