"""A line per result, written as the run goes, so that a killed run still has a report."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

from gradharness.core.results import CaseInfo, Environment, Result, Run
from gradharness.report.storage import PAGE, RESULTS, SUMMARY, from_plain, run_from_plain, to_plain

JOURNAL = "journal.jsonl"


class Journal:
    """Starting one removes the folder's last report, which a killed run would pass off as its."""

    def __init__(self, directory: Path, environment: Environment) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        for name in (RESULTS, PAGE, SUMMARY, JOURNAL):
            (directory / name).unlink(missing_ok=True)
        self._path = directory / JOURNAL
        self._file = self._path.open("w", encoding="ascii")
        self._described: set[str] = set()
        self._write(to_plain(Run(environment=environment, results=[], complete=False)))

    def add(self, result: Result, case_info: CaseInfo | None) -> None:
        entry = {"result": to_plain(result)}
        if case_info is not None and case_info.name not in self._described:
            self._described.add(case_info.name)
            entry["case"] = to_plain(case_info)
        self._write(entry)

    def add_problem(self, problem: str) -> None:
        self._write({"problem": problem})

    def close(self) -> None:
        self._file.close()
        self._path.unlink(missing_ok=True)

    def _write(self, entry: object) -> None:
        self._file.write(json.dumps(entry) + "\n")
        self._file.flush()


def latest_record(directory: Path) -> Path:
    """The journal of a killed run, unless results have been written there since."""
    present = [file for file in (directory / JOURNAL, directory / RESULTS) if file.exists()]
    return max(present, key=lambda file: file.stat().st_mtime_ns, default=directory / RESULTS)


def read_journal(path: Path) -> Run:
    """What a killed run had finished."""
    *whole, last = path.read_bytes().split(b"\n")
    with contextlib.suppress(ValueError):  # the kill may have torn the last line
        json.loads(last)
        whole.append(last)
    if not whole:
        raise ValueError(f"{path}: the run was killed before it recorded anything")
    results, cases, problems, number = [], {}, [], 1
    try:
        run = run_from_plain(json.loads(whole[0]))
        for line in whole[1:]:
            number += 1
            entry = from_plain(dict, json.loads(line))
            if "problem" in entry:
                problems.append(from_plain(str, entry["problem"]))
            else:
                results.append(from_plain(Result, entry.get("result")))
            if "case" in entry:
                case = from_plain(CaseInfo, entry["case"])
                cases[case.name] = case
    except ValueError as error:
        raise ValueError(f"{path}:{number}: not a journal entry: {error}") from None
    return replace(run, results=results, cases=cases, problems=problems, complete=False)
