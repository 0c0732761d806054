"""Reading a case file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gradharness.cases import limits
from gradharness.cases.discovery import case_files
from gradharness.cases.errors import CaseError, Invalid, Origin
from gradharness.cases.schema.case import Case
from gradharness.cases.schema.consistency import verify
from gradharness.cases.schema.field_types import as_invalid
from gradharness.cases.yaml.cache import cached


def load_file(path: Path, cache: Path | None = None) -> list[Case | CaseError]:
    """Each case in the file, or what is wrong with it. `cache` is a folder for parsed files."""
    try:
        with path.open("rb") as file:
            content = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        return [CaseError(path, 1, f"cannot be read: {error.strerror}")]
    return load_bytes(content, path, cache)


def load_bytes(content: bytes, path: Path, cache: Path | None = None) -> list[Case | CaseError]:
    """As `load_file`, for what a file at `path` would hold. It need not exist."""
    if len(content) > limits.FILE_BYTES:
        return [CaseError(path, 1, f"a case file may have at most {limits.FILE_BYTES >> 20} MiB")]

    def parse() -> Any:
        from gradharness.cases.yaml import documents  # The YAML parser is slow to import.

        return documents.read(content, path.stem)

    absolute = path.absolute()
    parsed = parse() if cache is None else cached(cache, absolute, content, parse)
    entries = [
        _validated(case, document, str(path), absolute)
        for document in parsed
        for case in document["cases"]
    ]
    return list(_distinct(entries)) or [CaseError(path, 1, "holds no case")]


def _validated(
    entry: dict[str, Any], document: dict[str, Any], file: str, absolute: Path
) -> Case | CaseError:
    if "fault" in entry:
        return CaseError(file, entry["line"] or document["line"], entry["fault"])
    origin = Origin(file, document["line"], document["text"], entry["lines"], absolute)
    try:
        case = Case.model_validate(entry["data"])
        case = case.model_copy(update={"origin": origin, "variables": entry["variables"]})
        verify(case)
    except ValidationError as invalid:
        errors = (origin.error(as_invalid(error)) for error in invalid.errors())
        return min(errors, key=lambda error: error.line)
    except Invalid as fault:
        return origin.error(fault)
    return case


def _distinct(entries: list[Case | CaseError]) -> Iterator[Case | CaseError]:
    """Refuse a name's second use, and say once what is wrong with every case of a matrix."""
    names: dict[str, int] = {}
    said: set[str] = set()
    for entry in entries:
        if isinstance(entry, Case) and entry.name in names:
            complaint = f"{entry.name!r} is taken by the case on line {names[entry.name]}"
            entry = entry.origin.error(Invalid(f"{complaint}; give each case its own", "name"))
        if isinstance(entry, Case):
            names[entry.name] = entry.origin.line
            yield entry
        elif str(entry) not in said:
            said.add(str(entry))
            yield entry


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
