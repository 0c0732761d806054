"""Another way of running the subject must give what the plain way gives."""

from collections.abc import Iterator

from gradharness.checks.shared.agreement import (
    compare_gradients,
    compare_outputs,
    findings,
    hides_masks,
    is_random,
)
from gradharness.checks.shared.runs import identical, same_shapes, values
from gradharness.core.names import CheckName
from gradharness.core.results import Finding, Remark
from gradharness.oracle.comparison import within
from gradharness.oracle.rounding import Values
from gradharness.oracle.rounds import SHARP
from gradharness.run.observe import Observation
from gradharness.run.trial import Trial


def departures(
    trial: Trial,
    check: CheckName,
    plain: Observation,
    outputs: Values,
    gradients: Values,
    how: str,
    plainly: str,
) -> Iterator[Finding | Remark]:
    """The message reads "{how} the gradient of x is 1, but {plainly} it is 2"."""
    exact, source = trial.problem.reference, f"{plainly} it is"
    right_outputs, right = values(plain.outputs), values(plain.gradients)
    if identical(outputs, right_outputs) and identical(gradients, right):
        return
    other_numbers = Remark(check, "not_applicable", f"{how} f draws other random numbers")
    alike = same_shapes(outputs, right_outputs)
    forward = compare_outputs(trial, outputs, right_outputs) if alike else None
    if (forward is None or forward.mismatches) and is_random(trial):
        yield other_numbers
    elif forward is None:
        yield trial.finding(check, "forward", f"{how} the outputs have other shapes")
    elif not same_shapes(gradients, right):
        yield trial.finding(check, "backward", f"{how} the gradients have other shapes")
    elif forward.mismatches:
        what = f"{how} the value of"
        yield from findings(trial, check, "forward", forward.mismatches, what, source)
    elif not within(gradients, right, SHARP):  # No run is held to more than the reference is.
        seeds = plain.cotangents
        wrong = compare_gradients(trial, gradients, right, seeds, exact, forward).mismatches
        if wrong and hides_masks(trial) and is_random(trial):
            yield other_numbers
        else:
            yield from findings(trial, check, "backward", wrong, f"{how} the gradient of", source)
