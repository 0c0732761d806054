"""The PATH arguments that `list` and `validate` share."""

import argparse
from pathlib import Path

from gradharness.cases.errors import CaseError
from gradharness.cases.schema import Case
from gradharness.catalogue import Catalogue
from gradharness.discovery import bundled_cases, case_files, configured_folders


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="case files and folders (default: the project's `grad_cases`, else the bundled cases)",
    )


def load(args: argparse.Namespace) -> tuple[list[Case], list[CaseError]]:
    paths, catalogue = args.paths or configured_folders() or [bundled_cases()], Catalogue()
    entries = [entry for file in dict.fromkeys(case_files(paths)) for entry in catalogue.load(file)]
    if not entries:
        raise ValueError(f"no case is in {', '.join(map(str, paths))}")
    return (
        [entry for entry in entries if isinstance(entry, Case)],
        [entry for entry in entries if isinstance(entry, CaseError)],
    )
