"""The expressions, and what each says of itself.

A heading such as `[title: scalar_index upload]` holds for the lines under it:

    scalar_index   the scalar_index guard must fire; without this word it must not
    upload         an array goes to the device, so the transfer guard must fire unless it raises
    download       the same, to the host; without either word the transfer guard must not fire
    notes          the library may read for its own status or control flow, which fails nothing

Whether an expression raises, and whether it reads back, is for the real GPU to say. Record a new
one with `record.py --missing`, using the names of `scopes.py`. It must not trip a device-side
assert, which breaks the CUDA context for all that follow.
"""

from dataclasses import dataclass
from pathlib import Path

FILES_OF = {
    "torch": ("portable", "differentiated", "torch"),
    "cupy": ("portable", "cupy"),
    "jax": ("portable", "differentiated", "jax"),
}
WORDS = frozenset({"scalar_index", "upload", "download", "notes"})


@dataclass(frozen=True)
class Expression:
    source: str
    words: frozenset[str]
    file: str
    line: int

    def compiled(self):
        """Code that gives its true place, so that a guard's finding can be held to it."""
        return compile("\n" * (self.line - 1) + self.source, self.file, "eval")


def expressions(library):
    folder = Path(__file__).with_name("expressions")
    return [found for name in FILES_OF[library] for found in _read(folder / f"{name}.txt")]


def _read(path):
    words, previous = frozenset(), ""
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if line.startswith("[") and not previous:
            words = frozenset(line.strip("[]").partition(":")[2].split())
            if not words <= WORDS:
                raise ValueError(f"{path}:{number}: a heading takes only {sorted(WORDS)}")
        elif line and not line.startswith("#"):
            yield Expression(line, words, str(path), number)
        previous = line
