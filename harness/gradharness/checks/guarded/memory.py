"""`memory`: no result depends on memory that nobody wrote, and no kernel strays or has a race."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gradharness.checks.variants.autotuning import described, other_numbers
from gradharness.core.findings import finding, introduced
from gradharness.core.results import Finding, Remark, Report
from gradharness.core.source_lines import Site
from gradharness.hooking.allocations import Allocations, allocating
from gradharness.hooking.launches import Launches, Unwritten, launching
from gradharness.oracle.comparison import all_finite, identical, same_shapes, within
from gradharness.oracle.rounding import Values
from gradharness.oracle.thresholds import gross_rtol
from gradharness.run.observe import Observation, RunFailed
from gradharness.run.trial import Trial

_NOTHING_TO_CHECK = "f launches no kernel of its own, and allocates no memory without writing it"


def memory(trial: Trial) -> Iterator[Report]:
    recorder = trial.recorder
    if not recorder.kernels:
        trial.require_finished()
        if trial.policy.quick and not (recorder.rule_sites or recorder.compiled_rules):
            yield Remark("memory", "not_applicable", "no hand-written rule or kernel ran")
            return
    uses = [("", trial, 0), *((label, use, 0) for label, use in trial.partial_uses.items())]
    uses += [(f"with {described(trial, n)},", trial, n) for n in other_numbers(trial)]
    applies, failure = bool(recorder.kernels), None
    for label, use, configuration in uses:
        run = _Run.of(use, configuration)
        applies |= bool(run.allocations.sites)
        failure = failure or (run.failure if use is trial and not configuration else None)
        if faults := [*run.launches.faults.values(), *_unwritten(run)]:
            yield from (introduced(label, found) if label else found for found in faults)
            return
    trial.require_finished()  # Silence means nothing if the run stopped early.
    if failure:
        yield Remark("memory", "not_applicable", f"with its memory watched, f raises {failure}")
    elif not applies:
        yield Remark("memory", "not_applicable", _NOTHING_TO_CHECK)


@dataclass(frozen=True)
class _Run:
    """Both passes, with each kernel's accesses checked and all new memory filled."""

    trial: Trial
    launches: Launches
    allocations: Allocations
    results: Values
    failure: RunFailed | None

    @staticmethod
    def of(
        trial: Trial,
        configuration: int,
        poisoned: Collection[Site] | None = None,
        fill: Collection[Unwritten] = (),
    ) -> "_Run":
        launches = Launches(configuration, check_memory=True, fill=fill)
        allocations = Allocations(poisoned)
        try:
            with launching(launches), allocating(allocations), trial.backend.filling_new_memory():
                return _Run(trial, launches, allocations, _results(trial.run()), None)
        except RunFailed as failure:
            return _Run(trial, launches, allocations, {}, failure)

    def again(self, poisoned: Collection[Site], fill: Collection[Unwritten] = ()) -> "_Run":
        return _Run.of(self.trial, self.launches.configuration, poisoned, fill)

    def differs_from(self, other: Values) -> str | None:
        """Return a result that differs by more than the order of atomic additions explains."""
        if not same_shapes(self.results, other):
            return "whether f runs"
        for name in other:
            pair = {name: self.results[name]}, {name: other[name]}
            if not (identical(*pair) or within(*pair, gross_rtol(self.trial.epsilon))):
                return name
        return None


def _results(run: Observation) -> Values:
    gradients = {f"the gradient of {path}": g.value for path, g in run.gradients.items()}
    return {f"the value of {y.path}": y.value for y in run.outputs} | gradients


def _unwritten(run: _Run) -> Iterator[Finding]:
    """Yield the line to blame, if poison in new memory gives other results than numbers do."""
    sites, first = list(run.allocations.sites), run.trial.outcome
    if not sites or not isinstance(first, Observation):
        return
    unharmed = all_finite(run.results) and not run.differs_from(_results(first))
    if unharmed and not run.launches.unwritten:
        return
    clean = run.again(()).results
    if not (result := run.differs_from(clean)) or run.again(()).differs_from(clean):
        return  # If f differs from itself, `repeatable` says so.

    def harms(count: int) -> bool:
        return bool(run.again(sites[:count]).differs_from(clean))

    site = sites[bisect_left(range(1, len(sites)), True, key=harms)]
    alone = run.again([site])
    in_kernels = list(filter(None, (_kernel_at_fault(alone, reads=r) for r in (False, True))))
    for found in in_kernels:
        allocation = f"It was allocated at {Path(site.file).name}:{site.line}"
        yield replace(found, message=f"{found.message}, and {result} depends on that. {allocation}")
    if not in_kernels:
        message = f"{result} depends on memory that this line allocates and nobody writes"
        yield finding("memory", run.allocations.sites[site] or "backward", message, site)


def _kernel_at_fault(run: _Run, *, reads: bool) -> Finding | None:
    """Return the first kernel to read poison that matters, or the first to leave it in place."""
    suspects = [suspect for suspect in run.launches.unwritten if suspect.reads == reads]

    def matter(count: int) -> bool:
        filled = run.again(run.allocations.poisoned or (), suspects[:count])
        return bool(filled.differs_from(run.results))

    count = bisect_left(range(1, len(suspects) + 1), True, key=matter)
    return run.launches.unwritten[suspects[count]] if count < len(suspects) else None
