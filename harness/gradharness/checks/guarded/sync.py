"""The check that nothing makes the host wait for the device."""

from collections.abc import Iterator

from gradharness.core.results import Report
from gradharness.run.trial import Trial
from gradharness.run.waits import judge_waits


def sync(trial: Trial) -> Iterator[Report]:
    yield from judge_waits(trial.backend, trial.recorder, trial.problem.subject.site)
    trial.require_finished()  # Silence means nothing if the run stopped early.
