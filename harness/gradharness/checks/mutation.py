"""`mutation`: neither pass may write to an input or to the cotangent."""

from collections.abc import Iterator

from gradharness.checks.shared.blame import blame_rule
from gradharness.checks.shared.runs import every_run
from gradharness.results import Finding, Remark
from gradharness.trial import Trial


def mutation(trial: Trial) -> Iterator[Finding | Remark]:
    if not trial.backend.mutable:
        yield Remark("mutation", "not_applicable", f"{trial.backend.name} arrays cannot be changed")
        return
    # One cotangent can hide a write: multiplying a zero in place leaves it a zero.
    run = next((run for _, run in every_run(trial) if run.overwritten), trial.observation)
    for path, phase in run.overwritten.items():
        is_input = path in run.inputs
        what = f"the input {path}" if is_input else f"the cotangent of {path}"
        message = f"the {phase} pass writes to {what}"
        found = trial.finding("mutation", phase, message, leaf=path if is_input else None)
        yield blame_rule(trial, found) if phase == "backward" else found
