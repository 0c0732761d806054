"""`mutation`: no pass writes to an input or a cotangent, nor the backward pass to an output."""

from collections.abc import Iterator
from itertools import filterfalse

from gradharness.checks.guarded.opt_in_runs import opt_in_runs
from gradharness.core.findings import finding, introduced
from gradharness.core.results import Finding, Remark, Report
from gradharness.hooking.write_detection import Role
from gradharness.run.observe import Observation
from gradharness.run.trial import Trial

_IN_WORDS: dict[Role, str] = {
    "input": "the input {}",
    "cotangent": "the cotangent of {}",
    "output": "{}, which the forward pass returned",
}


def mutation(trial: Trial) -> Iterator[Report]:
    if not trial.backend.mutable:
        yield Remark("mutation", "not_applicable", f"{trial.backend.name} arrays cannot be changed")
        return
    yield from next(filter(None, _writes(trial)), [])


def _writes(trial: Trial) -> Iterator[list[Finding]]:
    # One cotangent can hide a write: multiplying a zero in place leaves it a zero.
    for _, run in trial.runs_by_cotangent():
        yield _writes_in(trial, run)
    for label, partial_use in trial.partial_uses.items():
        run = partial_use.run(writes=True)  # A guarded run does not look at the rules' cotangents.
        yield [introduced(label, found) for found in _writes_in(trial, run)]
    allowed = {write.path for write in trial.observation.overwritten}  # Else they were reported.
    allowed |= {f"cotangent({path})" for path in allowed}
    for label, watched in opt_in_runs(trial).items():
        yield [
            trial.finding("mutation", "forward", f"{label} f writes to {path}")
            for path in watched.overwritten
            if path not in allowed
        ]


def _writes_in(trial: Trial, run: Observation) -> list[Finding]:
    return list(_overwritten(trial, run)) or list(rule_writes_in(trial, run))


def _overwritten(trial: Trial, run: Observation) -> Iterator[Finding]:
    for write in filterfalse(trial.may_write, run.overwritten):
        message = f"the {write.phase} pass writes to {_IN_WORDS[write.role].format(write.path)}"
        leaf = write.path if write.role == "input" else None
        yield trial.finding("mutation", write.phase, message, leaf=leaf)


def rule_writes_in(trial: Trial, run: Observation) -> Iterator[Finding]:
    for write in () if "cotangent" in trial.policy.writes else dict.fromkeys(run.rule_writes):
        message = f"{write.rule} writes to its cotangent, which other operations may share"
        yield finding("mutation", "backward", message, write.site or trial.problem.subject.site)
