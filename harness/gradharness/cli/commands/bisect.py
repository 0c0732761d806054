"""Find the release of a package, or the commit, at which a case starts or stops failing."""

import argparse
import os
import re
import tempfile
from collections.abc import Sequence
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path

from gradharness.cases.discovery import bundled_cases, is_case_file
from gradharness.cases.loading import load_all
from gradharness.cases.schema.case import Case
from gradharness.cli.bisect.commits import Commits
from gradharness.cli.bisect.environments import Environments
from gradharness.cli.bisect.probe import Probe
from gradharness.cli.bisect.releases import Releases
from gradharness.cli.bisect.search import bisect
from gradharness.cli.project import configured_folders
from gradharness.core.names import BACKENDS, CHECK_NAMES, BackendName
from gradharness.plugin.options import OPTIONS
from gradharness.suite.settings import Settings

_ITEM = re.compile(rf"(.+)\[({'|'.join(BACKENDS)})\]")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE", help="NAME, FILE or FILE::NAME")
    parser.add_argument("--good", required=True, help="a version or commit where the case passes")
    parser.add_argument("--bad", required=True, help="one where it fails, older or newer")
    parser.add_argument("--check", choices=CHECK_NAMES, metavar="CHECK", help="heed only this one")
    parser.add_argument(
        "--grad-backend", "--backend", choices=BACKENDS, help="default: the first that flips"
    )
    parser.add_argument("--grad-device", **OPTIONS["device"], default="auto")
    parser.add_argument("--grad-seed", **OPTIONS["seed"], default=0)
    parser.add_argument("--grad-fuzz", **OPTIONS["fuzz"], default=0)

    releases = parser.add_argument_group("releases")
    releases.add_argument("--package", help="search this package's releases, instead of commits")
    releases.add_argument(
        "--with",
        dest="extra",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="install this beside each release",
    )
    releases.add_argument("--find-links", metavar="DIR", help="also take wheels from here")
    releases.add_argument("--index-url", metavar="URL", help="default: the index that uv is set to")
    releases.add_argument("--no-index", action="store_true", help="use only --find-links")
    releases.add_argument(
        "--cache-dir", type=Path, metavar="DIR", help="default: ~/.cache/gradharness/bisect"
    )

    commits = parser.add_argument_group("commits")
    commits.add_argument("--setup", metavar="COMMAND", help="a build to run in each checkout")


def main(args: argparse.Namespace) -> int:
    for_releases = args.extra or args.find_links or args.index_url or args.no_index
    if args.setup if args.package else for_releases:
        raise ValueError("--setup is for commits; --with and the index options need --package")
    releases = _releases(args) if args.package else None
    case, backends = _find_case(args.case, releases.name if releases else None, args.grad_backend)
    settings = Settings(args.grad_device, args.grad_seed, args.grad_fuzz, strict=True)
    file = case.origin.path.resolve()
    probes = [Probe(file, case.name, backend, settings, args.check) for backend in backends]
    with tempfile.TemporaryDirectory(prefix="gradharness-bisect-") as scratch:
        bisect(releases or Commits(Path(scratch), args.setup), args.good, args.bad, probes)
    return 0


def _releases(args: argparse.Namespace) -> Releases:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = args.cache_dir or caches / "gradharness" / "bisect"
    index_options = [
        *([f"--find-links={args.find_links}"] if args.find_links else []),
        *([f"--default-index={args.index_url}"] if args.index_url else []),
        *(["--no-index"] if args.no_index else []),
    ]
    return Releases(args.package, args.extra, Environments(cache.resolve(), index_options))


def _find_case(
    text: str, package: str | None, backend: str | None
) -> tuple[Case, list[BackendName]]:
    """Return the case and its backends for NAME, FILE or FILE::NAME. NAME may end in [BACKEND]."""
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
    # Every backend depends on NumPy, so that package selects none.
    return backend != "numpy" and bool(re.fullmatch(rf"{backend}(lib|-cuda.*)?", package or ""))


def _named(name: str, paths: Sequence[Path]) -> Case:
    """Return the named case. With no name: the only case, or the one named after the file."""
    loaded, errors = load_all(paths)
    cases, broken = {case.name: case for case in loaded}, list(map(str, errors))
    if not name and len(loaded) == 1 and not errors:
        return loaded[0]
    if case := cases.get(name or paths[0].stem):
        return case
    where = ", ".join(map(str, paths))
    if not cases:
        raise ValueError("\n".join(broken))
    if not name:
        raise ValueError(f"write {where}::NAME, where NAME is one of {', '.join(cases)}")
    close = get_close_matches(name, cases, n=1)
    hint = f"did you mean {close[0]}?" if close else "give its file as FILE::NAME"
    raise ValueError("\n".join([f"no case in {where} is named {name!r}; {hint}", *broken]))
