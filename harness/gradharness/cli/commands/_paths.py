"""The PATH arguments that `list` and `validate` share."""

import argparse
import sys
from pathlib import Path

from gradharness.cases.discovery import bundled_cases, bundled_notice
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import load_all
from gradharness.cases.schema.case import Case
from gradharness.cli.project import configured_folders


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="case files and folders (default: the project's `grad_cases`, else the bundled cases)",
    )


def load(args: argparse.Namespace) -> tuple[list[Case], list[CaseError]]:
    if not (paths := args.paths or configured_folders()):
        print(bundled_notice(), file=sys.stderr)
    return load_all(paths or [bundled_cases()])
