"""`scaling`: the loop over rows that touches no single element, and so trips no guard."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from gradharness.backends.protocol import Arrays
from gradharness.findings import finding
from gradharness.guards.recorder import quiet
from gradharness.names import Phase
from gradharness.observe import RunFailed, blaming, evaluating, with_fixed_leaves
from gradharness.problem import Problem
from gradharness.results import Finding, Growth, Remark
from gradharness.sites import Site
from gradharness.trial import Trial

# Doubling a size adds a fixed number of operations to a tree reduction, and twice as many each
# time to a loop. Tiny sizes are avoided, since frameworks special-case them.
_SMALLEST, _DOUBLINGS = 8, 2
_LINEAR = 1.6


def scaling(trial: Trial) -> Iterator[Finding | Remark]:
    problem = trial.problem
    if problem.resized is None or not problem.dims:
        yield Remark("scaling", "not_applicable", "there is no dim to vary")
        return
    _ = trial.observation
    unmeasured = []
    for dim, allowed in problem.dims.items():
        sizes = _sizes(allowed)
        if not sizes:
            unmeasured.append(f"{dim} spans too few sizes to tell how the work grows")
            continue
        try:
            counts = [_count(problem.resized(dim, size)) for size in sizes]
        except RunFailed as failure:
            # Nothing promises that the code runs at these sizes; fuzzing reports it if it should.
            yield Remark("scaling", "inconclusive", f"with {dim} among {sizes}: {failure}")
            continue
        totals = [count.total() for count in counts]
        if _grows_linearly(sizes, totals):
            table = ", ".join(
                f"{n:,} at {dim}={size}" for n, size in zip(totals, sizes, strict=True)
            )
            message = f"the number of operations grows with {dim}: {table}"
            site = _fastest_growing(counts[0], counts[-1])
            in_forward = site in _count(problem.resized(dim, sizes[-1]), backward=False)
            phase: Phase = "forward" if in_forward else "backward"
            site = site or problem.subject.site
            yield finding("scaling", phase, message, site, growth=Growth(dim, sizes, totals))
    for reason in unmeasured:
        all_of_them = len(unmeasured) == len(problem.dims)
        yield Remark("scaling", "not_applicable" if all_of_them else "note", reason)


def _sizes(allowed: range) -> list[int]:
    """Three sizes, each twice the last if the dim's range has room; none if it is too narrow."""
    low, high = max(allowed.start, 1), allowed[-1]
    first = max(low, min(_SMALLEST, high >> _DOUBLINGS))
    if first << _DOUBLINGS <= high:
        return [first << step for step in range(_DOUBLINGS + 1)]
    return [low, low + (high - low) // 3, high] if high - low >= 3 else []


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
