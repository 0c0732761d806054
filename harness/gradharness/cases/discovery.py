"""Find case files, and name their paths for reports."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from gradharness.core.names import ACCEPTED_FILE

GENERATED = "generated-program.yaml"  # the file name of a generated case that is not saved yet


def is_case_file(path: Path) -> bool:
    # Editors and file managers leave files whose names start with a dot.
    is_other = path.name.startswith(".") or path.name == ACCEPTED_FILE
    return path.suffix.lower() in (".yaml", ".yml") and not is_other


def may_hold_cases(path: Path) -> bool:
    installed = path.name == "node_modules" or (path / "pyvenv.cfg").exists()
    return path.is_dir() and not (path.name.startswith(".") or installed)


def case_files(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            inside = sorted(path.iterdir())
            yield from case_files(p for p in inside if may_hold_cases(p) or is_case_file(p))
        elif path.exists():
            yield path
        else:
            raise FileNotFoundError(f"no such file or folder: {path}")


def bundled_cases() -> Path:
    """Return the folder of bundled cases: inside the package in a wheel, `cases/` in a checkout."""
    package = Path(__file__).parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parents[1] / "cases"


def bundled_notice() -> str:
    """Return the notice for a user who named no cases, and may take the bundled ones for theirs."""
    notice = "no PATH was given and no `grad_cases` is configured: these are the bundled cases"
    own = Path("cases")
    if own.is_dir() and own.resolve() != bundled_cases().resolve() and any(case_files([own])):
        return f"{notice}, not those in ./cases; for those, add `cases` to the command"
    return notice


def shown_path(path: Path, root: Path) -> str:
    """Return a path for ids and findings, relative if possible so that machines agree on it."""
    for base, prefix in ((bundled_cases(), "cases"), (root, "")):
        if path.is_relative_to(base):
            return (prefix / path.relative_to(base)).as_posix()
    return path.as_posix()
