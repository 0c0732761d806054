"""Fuzz for longer, on all cores: generated programs, or more draws of the cases named."""

import argparse
import shlex
import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from gradharness.cases.discovery import bundled_cases, shown_path
from gradharness.cases.loading import load_all
from gradharness.cases.schema.case import Case
from gradharness.core.results import NOWHERE, Result, Run
from gradharness.plugin.options import OPTIONS
from gradharness.report.environment import describe_environment
from gradharness.report.folder import ReportFolder
from gradharness.report.text import explain
from gradharness.report.verdict import failed_checks, verdict_of
from gradharness.report.writer import ReportWriter, with_shown_paths
from gradharness.suite.fuzz.pool import Round, Target, run_rounds
from gradharness.suite.settings import Settings
from gradharness.suite.worker_resources import affordable_workers

_DRAWS_PER_ROUND = 40
_SECONDS_BETWEEN_LINES = 15  # of progress, if the output is not a terminal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="case files, folders")
    parser.add_argument("--minutes", type=float, default=1, help="how long to fuzz (default: 1)")
    parser.add_argument("-n", type=int, metavar="N", help="processes (default: one for each core)")
    for name in ("backend", "case", "device", "seed", "report"):
        parser.add_argument(f"--grad-{name}", **OPTIONS[name])


def main(args: argparse.Namespace) -> int:
    if not args.minutes > 0 or (args.n is not None and args.n < 1):
        raise ValueError("--minutes and -n must be above 0")
    cases = _chosen_cases(args)
    targets = [
        Target(case.origin.path, case.name, backend, case.timeout)
        for case in cases
        for backend in case.backends
        if not args.grad_backend or backend in args.grad_backend
    ]
    if not targets:
        raise ValueError("nothing that was selected can be fuzzed")
    settings = Settings(args.grad_device or "auto", args.grad_seed or 0, _DRAWS_PER_ROUND)
    infos = {c.name: replace(c.info(), file=shown_path(c.origin.path, Path.cwd())) for c in cases}
    environment, seconds = describe_environment(settings.seed), args.minutes * 60
    with ReportWriter(ReportFolder(Path(args.grad_report or "reports"))) as writer:
        writer.start_run(environment)
        outcomes, progress, complete = _Outcomes(writer), _Progress(seconds), True
        rounds = run_rounds(targets, settings, seconds, args.n or affordable_workers())
        try:
            with closing(rounds):
                for ended in rounds:
                    if ended is not None and (new := outcomes.add(*ended)):
                        writer.add_result(new, infos[new.case])
                        progress.print(f"{new.id}\n{explain(new)}\n")
                    progress.show(outcomes)
        except KeyboardInterrupt:
            complete = False

        run = Run(
            environment=environment, results=outcomes.results(), cases=infos, complete=complete
        )
        writer.publish(run)
        verdict, shown = verdict_of(run), shown_path(writer.folder.path, Path.cwd())
        progress.print(f"{outcomes}\nreport: {shown}\n{verdict}")
    return verdict.exit_code


def _chosen_cases(args: argparse.Namespace) -> list[Case]:
    cases, errors = load_all(args.paths or [bundled_cases() / "programs.yaml"])
    if errors:
        raise ValueError("\n".join(map(str, errors)))
    if unknown := set(args.grad_case or ()) - {case.name for case in cases}:
        raise ValueError(f"no case is named {min(unknown)!r}")
    return [c for c in cases if c.fuzzes and (not args.grad_case or c.name in args.grad_case)]


class _Outcomes:
    """For each target, one result for each set of failed checks, or else its best result."""

    def __init__(self, writer: ReportWriter) -> None:
        self._writer = writer
        self._draws: Counter[Target] = Counter()
        self._failures: dict[tuple[Target, tuple[str, ...]], Result] = {}
        self._others: dict[Target, Result] = {}

    def add(self, job: Round, result: Result) -> Result | None:
        """Record a round. Return its result if it is a new kind of failure."""
        target, result = job.target, _labelled(job, result)
        self._draws[target] += result.fuzz.draws if result.fuzz else 0
        if result.outcome != "failed":
            if target not in self._others or result.outcome == "passed":
                self._others[target] = result
            return None
        if (key := (target, tuple(failed_checks(result)))) in self._failures:
            return None
        self._failures[key] = self._writer.save_shrunk_case(result, Path.cwd())
        return self._failures[key]

    def results(self) -> list[Result]:
        failing = {target for target, _ in self._failures}
        others = [
            replace(result, fuzz=result.fuzz and replace(result.fuzz, draws=self._draws[target]))
            for target, result in self._others.items()
            if target not in failing
        ]
        return [*self._failures.values(), *others]

    def __str__(self) -> str:
        by_backend: Counter[str] = Counter()
        for target, draws in self._draws.items():
            by_backend[target.backend] += draws
        draws_text = ", ".join(f"{name} {n:,}" for name, n in sorted(by_backend.items()) if n)
        return f"draws: {draws_text or 'none yet'}; findings: {len(self._failures)}"


def _labelled(job: Round, result: Result) -> Result:
    """Add the id and the rerun command. With `--grad-device=cuda`, a missing device fails."""
    target, here = job.target, Path.cwd()
    name = f"{target.case}[{target.backend}-fuzz]"
    rerun = ["gradharness", "run", f"{target.file}::{name}", *job.settings.as_options()]
    if result.device == NOWHERE and job.settings.device == "cuda":
        result = replace(result, outcome="failed")
    result = replace(result, id=f"{shown_path(target.file, here)}::{name}", rerun=shlex.join(rerun))
    return with_shown_paths(replace(result, case=target.case, kind="fuzz"), here)


class _Progress:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._live = seconds, sys.stdout.isatty()
        self._started = self._last_shown = time.monotonic()

    def show(self, outcomes: _Outcomes) -> None:
        now = time.monotonic()
        elapsed = now - self._started
        filled = min(20, int(20 * elapsed / self._seconds))
        line = f"[{'#' * filled:-<20}] {elapsed:.0f}/{self._seconds:.0f} s  {outcomes}"
        if self._live:
            print(f"\r\x1b[K{line}", end="", flush=True)
        elif now > self._last_shown + _SECONDS_BETWEEN_LINES:
            print(line, flush=True)
            self._last_shown = now

    def print(self, text: str) -> None:
        print(("\r\x1b[K" if self._live else "") + text, flush=True)
