"""Write a working, commented case to start from."""

import argparse
import json
import os
import shlex
from importlib.resources import files
from pathlib import Path

from gradharness.cases.discovery import is_case_file
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import load_bytes
from gradharness.cli.project import configured_folders
from gradharness.report.folder import write_atomically


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        metavar="NAME",
        help="the case's name, to go in the project's case folder (else cases/), or a path",
    )


def main(args: argparse.Namespace) -> int:
    path = Path(args.name if is_case_file(Path(args.name)) else f"{args.name}.yaml")
    if len(path.parts) == 1 and not args.name.startswith("./"):
        path = next(iter(configured_folders()), Path("cases")) / path
    template = files("gradharness.cli.commands").joinpath("new.yaml").read_text(encoding="utf-8")
    text = template.replace("NAME", json.dumps(path.stem, ensure_ascii=False))
    if not is_case_file(path):
        raise ValueError(f"{path.stem!r} cannot name a case: it starts with a dot")
    if isinstance(error := load_bytes(text.encode(), path)[0], CaseError):
        raise ValueError(str(error))
    if os.path.lexists(path):
        raise ValueError(f"{path} exists already, and was left as it is")
    write_atomically(path, text)
    print(f"wrote {path}\nrun it with: gradharness run {shlex.quote(str(path))}")
    return 0
