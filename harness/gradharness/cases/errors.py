"""What is wrong with a case, and where."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import TypeAlias

Key: TypeAlias = tuple[str | int, ...]  # the way to a value in a document


class CaseError(Exception):
    """A fault in a case file, as opposed to one in the code that the case tests."""

    def __init__(self, file: str | Path, line: int, message: str) -> None:
        super().__init__(str(file), line, message)
        self.file, self.line, self.message = str(file), line, message

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


class Invalid(ValueError):
    """A `CaseError` in the making, raised by code that does not know the file."""

    def __init__(self, complaint: str, *key: str | int, line: int | None = None) -> None:
        super().__init__(complaint)
        self.complaint, self.key, self.line = complaint, key, line

    def __str__(self) -> str:
        return f"{dotted(self.key)}: {self.complaint}" if self.key else self.complaint


def dotted(key: Key) -> str:
    """("model", "layers", 0) as "model.layers[0]", which is also how a leaf's path is spelt."""
    parts = (f".{part}" if isinstance(part, str) else f"[{part}]" for part in key)
    return "".join(parts).removeprefix(".")


def unknown(kind: str, word: str, choices: Iterable[str]) -> str:
    """The complaint about a word that is none of `choices`, with the one that was likely meant."""
    by_folded = {choice.casefold(): choice for choice in choices}
    complaint = f"unknown {kind} {shown(word)}"
    if close := get_close_matches(word.casefold()[:80], by_folded, n=1):
        complaint += f" (did you mean {by_folded[close[0]]!r}?)"
    if not by_folded:
        return f"{complaint}; the case has none"
    return f"{complaint}; expected one of {', '.join(by_folded.values())}"


def shown(value: object) -> str:
    """A value as a message quotes it."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if value is None or isinstance(value, bool):
        return "nothing" if value is None else str(value).lower()
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


@dataclass(frozen=True)
class Origin:
    file: str = "<case>"  # as it was given
    line: int = 1  # where `text` starts
    text: str = ""  # the whole document
    lines: dict[str, int] = field(default_factory=dict)  # by key, unless it is its parent's
    # Fixed at loading, since the working directory may change before the case runs.
    path: Path = Path("<case>")

    def error(self, fault: Invalid) -> CaseError:
        keys = (dotted(fault.key[:length]) for length in range(len(fault.key), -1, -1))
        nearest = next((self.lines[key] for key in keys if key in self.lines), self.line)
        return CaseError(self.file, fault.line or nearest, str(fault))
