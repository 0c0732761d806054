"""Load case files. A broken case gives a `CaseError`, and the others still load."""

import contextlib
import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gradharness.cases import limits
from gradharness.cases.discovery import case_files
from gradharness.cases.errors import CaseError, Invalid, Origin
from gradharness.cases.schema.case import Case
from gradharness.cases.schema.consistency import verify
from gradharness.cases.schema.field_types import as_invalid


def load_file(path: Path, cache: Path | None = None) -> list[Case | CaseError]:
    """Return each case in the file, or its error. `cache` is a folder for parsed files."""
    try:
        with path.open("rb") as file:
            content = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        return [CaseError(path, 1, f"cannot be read: {error.strerror}")]
    return load_bytes(content, path, cache)


def load_bytes(content: bytes, path: Path, cache: Path | None = None) -> list[Case | CaseError]:
    """Load `content` as if it came from a file at `path`, which need not exist."""
    if len(content) > limits.FILE_BYTES:
        return [CaseError(path, 1, f"a case file may have at most {limits.FILE_BYTES >> 20} MiB")]

    def parse() -> Any:
        from gradharness.cases.yaml import documents  # The YAML parser is slow to import.

        return documents.read(content, path.stem)

    absolute = path.absolute()
    parsed = parse() if cache is None else _cached(cache, absolute, content, parse)
    entries = [
        _validated(case, document, str(path), absolute)
        for document in parsed
        for case in document["cases"]
    ]
    return list(_distinct(entries)) or [CaseError(path, 1, "holds no case")]


def _validated(
    entry: dict[str, Any], document: dict[str, Any], file: str, absolute: Path
) -> Case | CaseError:
    if "error" in entry:
        return CaseError(file, entry["line"] or document["line"], entry["error"])
    origin = Origin(file, document["line"], document["text"], entry["lines"], absolute)
    try:
        case = Case.model_validate(entry["data"])
        case = case.model_copy(update={"origin": origin, "variables": entry["variables"]})
        verify(case)
    except ValidationError as invalid:
        errors = (origin.error(as_invalid(error)) for error in invalid.errors())
        return min(errors, key=lambda error: error.line)
    except Invalid as invalid:
        return origin.error(invalid)
    return case


def _distinct(entries: list[Case | CaseError]) -> Iterator[Case | CaseError]:
    """Reject a name's second use, and drop the repeats of an error that a matrix multiplies."""
    names: dict[str, int] = {}
    reported: set[str] = set()
    for entry in entries:
        if isinstance(entry, Case) and entry.name in names:
            message = f"{entry.name!r} is taken by the case on line {names[entry.name]}"
            entry = entry.origin.error(Invalid(f"{message}; give each case its own", "name"))
        if isinstance(entry, Case):
            names[entry.name] = entry.origin.line
            yield entry
        elif str(entry) not in reported:
            reported.add(str(entry))
            yield entry


class Catalogue:
    """Loads many files, among which each case name must be unique."""

    def __init__(self) -> None:
        self.files: dict[str, Path] = {}  # by the name of the case

    def load(self, path: Path, cache: Path | None = None) -> Iterator[Case | CaseError]:
        for entry in load_file(path, cache):
            if isinstance(entry, Case) and self.files.setdefault(entry.name, path) != path:
                taken = f"{entry.name!r} is already the name of a case in {self.files[entry.name]}"
                entry = CaseError(path, entry.origin.line, f"name: {taken}")
            yield entry


def load_all(paths: Sequence[Path]) -> tuple[list[Case], list[CaseError]]:
    """Return the cases and the errors in these files and folders."""
    catalogue = Catalogue()
    entries = [entry for file in dict.fromkeys(case_files(paths)) for entry in catalogue.load(file)]
    if not entries:
        raise ValueError(f"no case is in {', '.join(map(str, paths))}")
    cases = [entry for entry in entries if isinstance(entry, Case)]
    return cases, [entry for entry in entries if isinstance(entry, CaseError)]


def _cached(folder: Path, file: Path, content: bytes, parse: Callable[[], Any]) -> Any:
    """Cache `parse()`, which is nearly all the cost of loading. A cache error only costs time."""
    # One entry for each file, so that editing a file does not fill the folder.
    entry = folder / f"{_digest(os.fsencode(file)).decode()}.json"
    stamp = _parser_version() + _digest(content)
    with contextlib.suppress(OSError):
        checksum, _, body = entry.read_bytes().partition(b"\n")
        if checksum == _digest(stamp + body):  # This also detects a torn or mixed write.
            return json.loads(body)
    parsed = parse()
    body = json.dumps(parsed).encode()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(_digest(stamp + body) + b"\n" + body)
    return parsed


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).hexdigest().encode()


@functools.cache
def _parser_version() -> bytes:
    """Return a digest of this folder's source, and of Python, which decides what code is valid."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return _digest(b"".join([sys.version.encode(), *(path.read_bytes() for path in sources)]))
