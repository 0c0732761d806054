"""Check that case files are well formed, without running them. Loads no framework."""

import argparse

from gradharness.cli.project import add_path_arguments, load_cases

configure = add_path_arguments


def main(args: argparse.Namespace) -> int:
    cases, errors = load_cases(args.paths)
    for error in errors:
        print(error)
    print(f"{len(cases):,} valid, {len(errors):,} broken")
    return 1 if errors else 0
