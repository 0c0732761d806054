"""Find the release of a package, or the commit, at which a case starts or stops failing."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from gradharness.core.names import BACKENDS, CHECK_NAMES
from gradharness.plugin.options import OPTIONS

if TYPE_CHECKING:
    from gradharness.cli.bisect.releases import Releases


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
    from gradharness.cli.bisect.commits import Commits
    from gradharness.cli.bisect.probe import Probe
    from gradharness.cli.bisect.search import hunt
    from gradharness.cli.bisect.target import find_case
    from gradharness.suite.settings import Settings

    for_releases = args.extra or args.find_links or args.index_url or args.no_index
    if args.setup if args.package else for_releases:
        raise ValueError("--setup is for commits; --with and the index options need --package")
    releases = _releases(args) if args.package else None
    case, backends = find_case(args.case, releases.name if releases else None, args.grad_backend)
    settings = Settings(args.grad_device, args.grad_seed, args.grad_fuzz, strict=True)
    file = case.origin.path.resolve()
    probes = [Probe(file, case.name, backend, settings, args.check) for backend in backends]
    with tempfile.TemporaryDirectory(prefix="gradharness-bisect-") as scratch:
        hunt(releases or Commits(Path(scratch), args.setup), args.good, args.bad, probes)
    return 0


def _releases(args: argparse.Namespace) -> "Releases":
    from gradharness.cli.bisect.environments import Environments
    from gradharness.cli.bisect.releases import Releases

    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = args.cache_dir or caches / "gradharness" / "bisect"
    index_options = [
        *([f"--find-links={args.find_links}"] if args.find_links else []),
        *([f"--default-index={args.index_url}"] if args.index_url else []),
        *(["--no-index"] if args.no_index else []),
    ]
    return Releases(args.package, args.extra, Environments(cache.resolve(), index_options))
