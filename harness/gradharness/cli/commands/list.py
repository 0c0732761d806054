"""List cases, with their backends and titles. Loads no framework."""

import argparse
import sys

from gradharness.cli.project import add_path_arguments, load_cases

configure = add_path_arguments


def main(args: argparse.Namespace) -> int:
    cases, errors = load_cases(args.paths)
    rows = [(case.name, ",".join(case.backends), " ".join(case.title.split())) for case in cases]
    name_width, backends_width = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
    for name, backends, title in rows:
        print(f"{name:{name_width}}  {backends:{backends_width}}  {title}")
    for error in errors:
        print(error, file=sys.stderr)
    return 1 if errors else 0
