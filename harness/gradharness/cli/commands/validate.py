"""Check that case files are well formed, without running them. Loads no framework."""

import argparse

from gradharness.cli.commands import _paths


def configure(parser: argparse.ArgumentParser) -> None:
    _paths.configure(parser)


def main(args: argparse.Namespace) -> int:
    cases, errors = _paths.load(args)
    for error in errors:
        print(error)
    print(f"{len(cases):,} valid, {len(errors):,} broken")
    return 1 if errors else 0
