"""The cases of many files together, where names must be unique."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from gradharness.cases.discovery import case_files
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import load_file
from gradharness.cases.schema import Case


class Catalogue:
    def __init__(self) -> None:
        self.files: dict[str, Path] = {}  # by the name of the case

    def load(self, path: Path, cache: Path | None = None) -> Iterator[Case | CaseError]:
        """As `load_file`, but a name that another file has taken is an error."""
        for entry in load_file(path, cache):
            if isinstance(entry, Case) and self.files.setdefault(entry.name, path) != path:
                problem = (
                    f"{entry.name!r} is already the name of a case in {self.files[entry.name]}"
                )
                yield CaseError(path, entry.info().line, f"name: {problem}")
            else:
                yield entry


def load_all(paths: Sequence[Path]) -> tuple[list[Case], list[CaseError]]:
    """Everything in these files and folders."""
    catalogue = Catalogue()
    entries = [entry for file in dict.fromkeys(case_files(paths)) for entry in catalogue.load(file)]
    if not entries:
        raise ValueError(f"no case is in {', '.join(map(str, paths))}")
    return (
        [entry for entry in entries if isinstance(entry, Case)],
        [entry for entry in entries if isinstance(entry, CaseError)],
    )
