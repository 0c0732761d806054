"""`scaling`: the loop over rows that touches no single element, and so trips no guard."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise

from gradharness.backends.protocol import Arrays
from gradharness.core.findings import finding
from gradharness.core.names import Phase
from gradharness.core.results import Finding, Growth, Remark
from gradharness.core.source_lines import Site
from gradharness.hooking.recorder import quiet
from gradharness.run.observe import RunFailed, blaming, evaluating, with_fixed_leaves
from gradharness.run.problem import Problem
from gradharness.run.trial import Trial

# Doubling a size adds a fixed number of operations to a tree reduction, and twice as many each
# time to a loop. Tiny sizes are avoided, since frameworks special-case them.
_SMALLEST = 8
_LINEAR = 1.6


def scaling(trial: Trial) -> Iterator[Finding | Remark]:
    problem = trial.problem
    if problem.resized is None or not problem.dims:
        yield Remark("scaling", "not_applicable", "there is no dim to vary")
        return
    _ = trial.observation
    ladders = {dim: _ladders(allowed) for dim, allowed in problem.dims.items()}
    for dim in ladders:
        if not ladders[dim]:
            reason = f"{dim} spans too few sizes to tell how the work grows"
            yield Remark("scaling", "note" if any(ladders.values()) else "not_applicable", reason)
        for sizes in ladders[dim]:
            if report := _growth(problem.resized, dim, sizes):
                yield report
                break


def _ladders(allowed: range) -> list[list[int]]:
    """Three sizes, each twice the last if the dim's range has room; none if it is too narrow."""
    low, high = max(allowed.start, 1), allowed[-1]
    first = max(low, min(_SMALLEST, high // 4))
    if 4 * first > high:
        return [[low, low + (high - low) // 3, high]] if high - low >= 3 else []
    # A loop over blocks, or one that only large inputs take, shows at the top of a wide range.
    starts = [first, high // 4] if high > 8 * first else [first]
    return [[start, 2 * start, 4 * start] for start in starts]


def _growth(
    resized: Callable[[str, int], Problem], dim: str, sizes: list[int]
) -> Finding | Remark | None:
    try:
        problems = [resized(dim, size) for size in sizes]
        counts = [_count(problem) for problem in problems]
    except RunFailed as failure:
        # Nothing promises that the code runs at these sizes; fuzzing reports it if it should.
        return Remark("scaling", "inconclusive", f"with {dim} among {sizes}: {failure}")
    totals = [count.total() for count in counts]
    if not _grows_linearly(sizes, totals):
        return None
    table = ", ".join(f"{n:,} at {dim}={size}" for n, size in zip(totals, sizes, strict=True))
    message = f"the number of operations grows with {dim}: {table}"
    site = _fastest_growing(counts[0], counts[-1])
    phase: Phase = "forward" if site in _count(problems[-1], backward=False) else "backward"
    site = site or problems[0].subject.site
    return finding("scaling", phase, message, site, growth=Growth(dim, sizes, totals))


def _count(problem: Problem, *, backward: bool = True) -> Counter[Site | None]:
    subject, leaves, backend = problem.subject, problem.leaves, problem.subject.backend

    def cut_off(arrays: Arrays) -> Arrays:
        """Nothing flows back from zeros, so only the forward pass is left to count."""
        return [backend.xp.zeros_like(output) for output in subject(arrays)]

    with quiet(), evaluating(backend, leaves, problem.policy.seed) as arrays, blaming("forward"):
        f, primals = with_fixed_leaves(subject if backward else cut_off, leaves, arrays)
        return backend.count_operations(f, primals)


def _grows_linearly(sizes: list[int], totals: list[int]) -> bool:
    first, second = (after - before for before, after in pairwise(totals))
    stretch = (sizes[2] - sizes[1]) / (sizes[1] - sizes[0])
    return first > 0 and second >= first * stretch * _LINEAR / 2


def _fastest_growing(small: Counter[Site | None], large: Counter[Site | None]) -> Site | None:
    return next((site for site, _ in (large - small).most_common() if site is not None), None)
