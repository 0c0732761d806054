"""How a check asks for the user's GPU kernels to be launched, and what the launches report back.

The request holds for all threads, since a backward pass may run on one of the framework's.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from gradharness.core.results import Finding
from gradharness.core.source_lines import Site
from gradharness.hooking.recorder import listeners


class Unwritten(NamedTuple):
    """A kernel's line that reads memory that nobody wrote, or that leaves it unwritten."""

    site: Site | None
    tensor: str
    reads: bool


@dataclass(eq=False)
class Launches:
    # Autotuning
    configuration: int = 0  # the number of the one to take; a kernel with too few takes its first
    tuning: bool = False  # run the kernel beforehand, as the autotuner does to time it
    only: str | None = None  # the one kernel that those two apply to

    check_memory: bool = False
    fill: Collection[Unwritten] = ()  # where to put numbers in place of unwritten memory
    check_overflow: bool = False  # Only some programs run, and no results are computed.

    count: Callable[[], object] | None = None  # called for each launch
    launched: bool = False
    faults: dict[Hashable, Finding] = field(default_factory=dict)  # the first of a kind at a line
    unwritten: dict[Unwritten, Finding] = field(default_factory=dict)  # a fault only if it matters


_requests: list[Launches] = []


@contextmanager
def launching(request: Launches) -> Iterator[Launches]:
    _requests.append(request)
    try:
        yield request
    finally:
        _requests.remove(request)


def requested() -> Launches | None:
    return _requests[-1] if _requests else None


def report_kernel(name: str, configurations: Sequence[str] = ()) -> None:
    """Report a launch, with the configurations to try if the kernel is autotuned."""
    if request := requested():
        request.launched = True
    for recorder in listeners():
        recorder.kernels[name] = max(recorder.kernels.get(name, ()), configurations, key=len)
