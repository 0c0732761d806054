"""Which case, and which of its backends, a command line means."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path

from gradharness.cases.discovery import bundled_cases, case_files, is_case_file
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import Catalogue
from gradharness.cases.schema.case import Case
from gradharness.cli.project import configured_folders
from gradharness.core.names import BACKENDS, BackendName

_ITEM = re.compile(rf"(.+)\[({'|'.join(BACKENDS)})\]")


def find_case(
    text: str, package: str | None, backend: str | None
) -> tuple[Case, list[BackendName]]:
    """`text` is NAME, FILE or FILE::NAME, and NAME may end in [BACKEND] as in a test's id."""
    path, _, name = text.rpartition("::")
    if not path and is_case_file(Path(text)):
        path, name = text, ""
    if item := _ITEM.fullmatch(name):
        name, backend = item[1], item[2]
    case = _named(name, [Path(path)] if path else configured_folders() or [bundled_cases()])
    if backend is not None and backend not in case.backends:
        raise ValueError(f"{case.name} runs on {', '.join(case.backends)}, not on {backend}")
    if meant := [b for b in case.backends if (b == backend if backend else _provides(package, b))]:
        return case, meant
    return case, [b for b in case.backends if find_spec(b)] or list(case.backends)


def _provides(package: str | None, backend: BackendName) -> bool:
    # NumPy lies under every backend, and so singles out none.
    return backend != "numpy" and bool(re.fullmatch(rf"{backend}(lib|-cuda.*)?", package or ""))


def _named(name: str, paths: Sequence[Path]) -> Case:
    """With no name, the only case there, or the one named after the file."""
    catalogue = Catalogue()
    entries = [entry for file in case_files(paths) for entry in catalogue.load(file)]
    cases = {entry.name: entry for entry in entries if isinstance(entry, Case)}
    if not name and len(entries) == len(cases) == 1:
        return cases.popitem()[1]
    if case := cases.get(name or paths[0].stem):
        return case
    broken = [str(entry) for entry in entries if isinstance(entry, CaseError)]
    where = ", ".join(map(str, paths))
    if not cases:
        raise ValueError("\n".join(broken) or f"no case is in {where}")
    if not name:
        raise ValueError(f"write {where}::NAME, where NAME is one of {', '.join(cases)}")
    close = get_close_matches(name, cases, n=1)
    hint = f"did you mean {close[0]}?" if close else "give its file as FILE::NAME"
    raise ValueError("\n".join([f"no case in {where} is named {name!r}; {hint}", *broken]))
