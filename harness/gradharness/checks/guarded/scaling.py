"""`scaling`: finds a loop over rows, which touches no single element and so trips no guard."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise

from gradharness.backends.protocol import Arrays
from gradharness.core.findings import finding
from gradharness.core.names import Phase
from gradharness.core.results import Growth, Remark, Report
from gradharness.core.source_lines import Site
from gradharness.oracle.thresholds import LINEAR_GROWTH
from gradharness.run.observe import RunFailed, with_fixed_leaves
from gradharness.run.problem import Problem
from gradharness.run.trial import Trial

_SMALLEST = 8  # Frameworks take special paths for tiny sizes.


def scaling(trial: Trial) -> Iterator[Report]:
    problem = trial.problem
    if problem.resized is None or not problem.dims:
        yield Remark("scaling", "not_applicable", "there is no dim to vary")
        return
    trial.require_finished()
    series = {dim: _size_series(allowed) for dim, allowed in problem.dims.items()}
    for dim in series:
        if not series[dim]:
            reason = f"{dim} spans too few sizes to tell how the work grows"
            yield Remark("scaling", "note" if any(series.values()) else "not_applicable", reason)
        for sizes in series[dim]:
            if report := _growth(trial, problem.resized, dim, sizes):
                yield report
                break


def _size_series(allowed: range) -> list[list[int]]:
    """Return series of three sizes, each twice the last if there is room; none in a tiny range."""
    low, high = max(allowed.start, 1), allowed[-1]
    first = max(low, min(_SMALLEST, high // 4))
    if 4 * first > high:
        return [[low, low + (high - low) // 3, high]] if high - low >= 3 else []
    # A loop over blocks, or one that only large inputs take, shows at the top of a wide range.
    starts = [first, high // 4] if high > 8 * first else [first]
    return [[start, 2 * start, 4 * start] for start in starts]


def _growth(
    trial: Trial, resized: Callable[[str, int], Problem], dim: str, sizes: list[int]
) -> Report | None:
    try:
        problems = [resized(dim, size) for size in sizes]
        counts = [_count(trial, problem) for problem in problems]
    except RunFailed as failure:
        # Nothing promises that the code runs at these sizes; fuzzing reports it if it should.
        return Remark("scaling", "inconclusive", f"with {dim} among {sizes}: {failure}")
    totals = [count.total() for count in counts]
    if not _grows_linearly(sizes, totals):
        return None
    table = ", ".join(f"{n:,} at {dim}={size}" for n, size in zip(totals, sizes, strict=True))
    message = f"the number of operations grows with {dim}: {table}"
    site = _fastest_growing(counts[0], counts[-1])
    phase: Phase = "forward" if site in _count(trial, problems[-1], backward=False) else "backward"
    site = site or problems[0].subject.site
    return finding("scaling", phase, message, site, growth=Growth(dim, sizes, totals))


def _count(trial: Trial, problem: Problem, *, backward: bool = True) -> Counter[Site | None]:
    subject, leaves, backend = problem.subject, problem.leaves, problem.subject.backend

    def cut_off(arrays: Arrays) -> Arrays:
        """Return zeros in place of the outputs, so that only the forward pass is counted."""
        return [backend.xp.zeros_like(output) for output in subject(arrays)]

    def count(arrays: Arrays) -> Counter[Site | None]:
        f, primals = with_fixed_leaves(subject if backward else cut_off, leaves, arrays)
        return backend.count_operations(f, primals)

    return trial.call(count, leaves, "forward")


def _grows_linearly(sizes: list[int], totals: list[int]) -> bool:
    first, second = (after - before for before, after in pairwise(totals))
    stretch = (sizes[2] - sizes[1]) / (sizes[1] - sizes[0])
    return first > 0 and second >= first * stretch * LINEAR_GROWTH / 2


def _fastest_growing(small: Counter[Site | None], large: Counter[Site | None]) -> Site | None:
    return next((site for site, _ in (large - small).most_common() if site is not None), None)
