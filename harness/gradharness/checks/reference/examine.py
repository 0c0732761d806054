"""Judging the gradient at one point, for each kind of cotangent.

Finite differences verify a float64 gradient: the subject's own if it has one, else the reference's.
The gradient that the user really gets is then compared with that one, element by element. With
neither, it is put to the finite differences itself.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from gradharness.checks.errors import as_finding
from gradharness.checks.reference.choice import GIVE_A_REFERENCE, Reference, choose_reference
from gradharness.checks.reference.compare import (
    LEAVES_NAMED,
    compare_gradients,
    digits_lost,
    listed,
)
from gradharness.checks.reference.diagnosis import gradient_findings, slope_finding
from gradharness.checks.reference.finite_differences import FiniteDifferences
from gradharness.checks.reference.narrow_rules import faults_under_rounding
from gradharness.checks.reference.nearby_points import another_example
from gradharness.checks.reference.precision import (
    Precision,
    rule_ignores_float64,
    verify_in_own_precision,
)
from gradharness.core.errors import Unsupported
from gradharness.core.results import Finding
from gradharness.oracle import thresholds
from gradharness.oracle.comparison import (
    Comparison,
    Mismatch,
    Standard,
    agree,
    all_finite,
    same_shapes,
)
from gradharness.oracle.coordinates import within_domain
from gradharness.oracle.rounding import Values
from gradharness.oracle.survey import is_cheap, survey
from gradharness.oracle.thresholds import FLOAT64, FLOAT64_RTOL, TF32, Tolerance, rounding_rtol
from gradharness.oracle.verify import Verdict
from gradharness.run.cotangents import CONSTANT, CotangentKind
from gradharness.run.observe import Observation, RunFailed, values
from gradharness.run.problem import Function
from gradharness.run.trial import in_float64

MISSHAPEN = "a gradient does not have its input's shape"
_NOT_FINITE = "the value of f is not finite"
_FEW_OUTPUTS = 4
_WORTH_A_NOTE = 1e-5  # a resolution coarser than this


class Doubt(NamedTuple):
    """Why there is no answer. Unless the cause is "final", a nearby point may give one."""

    message: str
    cause: Literal["kink", "jump", "coarse", "final"] = "final"


@dataclass(frozen=True)
class Examination:
    precision: Precision
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    doubt: Doubt | None = None
    verified: Collection[str] = ()  # the leaves that are right, beside a finding or a doubt


def examine(reference: Reference, moving: Collection[str]) -> Examination:
    """Judge the gradients of the `moving` leaves."""
    trial = reference.trial
    nothing = Examination(Precision.declared(trial))
    if not (moving and trial.has_elements and trial.gradients_fit(trial.observation)):
        return nothing
    if not any(np.isfinite(output.value).any() for output in trial.inexact_outputs):
        return replace(nothing, doubt=Doubt(_NOT_FINITE))
    if not same_shapes(reference.outputs, trial.outputs):
        return replace(nothing, doubt=Doubt("the reference returns other shapes than f"))
    examiner = _Examiner(reference, moving)
    return replace(examiner.with_every_cotangent(), precision=examiner.precision)


class _Examiner:
    """One examination. `precision` is replaced by a coarser one as the probes find evidence."""

    def __init__(self, reference: Reference, moving: Collection[str]) -> None:
        self.reference, self.trial = reference, reference.trial
        self.subject = self.trial.problem.subject
        self.differences = reference.differences(moving)
        self.precision = Precision.declared(self.trial)
        self._rounding = 0.0  # what rounding may do to a gradient, going by the first

    def with_every_cotangent(self) -> Examination:
        trial, first_run = self.trial, self.trial.observation
        skips = trial.policy.quick and self._looks_right(first_run)
        first = self._result() if skips else self._judge(first_run)
        if first.findings or (first.doubt and first.doubt.cause != "coarse"):
            return first
        for kind in trial.cotangent_kinds:
            try:
                run = trial.run_with(kind)
            except RunFailed as failure:
                return self._only_for(kind, [as_finding("gradient", failure, trial)])
            if not trial.gradients_fit(run):
                return self._only_for(kind, [trial.finding("gradient", "backward", MISSHAPEN)])
            if self._looks_right(run):
                continue
            if (further := self._judge(run)).findings:
                return self._only_for(kind, further.findings)
            # A doubt counts only for the cotangent that a summed loss sends back.
            if kind == CONSTANT and further.doubt and further.doubt.cause == "final":
                first = replace(further, doubt=Doubt(f"for {kind.name}, {further.doubt.message}"))
        return first

    def _result(
        self,
        findings: Sequence[Finding] = (),
        notes: Sequence[str] = (),
        doubt: Doubt | None = None,
        verified: Collection[str] = (),
    ) -> Examination:
        return Examination(self.precision, findings, notes, doubt, verified)

    def _right(self, verdict: Verdict, notes: Sequence[str]) -> Examination:
        """Conclude that nothing is wrong, which is a pass only if every leaf was resolved."""
        if not (small := verdict.unresolved):
            return self._result(notes=notes)
        message = f"finite differences do not resolve the gradient of {listed(small)}"
        if cause := self._why_coarse(verdict):
            message = f"{cause}, so {message}; {GIVE_A_REFERENCE}"
        else:
            message += ", which is too small beside the value of f: check that part of f alone"
        verified = self.differences.space.spans.keys() - set(small)
        return self._result(notes=notes, doubt=Doubt(message, "coarse"), verified=verified)

    def _only_for(self, kind: CotangentKind, found: Sequence[Finding]) -> Examination:
        preface = f"right for a random cotangent, but not for {kind.name}"
        return self._result([replace(one, message=f"{preface}:\n{one.message}") for one in found])

    def _looks_right(self, run: Observation) -> bool:
        # In 16 bits a rule's fault could hide in the rounding, so there it is examined in full.
        hides = self._rounding > thresholds.WIDEST_ERROR_BAR and self.trial.ran_rules
        rounding = 0.0 if hides else self._rounding
        return self.differences.looks_right(run.cotangents, values(run.gradients), rounding)

    def _verify(
        self,
        differences: FiniteDifferences,
        run: Observation,
        gradients: Values,
        rtol: float,
        *,
        rounded: bool = False,
    ) -> Verdict | None:
        cotangents = run.cotangents
        verdict = verify_in_own_precision(differences, cotangents, gradients, rtol, rounded=rounded)
        self.precision = self.precision.coarsened(rounding=differences.rounding)
        return verdict

    def _judge(self, run: Observation) -> Examination:
        """Judge the gradient of one run."""
        differences = self.differences
        if not differences.f.y.size:
            return self._result(doubt=Doubt(_NOT_FINITE))
        rtol = FLOAT64_RTOL if self.trial.epsilon == FLOAT64 else thresholds.WIDENED_RTOL
        for function, gradients in self._float64_gradients(run):
            verdict = self._verify(differences, run, gradients, rtol)
            if verdict and verdict.answer == "right":
                if result := self._against_verified(run, function, gradients, verdict):
                    return result
            elif function is self.subject and not (
                verdict and rule_ignores_float64(differences, run, gradients, verdict)
            ):
                return self._from_verdict(differences, run, verdict)
        return self._against_differences(differences, run)

    @property
    def _reference_goes_first(self) -> bool:
        """Whether to try the reference first, to avoid compiling the subject for float64."""
        return self.trial.policy.prefer_staged and not self.trial.is_float64

    def _float64_gradients(self, run: Observation) -> Iterator[tuple[Function, Values]]:
        trial, reference = self.trial, self.reference
        if not in_float64(reference.leaves):
            return
        functions = list(dict.fromkeys([self.subject, reference.function]))
        for function in reversed(functions) if self._reference_goes_first else functions:
            try:
                wide = trial.float64_run(function, run)
            except (RunFailed, Unsupported):
                continue
            gradients = values(wide.gradients)
            if not trial.gradients_fit(wide) or _is_less_finite(gradients, values(run.gradients)):
                continue
            if function is reference.function or trial.is_exact_in_float64:
                yield function, gradients

    def _against_verified(
        self, run: Observation, function: Function, verified: Values, verdict: Verdict
    ) -> Examination | None:
        """Compare the user's gradient with the verified float64 one of `function`.

        Return None to have the caller try again with the subject's own float64 gradient.
        """
        trial, notes, is_own = self.trial, self._notes(run, verdict), function is self.subject
        if is_own and trial.is_float64:
            return self._right(verdict, notes)
        if self.reference.comparison is None:
            return self._with_other_random_numbers(run, notes)
        found, right = self._comparable(values(run.gradients), verified)
        if is_own and trial.drew_other_numbers(self.reference.outputs, (found, right)):
            return self._with_other_random_numbers(run, notes)
        compare = partial(
            compare_gradients, trial, self.precision, found, right, run.cotangents, function
        )
        comparison = compare("verified", self.reference.comparison)
        if comparison.mismatches and self._coarser_forward_elsewhere:
            comparison = compare("verified", self._coarser_forward_elsewhere)
        if comparison.mismatches:
            if not is_own and self._reference_goes_first and trial.is_exact_in_float64:
                return None
            wrong, source = comparison.mismatches, "the verified float64 gradient is"
            others = found.keys() - {m.path for m in wrong} - set(verdict.unresolved)
            return self._result(
                gradient_findings(self.differences, run, wrong, source), verified=others
            )

        if comparison.tied:
            notes.append("rounding makes a tie in this dtype; the gradient is right in float64")
        elif run is trial.observation:
            if faults := faults_under_rounding(trial, found, right, function):
                return self._result(faults)
            error = self.differences.distance(found, right)
            self._rounding = thresholds.BIAS_MARGIN * error
            if self._is_narrow_only_backward(error):
                lost = f"a cast to 16 bits spares the value, and moves the gradient by {error:.1%}"
                if error > rounding_rtol(self.precision.casts):
                    advice = "save what the backward pass needs in float32, or give a `tolerance`"
                    return self._result(doubt=Doubt(f"{lost}: {advice}"))
                notes.append(lost)
        self.precision = self.precision.coarsened(backward=comparison.epsilon)
        if verdict.gap.size * thresholds.WIDEST_ERROR_BAR > verdict.gap.error_bar:  # f is not flat.
            if comparison.digits_lost:
                return self._result(notes=notes, doubt=Doubt(digits_lost("gradient", comparison)))
            if comparison.excused > thresholds.ILL_CONDITIONED:
                moved = (
                    f"rounding alone moves the gradient by {comparison.excused:.0%} in this dtype"
                )
                if not is_own:
                    return self._result(doubt=Doubt(f"{moved}: check f in a wider dtype"))
                notes.append(f"{moved}; it is right in float64")
        return self._right(verdict, notes)

    def _is_narrow_only_backward(self, error: float) -> bool:
        """Return whether casts cost the gradient its digits and spare the value, at two inputs.

        A rule that saves an array in 16 bits does that, and the casts then excuse too much.
        """
        trial = self.trial
        if not (trial.ran_rules and self.precision.casts >= TF32 and error > TF32 / 16):
            return False

        def is_sharp(reference: Reference) -> bool:
            standard = Standard(trial.epsilon, Tolerance())
            return agree(reference.trial.outputs, reference.outputs, standard)

        if trial.policy.tolerance != Tolerance() or not is_sharp(self.reference):
            return False
        return is_sharp(choose_reference(another_example(self.reference, 1)))

    def _comparable(self, own: Values, verified: Values) -> tuple[Values, Values]:
        """Return both gradients by the free elements, without those that `finite` judges."""
        found, right = {}, {}
        for leaf in self.differences.space.moving:
            pair = [within_domain(leaf, gradients[leaf.path]) for gradients in (own, verified)]
            if not (finite := np.isfinite(pair[0])).all():
                pair = [np.where(finite, gradient, 0) for gradient in pair]
            found[leaf.path], right[leaf.path] = pair
        return found, right

    @cached_property
    def _coarser_forward_elsewhere(self) -> Comparison | None:
        """The outputs' comparison at another input, if it shows 16 bits where this one did not.

        A loss that is worked out in 16 bits, as under autocast, can come out right by chance.
        """
        here = self.reference.comparison
        if not here or sum(output.size for output in self.trial.outputs.values()) > _FEW_OUTPUTS:
            return None
        there = choose_reference(another_example(self.reference, 1)).comparison
        return there if there and there.epsilon >= TF32 > here.epsilon else None

    def _with_other_random_numbers(self, run: Observation, notes: list[str]) -> Examination:
        """Judge a gradient in its own dtype, since the float64 run drew another mask."""
        trial, moving = self.trial, self.differences.space.spans
        only_there = [
            *notes,
            "f draws other random numbers in float64, where alone it was verified",
        ]
        if not (trial.ran_rules or is_cheap(self.differences.scale)):
            return self._result(notes=only_there)  # A model's few digits would resolve nothing.
        if self.reference.held:
            return self._result(notes=only_there)  # Its stopped values are those of the other draw.
        narrow = FiniteDifferences(trial, self.subject, trial.problem.leaves, trial.outputs, moving)
        narrow.by_leaf = False
        alone = self._against_differences(narrow, run)
        return self._result(alone.findings, only_there if alone.doubt else notes)

    def _against_differences(self, differences: FiniteDifferences, run: Observation) -> Examination:
        """Put the user's gradient itself to finite differences, with room for its rounding."""
        forward = self.reference.comparison
        seen = forward.epsilon if forward and not forward.mismatches else 0.0
        epsilon = max(seen, self.trial.epsilon)
        rounded = epsilon > FLOAT64
        rtol = max(rounding_rtol(epsilon), thresholds.NO_FLOAT64_RTOL) if rounded else FLOAT64_RTOL
        verdict = self._verify(differences, run, values(run.gradients), rtol, rounded=rounded)
        return self._from_verdict(differences, run, verdict)

    def _from_verdict(
        self, differences: FiniteDifferences, run: Observation, verdict: Verdict | None
    ) -> Examination:
        if verdict is None:
            return self._result(doubt=Doubt("no element of the gradient is finite"))
        if verdict.answer == "right":
            return self._right(verdict, self._notes(run, verdict))
        if verdict.answer == "kink":
            return self._result(doubt=Doubt("f has a kink at the input", "kink"))
        if verdict.answer == "unsure":
            if cause := self._why_coarse(verdict):
                resolved = (
                    f"finite differences resolve only {verdict.resolution:.0e} of the gradient"
                )
                message = f"{cause}, so {resolved}; {GIVE_A_REFERENCE}"
                return self._result(doubt=Doubt(message, "coarse"))
            message = "finite differences do not settle: f jumps, ends or is too noisy at the input"
            return self._result(doubt=Doubt(message, "jump"))
        return self._wrong_leaves(differences, run, verdict)

    def _wrong_leaves(
        self, differences: FiniteDifferences, run: Observation, verdict: Verdict
    ) -> Examination:
        """Describe the verdict's leaf, and go on with the others until the rest is right."""
        wrong: list[Mismatch] = []
        # In a model one fault makes most leaves wrong, and its culprit says more than they do.
        rest, is_model = differences, self.trial.is_model
        most = LEAVES_NAMED if is_cheap(differences.scale) and not is_model else 1
        while verdict.answer == "wrong" and len(wrong) < most:
            brief = self.trial.policy.quick or is_model or bool(wrong)
            if not (mismatch := survey(verdict, rest.space, rest.scale, brief=brief)):
                break
            wrong.append(mismatch)
            if not (rest := rest.without(mismatch.path)).scale.any():
                break
            if is_model and rest.is_plainly_wrong(verdict.claim):
                found = gradient_findings(self.differences, run, wrong, "finite differences give")
                return self._result(
                    [
                        *found,
                        self.trial.finding("gradient", "backward", "other leaves are wrong too"),
                    ]
                )
            verdict = rest.verify_claim(verdict.claim)
        if not wrong:
            return self._result([slope_finding(self.differences, run, verdict)])
        found = gradient_findings(self.differences, run, wrong, "finite differences give")
        others = {path for path, span in rest.space.spans.items() if rest.scale[span].any()}
        if others and verdict.answer == "wrong":
            found.append(self._also_wrong(rest, verdict, is_last=len(others) == 1))
        right = verdict.answer == "right"
        return self._result(found, verified=others.difference(verdict.unresolved) if right else ())

    def _also_wrong(self, rest: FiniteDifferences, verdict: Verdict, *, is_last: bool) -> Finding:
        """Return a finding with no leaf if it may stand for several, so that none hides another."""
        path = rest.space.element(verdict.coordinate or int(verdict.direction.argmax()))[0].path
        message = f"also wrong: {path}" + ("" if is_last else ", and perhaps others")
        return self.trial.finding("gradient", "backward", message, leaf=path if is_last else None)

    def _notes(self, run: Observation, verdict: Verdict) -> list[str]:
        notes = []
        if not (all_finite(values(run.outputs)) and all_finite(values(run.gradients))):
            notes.append("only the finite elements were checked")
        if (cause := self._why_coarse(verdict)) or _WORTH_A_NOTE < verdict.resolution < 1:
            resolved = f"finite differences resolve {verdict.resolution:.0e} of the gradient"
            notes.append(f"{cause}, so {resolved}" if cause else resolved)
        return notes

    def _why_coarse(self, verdict: Verdict) -> str | None:
        if verdict.claim.f.is_float64:
            return None
        return self.reference.caveat or "f rounds to a narrower dtype inside, or moves in steps"


def _is_less_finite(gradients: Values, than: Values) -> bool:
    suspects = [path for path, gradient in gradients.items() if not np.isfinite(gradient).all()]
    return any((np.isfinite(than[path]) & ~np.isfinite(gradients[path])).any() for path in suspects)
