"""One problem, run once under the guards: what every check is handed."""

from dataclasses import dataclass, field
from typing import Any, Self

from gradharness.backends.protocol import Backend
from gradharness.core.findings import finding
from gradharness.core.names import CheckName, Phase
from gradharness.core.results import Finding
from gradharness.hooking.recorder import Recorder
from gradharness.run import cotangents
from gradharness.run.observe import CotangentMaker, Observation, RunFailed, observe
from gradharness.run.problem import Problem


@dataclass(frozen=True)
class Trial:
    problem: Problem
    recorder: Recorder
    outcome: Observation | RunFailed
    memo: dict[Any, Any] = field(default_factory=dict)  # work that several checks share

    @classmethod
    def of(cls, problem: Problem, make: CotangentMaker | None = None) -> Self:
        subject, policy, recorder = problem.subject, problem.policy, Recorder()
        try:
            observation = observe(
                subject,
                problem.leaves,
                make or cotangents.signed(policy.seed),
                policy.seed,
                recorder=recorder,
                run_as=subject.staged if policy.drawn else subject,
            )
        except RunFailed as failure:
            return cls(problem, recorder, failure)
        return cls(problem, recorder, observation)

    @property
    def backend(self) -> Backend:
        return self.problem.subject.backend

    @property
    def observation(self) -> Observation:
        """Raises the run's failure if it did not finish, which skips the check that asks."""
        if isinstance(self.outcome, RunFailed):
            raise self.outcome
        return self.outcome

    def finding(self, check: CheckName, phase: Phase, message: str, **details: Any) -> Finding:
        """A finding against the function as a whole."""
        return finding(check, phase, message, self.problem.subject.site, **details)
