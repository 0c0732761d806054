"""`overflow`: no offset that a kernel computes in 32 bits wraps, up to the largest sizes stated."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace

from gradharness.checks.variants.autotuning import other_numbers
from gradharness.core.errors import Unsupported
from gradharness.core.results import Finding, Remark, Report
from gradharness.hooking.launches import Launches, launching
from gradharness.run.observe import RunFailed
from gradharness.run.trial import Trial

Sizes = Mapping[str, int]


def overflow(trial: Trial) -> Iterator[Report]:
    extents, kernels = trial.problem.extents, trial.recorder.kernels
    if not kernels:
        yield Remark("overflow", "not_applicable", "f launches no Triton kernel")
        return
    if not extents:
        yield Remark("overflow", "not_applicable", "no dim of a case states a `max`")
        return
    trial.require_finished()
    largest = {dim: extent[-1] for dim, extent in extents.items()}
    dim = max(largest, key=largest.__getitem__)
    # Code may turn to int64 above some size, and so the largest alone would not do.
    halved = [size for n in range(64) if (size := largest[dim] >> n) in extents[dim]]
    tries = [(size, 0) for size in halved] + [(halved[0], n) for n in other_numbers(trial)]
    for size, configuration in tries:
        sizes = {**largest, dim: size}
        try:
            found = _wraps(trial, sizes, configuration)
        except (RunFailed, Unsupported) as failure:
            if size == largest[dim]:
                yield Remark("overflow", "inconclusive", f"with {_in_words(sizes)}: {failure}")
            continue
        if found:
            yield _at_smallest(trial, sizes, configuration, found)
            return


def _wraps(trial: Trial, sizes: Sizes, configuration: int) -> Finding | None:
    with launching(Launches(configuration, check_overflow=True)) as request:
        try:
            trial.run_in_outline(sizes)
        except (RunFailed, Unsupported):
            if not request.faults:
                raise
    if not request.launched:
        raise Unsupported("no kernel was launched")
    return next(iter(request.faults.values()), None)


def _at_smallest(trial: Trial, sizes: Sizes, configuration: int, found: Finding) -> Finding:
    """Shrink the dims in turn, the largest first. Each size that is named was seen to wrap."""
    smallest = dict(sizes)

    def wraps_at(dim: str, size: int) -> bool:
        nonlocal found
        try:
            if wrap := _wraps(trial, {**smallest, dim: size}, configuration):
                smallest[dim], found = size, wrap
        except (RunFailed, Unsupported):
            return False
        return wrap is not None

    for dim in sorted(sizes, key=lambda dim: -sizes[dim]):
        below = range(trial.problem.extents[dim].start, sizes[dim])
        bisect_left(below, True, key=lambda size, dim=dim: wraps_at(dim, size))  # type: ignore[misc]
    return replace(found, message=f"with {_in_words(smallest)}, {found.message}")


def _in_words(sizes: Sizes) -> str:
    return ", ".join(f"{dim}={size}" for dim, size in sizes.items())
