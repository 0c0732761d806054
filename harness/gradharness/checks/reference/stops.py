"""Gradients that f stops: which stops change the gradient, and whether that is meant.

Autodiff takes a stopped value for a constant. So do finite differences that hold it fixed, and with
those everything else can still be verified in full.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from gradharness.backends.inspection import Stop
from gradharness.checks.reference.choice import Reference
from gradharness.core.errors import Unsupported
from gradharness.core.findings import finding
from gradharness.core.results import Remark, Report
from gradharness.oracle.comparison import relative_distance, same_shapes
from gradharness.oracle.thresholds import FLOAT32, STOPS_EXPLAIN, WIDENED_RTOL, gross_rtol
from gradharness.run.observe import RunFailed, values
from gradharness.run.trial import in_float64


@dataclass(frozen=True)
class HeldStops:
    reference: Reference  # whose differences hold them
    changing: Sequence[Stop] = ()  # those that are known to change the gradient

    def reports(self) -> Iterator[Report]:
        """Yield a finding for each stop that is not known to be meant, and a note for the rest."""
        trial = self.reference.trial
        subject, allowed = trial.problem.subject, _allowance(self.reference)
        stray = [stop for stop in self.changing if not stop.documented]
        for stop in self.changing:
            if stop.documented or len(stray) <= allowed:
                at = f" at {stop.site.file}:{stop.site.line}" if stop.site else ""
                yield Remark("gradient", "note", f"what {stop.operation} stops{at} was held fixed")
                continue
            lines = f" ({len(stray)} lines in all, {allowed:.0f} allowed)" if allowed else ""
            message = (
                f"{stop.operation} stops a part of the gradient here{lines}: finite differences "
                "agree only when they hold this value fixed\n"
                f"if that is meant, allow stop_gradient: {len(stray)}, or any"
            )
            site = stop.site or subject.site
            yield finding("gradient", "backward", message, site, culprit=stop.operation)


def _allowance(reference: Reference) -> float:
    """Return how many lines may stop the gradient. In the user's own reference, all are meant."""
    trial = reference.trial
    return trial.policy.stop_gradients if reference.function is trial.problem.subject else math.inf


def hold_stops(reference: Reference, moving: Collection[str]) -> HeldStops:
    trial = reference.trial
    if trial.policy.forward_only and trial.policy.stop_gradients == math.inf:
        with suppress(RunFailed, Unsupported):  # With no gradient, none can be told from the rest.
            stops = trial.stops_in(reference.function, reference.leaves)
            return HeldStops(
                replace(reference, held=trial.holding(reference.function, reference.leaves, stops))
            )
    usable = moving and trial.has_elements and trial.gradients_fit(trial.observation)
    if usable and same_shapes(reference.outputs, trial.outputs):
        with suppress(RunFailed, Unsupported):
            if stops := trial.stops_in(reference.function, reference.leaves):
                return _among(stops, reference, moving)
    return HeldStops(reference)


def _among(stops: Sequence[Stop], reference: Reference, moving: Collection[str]) -> HeldStops:
    trial, run = reference.trial, reference.trial.observation
    wide = in_float64(reference.leaves)
    gradients = values((trial.float64_run(reference.function, run) if wide else run).gradients)
    same_value = gross_rtol(FLOAT32 if wide else trial.epsilon)
    agreement = WIDENED_RTOL if wide else same_value

    @cache
    def holding(held: frozenset[Stop]) -> Reference:
        if not held:
            return reference
        function = trial.holding(reference.function, reference.leaves, held)
        outputs = trial.evaluate(function, reference.leaves)
        if relative_distance(outputs, reference.outputs) > same_value:
            raise Unsupported("f changes a tensor through a detached view of it")
        return replace(reference, held=function, outputs=outputs)

    @cache
    def error(held: frozenset[Stop]) -> float:
        return holding(held).differences(moving).relative_error(run.cotangents, gradients)

    def needed(held: frozenset[Stop], suspects: Sequence[Stop], limit: float) -> frozenset[Stop]:
        """Release as many of the suspects as leaves the error under the limit, by halves."""
        if error(rest := held.difference(suspects)) <= limit:
            return rest
        if len(suspects) == 1:
            return held
        half = len(suspects) // 2
        return needed(needed(held, suspects[:half], limit), suspects[half:], limit)

    every, none, allowed = frozenset(stops), frozenset[Stop](), _allowance(reference)
    documented = frozenset(stop for stop in stops if stop.documented)
    meant = every if allowed == math.inf else documented
    if error(none) <= agreement:  # f may even make up for a stop, as an implicit layer does.
        return HeldStops(holding(meant if error(meant) <= agreement else none))
    if error(every) > error(none) / STOPS_EXPLAIN:  # Something else is wrong.
        return HeldStops(holding(every if allowed else documented))
    if allowed == math.inf and not documented:
        return HeldStops(holding(every))
    changing = needed(every, stops, max(4 * error(every), agreement))
    return HeldStops(holding(changing | meant), [stop for stop in stops if stop in changing])
