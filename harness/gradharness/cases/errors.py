"""Errors in case files, their locations, and helpers to word them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import TypeAlias

Key: TypeAlias = tuple[str | int, ...]  # the path to a value in a document, such as ("inputs", "x")


class CaseError(Exception):
    """An error in a case file, as opposed to one in the code that the case tests."""

    def __init__(self, file: str | Path, line: int, message: str) -> None:
        super().__init__(str(file), line, message)
        self.file, self.line, self.message = str(file), line, message

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


class Invalid(ValueError):
    """A bad value at `key` or `line`. `Origin.error` adds the file, to make it a `CaseError`."""

    def __init__(self, message: str, *key: str | int, line: int | None = None) -> None:
        super().__init__(message)
        self.message, self.key, self.line = message, key, line

    def __str__(self) -> str:
        text = f"{dotted(self.key)}: {self.message}" if self.key else self.message
        return text.encode(errors="backslashreplace").decode()  # pydantic refuses a lone surrogate.


def dotted(key: Key) -> str:
    """Format ("model", "layers", 0) as "model.layers[0]", which is also a leaf's path."""
    parts = (f".{part}" if isinstance(part, str) else f"[{part}]" for part in key)
    return "".join(parts).removeprefix(".")


def unknown(kind: str, word: str, choices: Iterable[str]) -> str:
    """Return the message for a word that is not among `choices`, with the closest match."""
    by_folded = {choice.casefold(): choice for choice in choices}
    message = f"unknown {kind} {shown(word)}"
    if close := get_close_matches(word.casefold()[:80], by_folded, n=1):
        message += f" (did you mean {by_folded[close[0]]!r}?)"
    if not by_folded:
        return f"{message}; the case has none"
    return f"{message}; expected one of {', '.join(by_folded.values())}"


def shown(value: object) -> str:
    """Format a value briefly, for a message."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if value is None or isinstance(value, bool):
        return "nothing" if value is None else str(value).lower()
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


@dataclass(frozen=True)
class Origin:
    """Where a case was written."""

    file: str = "<case>"  # as the user gave it
    line: int = 1  # where `text` starts
    text: str = ""  # the whole document
    lines: dict[str, int] = field(default_factory=dict)  # by dotted key, if not the parent's line
    path: Path = Path("<case>")  # absolute, as the working directory may change before the run

    def error(self, invalid: Invalid) -> CaseError:
        keys = (dotted(invalid.key[:length]) for length in range(len(invalid.key), -1, -1))
        nearest = next((self.lines[key] for key in keys if key in self.lines), self.line)
        return CaseError(self.file, invalid.line or nearest, str(invalid))
