"""Where a case was written."""

from dataclasses import dataclass, field
from pathlib import Path

from gradharness.cases.errors import CaseError, Fault, dotted


@dataclass(frozen=True)
class Origin:
    file: str = "<case>"  # as it was given
    line: int = 1  # where `text` starts
    text: str = ""  # the whole document
    lines: dict[str, int] = field(default_factory=dict)  # by key, unless it is its parent's
    # Fixed at loading, since the working directory may change before the case runs.
    path: Path = Path("<case>")

    def error(self, fault: Fault) -> CaseError:
        keys = (dotted(fault.key[:length]) for length in range(len(fault.key), -1, -1))
        nearest = next((self.lines[key] for key in keys if key in self.lines), self.line)
        return CaseError(self.file, fault.line or nearest, str(fault))
