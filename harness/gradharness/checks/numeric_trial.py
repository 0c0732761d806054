"""A trial together with the facts that several numeric checks need."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from gradharness.checks.reference.choice import Reference, choose_reference
from gradharness.checks.reference.examine import Doubt, Examination, examine
from gradharness.checks.reference.kinks import fault_on_kink
from gradharness.checks.reference.nearby_points import (
    away_from_initial_values,
    dissimilar_example,
    nearby_leaves,
)
from gradharness.checks.reference.precision import Precision
from gradharness.checks.reference.reruns import rerun_findings
from gradharness.checks.reference.stops import HeldStops, hold_stops
from gradharness.core.errors import Unsupported
from gradharness.core.results import Finding
from gradharness.oracle.comparison import same_shapes
from gradharness.run.observe import RunFailed
from gradharness.run.trial import Trial


class NumericTrial(Trial):
    """Each property depends on the problem alone, so the order of the checks does not matter."""

    @cached_property
    def reference(self) -> Reference:
        return choose_reference(self)

    @cached_property
    def stops(self) -> HeldStops:
        """The reference for derivatives, which holds what f stops, and the stops that matter."""
        return hold_stops(self.reference, self._examined)

    @cached_property
    def precision(self) -> Precision:
        """The precision that f works in, as the examination of its gradient finds it."""
        with suppress(RunFailed, Unsupported):
            return self._examination.precision
        return Precision.declared(self)

    @cached_property
    def rerun_findings(self) -> Sequence[Finding]:
        """How a second run differs from the first. If it does, no variant can prove anything."""
        return rerun_findings(self, lambda: self.precision)

    @cached_property
    def second_example(self) -> Trial:
        return dissimilar_example(self.reference)

    @cached_property
    def nearby(self) -> Self | None:
        """The trial at a point just beside the input, free of its zeros and ties, if f has one."""

        def finite(trial: Trial) -> int:
            return sum(int(np.isfinite(output).sum()) for output in trial.outputs.values())

        for leaves in nearby_leaves(self.reference):
            try:
                other = self.at(leaves)
            except RunFailed:
                continue
            usable = finite(other) >= finite(self) and other.gradients_fit(other.observation)
            if usable and same_shapes(other.reference.outputs, other.outputs):
                return other
        return None

    @cached_property
    def gradient_verdict(self) -> Examination:
        """What finite differences say of the gradient: at the input, or else just beside it."""
        here = self._examination
        if not here.doubt or here.doubt.cause == "final" or self.policy.excuse_singular_points:
            return here
        if self.is_model and here.doubt.cause == "coarse":  # A second try would take as long.
            return here
        if self.nearby is None or (beside := self.nearby._examination).doubt:
            return here
        doubt, settled = here.doubt, Examination(here.precision)
        if beside.findings:
            where = "\n(just beside the input, where finite differences settle)"
            found = [replace(one, message=one.message + where) for one in beside.findings]
            return replace(settled, findings=found)
        if doubt.cause == "coarse":
            message = f"{doubt.message} (just beside the input the gradient is right)"
            return replace(here, doubt=Doubt(message, "coarse"), notes=())
        if doubt.cause == "kink" and (fault := fault_on_kink(self.reference, self._examined)):
            return replace(settled, findings=[fault])
        note = f"{doubt.message}; the gradient is right just beside it"
        return replace(settled, notes=[note, *beside.notes])

    @cached_property
    def findings_once_trained(self) -> Sequence[Finding]:
        """What is wrong once weights of ones and gates of zeros have moved. They hide a factor."""
        for leaves in away_from_initial_values(self.reference) if self.tries_rules else ():
            with suppress(RunFailed, Unsupported):
                if (found := self.at(leaves).gradient_verdict.findings) and not self.draws.implicit:
                    where = "\n(after moving the inputs that were all ones or zeros)"
                    return [replace(one, message=one.message + where) for one in found]
        return []

    @property
    def _examined(self) -> set[str]:
        """The leaves that finite differences verify: those whose gradient `expect` leaves out."""
        paths = () if self.policy.forward_only else (leaf.path for leaf in self.differentiated)
        return set(paths).difference(self.policy.expect.grad)

    @cached_property
    def _examination(self) -> Examination:
        return examine(self.stops.reference, self._examined)
