"""A search from start to end, told on the terminal as it goes."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from gradharness.cli.bisect.probe import Probe
from gradharness.cli.bisect.search import Flip, Judge, Judgement, NoFlip, find_flip
from gradharness.report.verdict import counted


class History(Protocol):
    """Releases or commits, each named by a string."""

    noun: str

    def label(self, point: str) -> str: ...

    def line(self, good: str, bad: str) -> list[str]:
        """Both ends and what lies between, from old to new."""

    def judge(self, probe: Probe) -> Judge: ...

    def inside(self, flip: Flip) -> list[str]:
        """A finer line to search, where the step at the flip brought in many."""


def hunt(history: History, good: str, bad: str, probes: Sequence[Probe]) -> None:
    """Find the flip on the first backend that has one."""
    line, complaints = history.line(good, bad), []
    for probe in probes:
        item = f"{probe.case}[{probe.backend}]"
        print(f"{item}: searching {counted(len(line), history.noun)}", flush=True)
        try:
            flip = _search(history, line, history.judge(probe))
        except NoFlip as complaint:
            complaints.append(f"{item}: {complaint}")
        else:
            print("", *_conclusion(history, item, flip), sep="\n")
            return
    raise NoFlip("\n".join(complaints))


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
