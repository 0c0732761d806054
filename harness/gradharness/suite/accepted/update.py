"""What a run makes of the accepted findings: which have gone, and the entries to write."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gradharness.core.names import ACCEPTED_FILE
from gradharness.report.verdict import counted
from gradharness.suite.accepted.file import Count, Entry
from gradharness.suite.accepted.places import Place
from gradharness.suite.accepted.ratchet import Evidence, Met

_GONE_SHOWN = 20


class Update:
    """A run's evidence, set against the entries. Only a test that ran to its end changes one."""

    def __init__(
        self,
        entries: Sequence[Entry],
        evidence: Sequence[Evidence],
        unfinished: Collection[str],
        root: Path,
    ) -> None:
        self._before = {entry.place: entry for entry in entries if entry.place}
        self._by_test: dict[str, list[Evidence]] = defaultdict(list)
        self._met: dict[Place, dict[str, Met]] = defaultdict(dict)
        self._unfinished, self._root = unfinished, root
        for one in evidence:
            self._by_test[one.test].append(one)
            for met in one.met:
                tests = self._met[met.place]
                tests[one.test] = max(met, tests.get(one.test, met), key=lambda m: _size(m.count))
        self.entries = list(filter(None, map(self._updated, {**self._before, **self._met})))

    def _updated(self, place: Place) -> Entry | None:
        met, old = self._met.get(place, {}), self._before.get(place)
        if old is None:
            on_gpu = all(one.only_on_gpu for one in met.values())
            old = Entry(**vars(place), device="cuda" if on_gpu else None, tests={})
        if old.tests is None:
            return old
        tests = {test: n for test, n in old.tests.items() if not self._is_rid_of(test, old)}
        for test, one in met.items():
            by_hand = old.tests.get(test) == "any"
            tests[test] = "any" if by_hand else max(one.count, tests.get(test, 1), key=_size)
        return old.model_copy(update={"tests": tests}) if tests else None

    def _is_rid_of(self, test: str, entry: Entry) -> bool:
        """Return whether this run would have shown the finding in the test, or the test is gone."""
        if not (seen := self._by_test.get(test)):
            return _was_deleted(test, self._root)
        decided = any(entry.check in e.decided and entry.device in (None, e.device) for e in seen)
        undecided = any(entry.check in one.undecided for one in seen)
        return decided and not undecided and test not in self._unfinished

    def lines(self, *, written: bool) -> Iterator[str]:
        """Yield a summary for the terminal."""
        after = {entry.place for entry in self.entries}
        gone = [place for place in self._before if place not in after]
        tests = {test for met in self._met.values() for test in met}
        if self._met:
            yield f"accepted: {counted(len(self._met), 'finding')} in {counted(len(tests), 'test')}"
        yield from (f"gone: {place}" for place in gone[:_GONE_SHOWN])
        if len(gone) > _GONE_SHOWN:
            yield f"gone: {len(gone) - _GONE_SHOWN:,} more"
        if written:
            added = len(after - set(self._before))
            yield f"wrote {ACCEPTED_FILE}: {added:,} added, {len(gone):,} removed"
            yield from self._left_out()
        elif gone:
            yield f"--grad-accept removes those from {ACCEPTED_FILE}"

    def _left_out(self) -> Iterator[str]:
        wrong = Counter(
            check for seen in self._by_test.values() for check in {c for e in seen for c in e.wrong}
        )
        for check, tests in sorted(wrong.items()):
            yield (
                f"not accepted: {check} in {counted(tests, 'test')}, which may mean a wrong "
                f"gradient; if it has to stay, add --grad-accept-check={check}"
            )


def _size(count: Count) -> float:
    return float("inf") if count == "any" else count


def _was_deleted(test: str, root: Path) -> bool:
    """Return whether a Python test's file is gone, or no longer has its function."""
    file, *names = test.partition("[")[0].split("::")
    if not (file.endswith(".py") and names):
        return False
    # A method may be inherited, so for one of those only its class has to be there.
    return names[0] not in _words_in(root / file)


@functools.cache
def _words_in(path: Path) -> frozenset[str]:
    with suppress(FileNotFoundError):
        return frozenset(re.findall(r"\w+", path.read_text(errors="replace")))
    return frozenset()
