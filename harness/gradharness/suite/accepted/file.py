"""Reading and rewriting `gradharness-accepted.yaml`. Comments in it are kept."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from gradharness.core.names import GUARDS, CheckName
from gradharness.report.folder import write_atomically
from gradharness.suite.accepted.places import Place

FORMAT = 1
_NEW_FILE = f"""\
# Findings that fail no test until they grow. Under `tests` is how often each test meets one.
# `pytest --grad-accept` updates this file, and keeps comments and each entry's `reason`.
format: {FORMAT}
accepted:
"""

Count: TypeAlias = Annotated[int, Field(ge=1, strict=True)] | Literal["any"]


class Entry(BaseModel):
    """One accepted finding, or one guard in the whole of a `package`."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    check: CheckName
    package: str | None = None
    file: str | None = None
    function: str | None = None
    code: str | None = None
    leaf: str | None = None
    device: Literal["cuda"] | None = None  # Only a run there can tell that it has gone.
    reason: str | None = None
    tests: dict[str, Count] | None = None  # None: any test, any number of times

    @model_validator(mode="after")
    def _has_one_scope(self) -> Self:
        if (self.package is None) == (self.file is None):
            raise ValueError("an entry has either a `file` or a `package`")
        if self.package and self.check not in GUARDS:
            raise ValueError(f"`package` covers only a guard: {', '.join(GUARDS)}")
        if self.package and (self.function or self.code or self.leaf or self.tests):
            raise ValueError("`package` covers all of its lines and tests, so name none")
        return self

    @property
    def place(self) -> Place | None:
        if self.file is None:
            return None
        return Place(self.check, self.file, self.function, self.code, self.leaf)


def read_entries(path: Path) -> list[Entry]:
    """Return the file's entries; none if there is no file. Raise ValueError if it is invalid."""
    return _entries(_document(path), path)


def write_entries(path: Path, entries: Sequence[Entry]) -> None:
    """Make the file list these findings. Entries for a package stay as they are written."""
    document, wanted = _document(path), {e.place: e for e in entries if e.place}
    written = _entries(document, path)
    nodes = document["accepted"] = document.get("accepted") or []
    for index, old in reversed(list(enumerate(written))):
        if old.place is None:
            continue
        if (new := wanted.pop(old.place, None)) is None:
            del nodes[index], written[index]
        elif new.tests is not None and new.tests != old.tests:
            nodes[index]["tests"] = dict(sorted(new.tests.items()))
    for new in sorted(wanted.values(), key=_position):
        later = (i for i, old in enumerate(written) if _position(old) > _position(new))
        index = next(later, len(written))
        written.insert(index, new)
        tests = dict(sorted((new.tests or {}).items()))
        nodes.insert(index, new.model_dump(exclude_none=True) | {"tests": tests})
    _yaml().dump(document, text := io.StringIO())
    write_atomically(path, text.getvalue())


def _position(entry: Entry) -> tuple[str, ...]:
    """Return a sort key that keeps a file's entries together, so that branches merge."""
    parts = (entry.file, entry.function, entry.code, entry.check, entry.leaf)
    return tuple(part or "" for part in parts)


def _yaml() -> YAML:
    yaml = YAML()
    yaml.width, yaml.preserve_quotes = 4096, True
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.Emitter = type("Emitter", (yaml.Emitter,), {"MAX_SIMPLE_KEY_LENGTH": 1000})  # test ids
    return yaml


def _document(path: Path) -> Any:
    try:
        document = _yaml().load(path.read_bytes()) if path.exists() else None
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except YAMLError as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        problem = getattr(error, "problem", None) or error
        raise ValueError(f"{path}:{line}: not valid YAML: {problem}") from None
    return _yaml().load(_NEW_FILE) if document is None else document


def _entries(document: Any, path: Path) -> list[Entry]:
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError(f"{path}: expected a mapping with `format: {FORMAT}` and `accepted`")
    if document["format"] != FORMAT:
        raise ValueError(
            f"{path}: in format {document['format']!r}, but this gradharness reads format "
            f"{FORMAT}: if it comes from a newer release, upgrade"
        )
    nodes: Any = document.get("accepted") or []
    if not isinstance(nodes, list) or not set(document) <= {"format", "accepted"}:
        raise ValueError(f"{path}: expected only `format`, and a list of entries under `accepted`")
    entries: dict[object, Entry] = {}
    for index, node in enumerate(nodes):
        where = f"{path}:{document['accepted'].lc.item(index)[0] + 1}"
        try:
            entry = Entry.model_validate(node)
        except ValidationError as invalid:
            first = invalid.errors()[0]
            key = "".join(f"{part}: " for part in first["loc"][:2])
            raise ValueError(
                f"{where}: {key}{first['msg'].removeprefix('Value error, ')}"
            ) from None
        if entries.setdefault(entry.place or index, entry) is not entry:
            raise ValueError(f"{where}: an earlier entry is for the same finding: join their tests")
    return list(entries.values())
