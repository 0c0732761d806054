"""Merging the runs of several shards or machines into one."""

from collections.abc import Sequence
from dataclasses import replace

from gradharness.core.results import NOWHERE, Environment, Result, Run, Shard
from gradharness.report.verdict import item_name, severity


def merge(runs: Sequence[Run]) -> Run:
    """Merge runs. Those with equal environments are one machine, whose worst results are kept."""
    machines: list[Environment] = []
    kept: dict[tuple[str, str, str, int], Result] = {}
    notices = [
        f"run {number}: {notice}" if len(runs) > 1 else notice
        for number, run in enumerate(runs, 1)
        for notice in run.notices
    ]
    for run in runs:
        numbers = [
            _machine_number(machines, machine) for machine in run.machines or [run.environment]
        ]
        for found in run.results:
            result = replace(found, machine=numbers[found.machine])
            key = (result.id, item_name(result), result.device, result.machine)
            other = kept.setdefault(key, result)
            kept[key] = min(other, result, key=severity)
            if other.outcome != result.outcome:
                notices.append(
                    f"{item_name(result)} on {result.device} was {other.outcome} in one run and "
                    f"{result.outcome} in another; shown as {kept[key].outcome}"
                )
    ran = {key[:2] for key, result in kept.items() if result.outcome != "skipped"}
    shards = list(dict.fromkeys(shard for run in runs for shard in run.shards))
    return Run(
        environment=machines[0],
        machines=machines if len(machines) > 1 else [],
        # Drop a skip for want of the backend if another machine ran that item.
        results=[r for key, r in kept.items() if r.device != NOWHERE or key[:2] not in ran],
        cases={name: case for run in runs for name, case in run.cases.items()},
        complete=all(run.complete for run in runs),
        shards=shards,
        missing_shards=_missing(shards),
        problems=list(dict.fromkeys(problem for run in runs for problem in run.problems)),
        notices=list(dict.fromkeys(notices)),
    )


def _missing(shards: Sequence[Shard]) -> list[Shard]:
    firsts = dict.fromkeys(replace(shard, part=1) for shard in shards)
    wanted = (replace(first, part=k) for first in firsts for k in range(1, first.parts + 1))
    return [shard for shard in wanted if shard not in shards]


def _machine_number(machines: list[Environment], environment: Environment) -> int:
    """Return the index of an environment in `machines`, adding it if it is new."""
    for number, machine in enumerate(machines):
        if replace(environment, started=machine.started) == machine:
            return number
    machines.append(environment)
    return len(machines) - 1
