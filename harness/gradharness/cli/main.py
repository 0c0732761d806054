"""Parsing the command line and calling a subcommand."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

COMMANDS = ("run", "new", "list", "validate", "schema", "doctor", "fuzz", "report", "bisect")
_USAGE_ERROR, _INTERRUPTED = 4, 2  # pytest's exit codes


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may lack a character.
    try:
        if arguments[:1] == ["run"] and not {"-h", "--help"} & set(arguments):
            # argparse cannot pass on options that it does not know, in order and untouched.
            args = _parser(["run"]).parse_args(["run"])
            args.arguments = arguments[1:]
        else:
            named = [command for command in COMMANDS if command in arguments[:1]]
            args = _parser(named or COMMANDS).parse_args(arguments)
        return int(args.main(args))
    except (ValueError, OSError) as error:
        print(f"gradharness: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit with pytest's code for a usage error. argparse's 2 would mean "interrupted"."""
        self.exit(_USAGE_ERROR, f"{self.format_usage()}{self.prog}: error: {message}\n")


def _parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="gradharness", description="Gradient regression tests with device guards on."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in commands:
        module = import_module(f"gradharness.cli.commands.{name}")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(subparser)
        subparser.set_defaults(main=module.main)
    return parser
