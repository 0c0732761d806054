"""Fuzz for a given time: run fuzz items with seed after seed, in a pool of processes."""

import itertools
import multiprocessing
import signal
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from gradharness.backends import get_backend
from gradharness.cases.loading import load_file
from gradharness.cases.schema.case import Case
from gradharness.core.errors import HarnessError, Unavailable
from gradharness.core.findings import error_result
from gradharness.core.names import BackendName
from gradharness.core.results import NOWHERE, Result
from gradharness.suite.fuzz.run_draw import blames_code
from gradharness.suite.items import Item, run_item
from gradharness.suite.settings import Settings
from gradharness.suite.worker_resources import take_share

_START_UP = 120.0  # seconds that loading the frameworks may add to a case's timeout
_TICK = 0.5  # seconds


@dataclass(frozen=True)
class Target:
    file: Path
    case: str
    backend: BackendName
    timeout: float


@dataclass(frozen=True)
class Round:
    """One run of a fuzz item."""

    target: Target
    settings: Settings


@dataclass(eq=False)
class _Worker:
    number: int
    process: BaseProcess
    pipe: Connection
    round: Round | None = None
    since: float = 0.0


def run_rounds(
    targets: Sequence[Target], settings: Settings, seconds: float, processes: int
) -> Generator[tuple[Round, Result] | None, None, None]:
    """Yield each round as it ends, and None at least every `_TICK`. Targets get equal time."""
    workers = [_start(number, processes) for number in range(processes)]
    deadline, seeds = time.monotonic() + seconds, itertools.count(settings.seed)
    spent = dict.fromkeys(targets, 0.0)
    try:
        while True:
            for worker in workers:
                if worker.round is None and spent and time.monotonic() < deadline:
                    busy = [other.round.target for other in workers if other.round]
                    target = min(spent, key=lambda t: (busy.count(t), spent[t]))
                    worker.round = Round(target, replace(settings, seed=next(seeds)))
                    worker.since = time.monotonic()
                    worker.pipe.send(worker.round)
            if not any(worker.round for worker in workers):
                return
            wait([worker.pipe for worker in workers], _TICK)
            yield None
            for worker in workers.copy():
                if (job := worker.round) is None or (result := _collect(worker, job)) is None:
                    continue
                worker.round = None
                if result.outcome == "skipped" or not blames_code(result):  # No seed will help.
                    spent.pop(job.target, None)
                elif job.target in spent:
                    spent[job.target] += time.monotonic() - worker.since
                if result.checks.get("error") == "failed":  # The process may be corrupted.
                    worker.process.kill()
                    workers[worker.number] = _start(worker.number, processes)
                yield job, result
    finally:
        for worker in workers:
            worker.process.kill()


def _collect(worker: _Worker, job: Round) -> Result | None:
    """Return the result of the worker's round, or None if it is still running."""
    if worker.pipe.poll():
        with suppress(EOFError, OSError):
            result: Result = worker.pipe.recv()
            return result
        what = "died"
    elif time.monotonic() > worker.since + job.target.timeout + _START_UP:
        what = "hung"
    else:
        return None
    message = f"the worker process {what}"
    return error_result(job.target.backend, job.settings.device, message, None)


def _start(number: int, processes: int) -> _Worker:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, number, processes))
    process.start()
    theirs.close()
    return _Worker(number, process, ours)


def _serve(pipe: Connection, number: int, processes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    take_share(number, processes)
    with suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send(_run_round(pipe.recv()))


def _run_round(job: Round) -> Result:
    target, settings = job.target, job.settings
    try:
        backend = get_backend(target.backend, settings.device)
    except Unavailable as reason:
        return Result(backend=target.backend, device=NOWHERE, outcome="skipped", reason=str(reason))
    except HarnessError as error:
        return error_result(target.backend, settings.device, str(error), None, "harness")
    cases = {case.name: case for case in load_file(target.file) if isinstance(case, Case)}
    return run_item(Item(cases[target.case], target.backend, "fuzz"), backend, settings)
