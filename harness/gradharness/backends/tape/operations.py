"""Counting and reporting each call in the user's code once, however many calls it makes."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gradharness.core.names import GuardName
from gradharness.core.source_lines import Site, user_site
from gradharness.hooking.recorder import record


class _ThreadState(threading.local):
    operation: "Operation | None" = None
    counts: Counter[Site | None] | None = None


thread = _ThreadState()


class Operation:
    """A scope that is counted once and reports each kind of event once. Inner ones are ignored.

    `site` is for a step of the backward pass, which has no line of the user's on the stack.
    """

    __slots__ = ("counted", "name", "reported", "site", "steps")

    def __init__(self, name: str, site: Site | None = None, *, counted: bool = True) -> None:
        self.name, self.site, self.counted = name, site, counted
        self.steps = 0  # how many nodes it has added to the graph
        self.reported: set[GuardName] = set()

    def __enter__(self) -> "Operation":
        if thread.operation is None:
            thread.operation = self
            if thread.counts is not None and self.counted:
                thread.counts[current_site()] += 1
        return thread.operation

    def __exit__(self, *_: object) -> None:
        if thread.operation is self:
            thread.operation = None


def current_site() -> Site | None:
    return (thread.operation and thread.operation.site) or user_site()


def report(check: GuardName, name: str, *, note: bool = False) -> None:
    """Record a guard event, under the name and site of the current operation if there is one."""
    operation = thread.operation
    if operation is None:
        record(check, name, note=note)
    elif check not in operation.reported:
        operation.reported.add(check)
        record(check, operation.name, note=note, site=operation.site)


@contextmanager
def counting() -> Iterator[Counter[Site | None]]:
    outer, thread.counts = thread.counts, Counter()
    try:
        yield thread.counts
    finally:
        thread.counts = outer
