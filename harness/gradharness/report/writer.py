"""Writing a run's files: the journal and shrunk cases as it goes, and the report at its end."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self, TextIO, TypeVar

from gradharness.cases.discovery import GENERATED, bundled_cases, shown_path
from gradharness.core.dependencies import installed_name
from gradharness.core.results import CaseInfo, Environment, Event, Finding, Result, Run
from gradharness.report.baseline import compare
from gradharness.report.folder import (
    JOURNAL,
    PAGE,
    RESULTS,
    SUMMARY,
    ReportFolder,
    printable,
    write_atomically,
)
from gradharness.report.page import render_page
from gradharness.report.storage import to_plain
from gradharness.report.summary import render_summary

_Located = TypeVar("_Located", Finding, Event)


class ReportWriter:
    """Claims a folder and writes to it.

    A failed write is added to `errors` and the run goes on, so that its failures still reach the
    terminal. Used in a `with` statement, the writer raises those errors at the end.
    """

    def __init__(self, folder: ReportFolder) -> None:
        folder.claim()
        self.folder = folder
        self.errors: list[str] = []
        self._journal: TextIO | None = None
        self._cases_in_journal: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        self.close()
        if self.errors and not raised:
            raise ValueError("\n".join(self.errors))

    def close(self) -> None:
        self._close_journal()
        self.folder.release()

    def start_run(self, environment: Environment) -> None:
        """Remove the last report, and start the journal that a killed run leaves behind."""
        with self._writing(JOURNAL):
            self.folder.remove(RESULTS, PAGE, SUMMARY, JOURNAL)
            header = Run(environment=environment, results=[], complete=False)
            self.folder.write(JOURNAL, _json_line(header))
            self._journal = (self.folder.path / JOURNAL).open("a", encoding="ascii", buffering=1)

    def add_result(self, result: Result, case: CaseInfo) -> None:
        is_new = case.name not in self._cases_in_journal
        self._cases_in_journal.add(case.name)
        self._append({"result": result, "case": case} if is_new else {"result": result})

    def add_problem(self, problem: str) -> None:
        self._append({"problem": problem})

    def save_shrunk_case(self, result: Result, root: Path) -> Result:
        """Write the result's shrunk case, if it has one, and return a result that names the file.

        A file with other text is never replaced: it may be another case's, or have been edited.
        """
        if result.fuzz is None or (text := result.fuzz.shrunk_case) is None:
            return result
        stem = re.sub(r"[^\w.=+-]", "_", result.case).lstrip(".")[:60]
        for number in itertools.chain([""], (f"-{n}" for n in itertools.count(2))):
            path = self.folder.path / f"{stem}-{result.backend}{number}-shrunk.yaml"
            if not os.path.lexists(path) or _holds(path, text):
                break
        with self._writing(path.name):
            write_atomically(path, text)
            shown = shown_path(path, root)
            findings = [
                replace(found, file=shown) if Path(found.file or "").name == GENERATED else found
                for found in result.findings
            ]
            return replace(result, findings=findings, fuzz=replace(result.fuzz, shrunk_file=shown))
        return result

    def publish(self, run: Run, baseline: Run | None = None) -> None:
        """Write the report. This run's journal is removed once `results.json` is safe."""
        comparison = compare(run, baseline) if baseline else None
        with self._writing(RESULTS):
            self.folder.remove(PAGE, SUMMARY)  # If a write fails, an older one must not remain.
            self.folder.write(RESULTS, _json_line(run))
            if self._journal is not None:
                self._close_journal()
                self.folder.remove(JOURNAL)
        for name, render in ((SUMMARY, render_summary), (PAGE, render_page)):
            text = render(run, comparison)
            with self._writing(name):
                self.folder.write(name, text)

    def _append(self, entry: object) -> None:
        # A failed write may have left half a line, which is readable only as the last one.
        if self._journal is not None and not self.errors:
            line = _json_line(entry)
            with self._writing(JOURNAL):
                self._journal.write(line)

    def _close_journal(self) -> None:
        if self._journal is not None:
            with suppress(OSError):  # Closing retries a write whose failure is in `errors`.
                self._journal.close()

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.errors.append(f"cannot write {self.folder.path / name}: {error.strerror}")
        except ValueError as refusal:
            self.errors.append(str(refusal))


def publish(run: Run, directory: Path, baseline: Run | None = None) -> None:
    """Write the report of a finished run."""
    with ReportWriter(ReportFolder(directory)) as writer:
        writer.publish(run, baseline)


def shown_file(file: str, root: Path) -> str:
    """Return a source file's name, which is the same on every machine."""
    path = Path(file)
    installed = None if path.is_relative_to(bundled_cases()) else installed_name(file)
    return installed or shown_path(path, root)


def with_shown_paths(result: Result, root: Path) -> Result:
    """Return the result with its file paths relative to `root`, where they lie under it."""

    def shown(located: _Located) -> _Located:
        related = located.related
        related = related and replace(related, file=shown_file(related.file, root))
        return replace(
            located, file=located.file and shown_file(located.file, root), related=related
        )

    return replace(
        result, findings=list(map(shown, result.findings)), events=list(map(shown, result.events))
    )


def _json_line(value: object) -> str:
    return json.dumps(to_plain(value)) + "\n"


def _holds(path: Path, text: str) -> bool:
    with suppress(OSError):
        return path.read_bytes() == printable(text).encode()
    return False
