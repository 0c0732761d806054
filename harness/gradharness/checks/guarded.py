"""`scalar_index`, `host_read` and `transfer`: the guards' events against their allowances."""

from collections.abc import Iterator

from gradharness.checks.errors import raised
from gradharness.core.findings import unaudited
from gradharness.core.names import GuardName
from gradharness.core.results import Finding, Remark
from gradharness.run.allowances import judge
from gradharness.run.trial import Trial


def within_allowance(guard: GuardName, trial: Trial) -> Iterator[Finding | Remark]:
    if trial.backend.device == "cpu":
        yield Remark(guard, "not_applicable", "everything is on the host")
        return
    problem = trial.problem
    allowed = problem.policy.allow.get(guard, 0)
    yield from judge(trial.recorder.events, guard, allowed, problem.subject.site)
    _ = trial.observation  # Silence means nothing if the run stopped early.


def host_read(trial: Trial) -> Iterator[Finding | Remark]:
    yield from raised("host_read", trial)
    if trial.recorder.unaudited:
        yield unaudited(trial.recorder.unaudited)
    yield from within_allowance("host_read", trial)
