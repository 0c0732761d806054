"""Turning a guard's events into findings, one for each line, if they exceed its allowance."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral

from gradharness.core.findings import finding
from gradharness.core.names import GUARDS, GuardName
from gradharness.core.results import Event, Finding, Remark
from gradharness.core.source_lines import Site
from gradharness.hooking.scalar_index import COMPUTED

_WHAT_HAPPENED: dict[GuardName, str] = {
    "scalar_index": "touches a single element of a device array",
    "host_read": "reads a value back from the device",
    "transfer": "copies an array between host and device",
}
_WHY_A_NOTE: dict[str, str] = defaultdict(
    lambda: "the library's own doing", scalar_index="compiled, and so no kernel of its own"
)
_COPY = "a copy"  # as in the operation "a copy to the device"
_MOST_COMPUTED_READS = 2  # at one line, as in x[i] - x[j]
_SPLITS = re.compile("unbind|unstack")


def read_allowances(allow: object) -> dict[GuardName, float]:
    """Validate a user's `allow=`, and return it with infinity for "any"."""
    if allow is None:
        return {}
    if allow == "any":
        return dict.fromkeys(GUARDS, math.inf)
    if not isinstance(allow, Mapping):
        raise TypeError(f'allow maps guards to counts, as in {{"host_read": 1}}: {allow!r}')
    for name, count in allow.items():
        if name not in GUARDS:
            raise ValueError(f"allow names {name!r}: expected one of {', '.join(GUARDS)}")
        whole = isinstance(count, Integral) and not isinstance(count, bool) and int(count) >= 0
        if not whole and count != "any":
            raise ValueError(f'allow gives {name} {count!r}: expected a count or "any"')
    return {name: math.inf if count == "any" else int(count) for name, count in allow.items()}


def tally(events: Iterable[Event]) -> list[Event]:
    """Merge equal events into one with a count, in the order of first appearance."""
    counts: Counter[Event] = Counter()
    for event in events:
        counts[replace(event, count=1)] += event.count
    return [replace(event, count=count) for event, count in counts.items()]


def judge(
    events: Sequence[Event], guard: GuardName, allowed: float, fallback: Site | None = None
) -> Iterator[Finding | Remark]:
    """Yield one guard's findings and notes. `fallback` is the line for an event that has none."""
    merged = list(map(_unless_a_walk, tally(event for event in events if event.check == guard)))
    total = sum(event.count for event in merged if not event.note)
    for event in merged:
        message = _described(event)
        if event.note:
            yield Remark(guard, "note", f"{message} ({_WHY_A_NOTE[guard]})")
        elif total > allowed:
            if allowed:
                message += f" ({total:,} in all, {allowed:,.0f} allowed)"
            site = Site(event.file, event.line) if event.file and event.line else fallback
            yield finding(
                guard, event.phase, message, site, count=event.count, related=event.related
            )


def _unless_a_walk(event: Event) -> Event:
    """Make a finding of a compiled read that is run again and again, each time with its index."""
    is_walk = event.operation.endswith(COMPUTED) and event.count > _MOST_COMPUTED_READS
    return replace(event, note=False) if is_walk else event


def _described(event: Event) -> str:
    operation, count = event.operation, event.count
    times = f", {count:,} times" if count > 1 else ""
    if event.check == "transfer" and operation.startswith(_COPY):
        return f"an array is copied{operation.removeprefix(_COPY)}{times}"
    if event.check == "scalar_index" and _SPLITS.search(operation):
        return f"{operation} splits a device array into single elements{times}"
    return f"{operation} {_WHAT_HAPPENED[event.check]}{times}"
