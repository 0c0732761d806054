"""Where case files are."""

from collections.abc import Iterable, Iterator
from pathlib import Path

GENERATED = "generated-program.yaml"  # where a generated case lives until it is saved


def is_case_file(path: Path) -> bool:
    # Names that start with a dot are editors' and file managers' litter.
    return path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".")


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
    """The wheel carries them inside the package; a checkout has them at its root."""
    package = Path(__file__).parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parents[1] / "cases"


def bundled_notice() -> str:
    """For one who named no cases, and may well think that the bundled ones are their own."""
    notice = "no PATH was given and no `grad_cases` is configured: these are the bundled cases"
    own = Path("cases")
    if own.is_dir() and own.resolve() != bundled_cases().resolve() and any(case_files([own])):
        return f"{notice}, not those in ./cases; for those, add `cases` to the command"
    return notice


def shown_path(path: Path, root: Path) -> str:
    """A path as ids and findings give it: the same on every machine, where that can be."""
    for base, prefix in ((bundled_cases(), "cases"), (root, "")):
        if path.is_relative_to(base):
            return (prefix / path.relative_to(base)).as_posix()
    return path.as_posix()
