"""Naming a finding's place so that it survives edits, and is the same on every machine."""

import ast
import functools
import linecache
import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from gradharness.core.names import CheckName
from gradharness.core.results import Finding
from gradharness.report.writer import shown_file


@dataclass(frozen=True)
class Place:
    """What identifies a finding. It has no line number, device or message."""

    check: CheckName
    file: str
    function: str | None = None  # in a case file, the case
    code: str | None = None
    leaf: str | None = None

    def __str__(self) -> str:
        parts = [self.file, self.function, self.leaf and f"leaf {self.leaf}"]
        code = f": {self.code}" if self.code else ""
        return f"{self.check} in {', '.join(filter(None, parts))}{code}"


def place_of(found: Finding, case: str, root: Path) -> Place:
    file = found.file or ""
    is_python = file.endswith(".py")
    function = _enclosing_function(file, found.line or 0) if is_python else case or None
    name = (is_python and _import_path(Path(file))) or shown_file(file, root)
    return Place(found.check, name, function, found.text, found.leaf)


def lies_in_package(found: Finding, package: str) -> bool:
    """Return whether the finding's line, or the library's line behind it, is in this package."""
    module = sys.modules.get(package)
    homes = getattr(module, "__path__", None) or filter(None, [getattr(module, "__file__", None)])
    inside = found.related and found.related.role == "inside" and found.related.file
    return any(
        Path(file).is_relative_to(home) for home in homes for file in (found.file, inside) if file
    )


@functools.cache
def _import_path(file: Path) -> str | None:
    """Return a file's path from its top package on, which an install does not change."""
    packages = list(takewhile(lambda folder: (folder / "__init__.py").exists(), file.parents))
    return file.relative_to(packages[-1].parent).as_posix() if packages else None


def _enclosing_function(file: str, line: int) -> str | None:
    return ".".join(name for name, lines in _definitions(file) if line in lines) or None


@functools.lru_cache(maxsize=256)
def _definitions(file: str) -> list[tuple[str, range]]:
    """Return the name and the lines of each function and class, outermost first."""
    with suppress(SyntaxError, ValueError):  # The file has been edited since it was imported.
        return [
            (node.name, range(first, (node.end_lineno or first) + 1))
            for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            for first in [min(part.lineno for part in (node, *node.decorator_list))]
        ]
    return []
