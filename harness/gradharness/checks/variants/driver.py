"""Running a variant and comparing it with the plain run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gradharness.checks.errors import as_finding
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.reference.compare import compare_gradients, compare_outputs, findings
from gradharness.core.errors import Unsupported
from gradharness.core.findings import introduced
from gradharness.core.names import OPT_IN, CheckName, Phase
from gradharness.core.results import Finding, Remark, Report
from gradharness.oracle.comparison import Mismatch, identical, same_shapes, within
from gradharness.oracle.rounding import Values, magnitude
from gradharness.oracle.thresholds import DIGITS_LOST, FLOAT64, FLOAT64_RTOL, VANISHING, gross_rtol
from gradharness.run.observe import Observation, RunFailed, values
from gradharness.run.trial import Trial


class Pair(NamedTuple):
    """The outputs and gradients of a variant, beside the plain run that they must match."""

    example: Trial  # the trial at whose inputs both ran
    plain: Observation
    outputs: Values
    gradients: Values

    @classmethod
    def of(cls, example: Trial, run: Observation, plain: Observation | None = None) -> Self:
        """Pair a run with `plain`, which by default is the example's first run."""
        plain = plain or example.observation
        return cls(example, plain, values(run.outputs), values(run.gradients))


def compare_runs(
    check: CheckName, trial: NumericTrial, variant: "Variant", pair: Pair
) -> Iterator[Report]:
    """Yield how a pair differs by more than rounding, or a remark if it cannot be compared."""
    example, plain, outputs, gradients = pair
    right_outputs, right = values(plain.outputs), values(plain.gradients)
    if identical(outputs, right_outputs) and identical(gradients, right):
        return
    label, source = variant.label, variant.source
    other_numbers = Remark(check, "note", f"{label} f draws other random numbers")
    if example.drew_other_numbers(outputs, (gradients, right), elsewhere=variant.elsewhere):
        yield other_numbers
        return
    forward = None
    if same_shapes(outputs, right_outputs):
        forward = compare_outputs(example, trial.precision, outputs, right_outputs)
    if forward and forward.mismatches and example.may_draw_otherwise(elsewhere=variant.elsewhere):
        yield other_numbers
    elif forward is None:
        yield trial.finding(check, "forward", f"{label} the outputs have other shapes")
    elif not same_shapes(gradients, right):
        yield trial.finding(check, "backward", f"{label} the gradients have other shapes")
    elif forward.mismatches:
        what = f"{label} the value of"
        yield from findings(trial, check, "forward", forward.mismatches, what, source)
    # The plain run is verified no further.
    elif example.epsilon > FLOAT64 or not within(gradients, right, FLOAT64_RTOL):
        exact = trial.problem.reference
        wrong = compare_gradients(
            example, trial.precision, gradients, right, plain.cotangents, exact, forward=forward
        ).mismatches
        if wrong and not _is_only_rounding(wrong, right, trial, variant):
            yield from findings(trial, check, "backward", wrong, f"{label} the gradient of", source)


def _is_only_rounding(
    wrong: Sequence[Mismatch], right: Values, trial: NumericTrial, variant: "Variant"
) -> bool:
    """Return whether a slight difference vanishes in float64, as that of another kernel does."""
    errors = {m.path: magnitude(m.found - m.right).max() for m in wrong}
    largest = max(magnitude(gradient).max(initial=0) for gradient in right.values())
    slight = max(errors.values()) <= max(DIGITS_LOST, 3 * gross_rtol(trial.epsilon)) * largest
    if not slight or not all(np.isfinite(m.found).all() for m in wrong) or trial.is_float64:
        return False
    with suppress(RunFailed, Unsupported):
        if trial.is_exact_in_float64 and (wide := variant.in_float64()) and (pairs := wide.run()):
            return all(
                magnitude(pair.gradients[path] - pair.plain.gradients[path].value).max()
                <= VANISHING * error
                for pair in pairs
                for path, error in errors.items()
            )
    return False


@dataclass(frozen=True)
class Variant:
    """Another way to run f. A finding reads "{label} the gradient of x is 1, but {source} 2"."""

    label: str  # "with f called twice in one graph,"
    source: str  # "in a single call it is"
    run: Callable[[], Sequence[Pair]]
    # The passes in which an exception is a finding. In the others, it excuses the variant.
    must_not_raise: tuple[Phase, ...] = ("forward", "backward")
    compare: Callable[[CheckName, NumericTrial, "Variant", Pair], Iterable[Report]] = compare_runs
    parts: Sequence["Variant"] = ()  # tried if this one does not pass, to narrow down the cause
    elsewhere: bool = False  # whether it runs on another device
    in_float64: Callable[[], "Variant | None"] = lambda: None  # the same, on widened inputs


def try_variants(
    check: CheckName, trial: NumericTrial, variants: Iterable[Variant], *, in_addition: bool
) -> Iterator[Report]:
    """Yield the findings of the first variant that fails, or else why one could not be compared."""
    compared, excuses = in_addition, []
    for variant in variants:
        reports = _try(check, trial, variant)
        compared |= not reports
        for part in variant.parts if reports else ():
            if narrower := _try(check, trial, part):
                reports = narrower
                break
            compared = True
        if found := [report for report in reports if isinstance(report, Finding)]:
            yield from _unless_unrepeatable(check, trial, found, in_addition)
            return
        excuses += [report.message for report in reports]
        if excuses and check in OPT_IN:  # The user asked for all of it.
            compared = False
            break
    if excuses:
        yield Remark(check, "note" if compared else "not_applicable", excuses[0])


def _try(check: CheckName, trial: NumericTrial, variant: Variant) -> list[Report]:
    label = variant.label
    try:
        pairs = variant.run()
    except Unsupported as limit:
        return [Remark(check, "note", f"{label} f cannot be run: {limit}")]
    except RunFailed as failure:
        if failure.phase not in variant.must_not_raise:
            return [Remark(check, "note", f"{label} f raises {str(failure).splitlines()[0]}")]
        found = as_finding(check, failure, trial)
        return [introduced(f"{label} the {failure.phase} pass raises", found)]
    differences = (list(variant.compare(check, trial, variant, pair)) for pair in pairs)
    return next(filter(None, differences), [])


def _unless_unrepeatable(
    check: CheckName, trial: NumericTrial, found: list[Finding], in_addition: bool
) -> list[Report]:
    """Return the findings, unless two plain runs differ too, which makes them meaningless.

    If nothing else would report that, and the check has verified nothing, they stand.
    """
    reported = "repeatable" not in trial.policy.skip
    if check != "repeatable" and (reported or in_addition) and trial.rerun_findings:
        excuse = Remark(check, "skipped", "two runs differ even when f is run in the same way")
        return [excuse if reported else replace(excuse, status="note")]
    return list(found)
