"""Binary search over releases or commits, some of which cannot be judged.

A flip is a pair of neighbours of which one passes and the other fails.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from gradharness.cli.bisect.probe import Judgement, Probe
from gradharness.report.verdict import counted

_INWARD = 5  # how many neighbours to try if an end cannot be judged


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
    """Search `line`, which runs from old to new. `progress` gets each step and the number left."""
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
    if (unproven := seen[passing].compared_to(failure)).state == "skipped":
        raise NoFlip(f"cannot judge {label(line[passing])}: {unproven.detail}")

    def untried() -> list[int]:
        return [index for index in range(low + 1, high) if index not in seen]

    while candidates := untried():
        middle = candidates[len(candidates) // 2]
        seen[middle] = judge(line[middle]).compared_to(failure)
        if seen[middle].state == seen[low].state:
            low = middle
        elif seen[middle].state == seen[high].state:
            high = middle
        progress(line[middle], seen[middle], len(untried()))
    return Flip(line[low], line[high], broke, seen[high if broke else low], line[low + 1 : high])


class History(Protocol):
    """Releases or commits, each named by a string."""

    noun: str

    def label(self, point: str) -> str: ...

    def line(self, good: str, bad: str) -> list[str]:
        """Return both ends and what lies between them, from old to new."""

    def judge(self, probe: Probe) -> Judge: ...

    def inside(self, flip: Flip) -> list[str]:
        """Return a finer line to search, such as the branch that a merge brought in, or []."""


def bisect(history: History, good: str, bad: str, probes: Sequence[Probe]) -> None:
    """Find and print the flip on the first backend that has one."""
    line, reasons = history.line(good, bad), []
    for probe in probes:
        item = f"{probe.case}[{probe.backend}]"
        print(f"{item}: searching {counted(len(line), history.noun)}", flush=True)
        try:
            flip = _search(history, line, history.judge(probe))
        except NoFlip as reason:
            reasons.append(f"{item}: {reason}")
        else:
            print("", *_conclusion(history, item, flip), sep="\n")
            return
    if not probes[0].settings.fuzz and any("no flip: the case passes" in r for r in reasons):
        reasons.append("Only the example was run. For a bug that fuzzing met, add --grad-fuzz=100.")
    raise NoFlip("\n".join(reasons))


def _search(history: History, line: list[str], judge: Judge) -> Flip:
    def progress(point: str, judgement: Judgement, left: int | None) -> None:
        steps = f"  [{left:,} left, about {counted(left.bit_length(), 'step')}]" if left else ""
        print(f"  {history.label(point)}: {judgement}{steps}", flush=True)

    flip = find_flip(line, judge, progress, history.label)
    while finer := history.inside(flip):
        print(f"searching what {history.label(flip.after)} brought in", flush=True)
        try:
            inner = find_flip(finer, judge, progress, history.label)
        except NoFlip:
            break
        if inner.broke != flip.broke or not inner.failure.checks & flip.failure.checks:
            break
        flip = inner
    return flip


def _conclusion(history: History, item: str, flip: Flip) -> Iterator[str]:
    before, after = history.label(flip.before), history.label(flip.after)
    verb, old, new = ("broke", "good", "bad") if flip.broke else ("was fixed", "bad", "good")
    yield f"{item} {verb} between these {history.noun}s:"
    yield f"  last {old}: {before}"
    yield from (f"  skipped: {history.label(point)}" for point in flip.skipped)
    yield f"  first {new}: {after}"
    if flip.skipped:
        yield f"The flip may be at a skipped {history.noun}, which could not be judged."
    yield f"The failure: {flip.failure.detail}"
