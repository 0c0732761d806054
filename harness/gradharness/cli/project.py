"""Finding the cases of the project around the working directory."""

import argparse
import sys
from pathlib import Path

from gradharness.cases.discovery import bundled_cases, bundled_notice
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import load_all
from gradharness.cases.schema.case import Case


def add_path_arguments(parser: argparse.ArgumentParser) -> None:
    text = "case files and folders (default: the project's `grad_cases`, else the bundled cases)"
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help=text)


def load_cases(paths: list[Path]) -> tuple[list[Case], list[CaseError]]:
    """Load the cases at `paths`, or else the project's, or else the bundled ones."""
    if not (paths := paths or configured_folders()):
        print(bundled_notice(), file=sys.stderr)
    return load_all(paths or [bundled_cases()])


def configured_folders() -> list[Path]:
    """Return the project's `grad_cases`. pytest is started to find its configuration file."""
    import pytest

    from gradharness.plugin.options import case_folders

    folders: list[Path] = []

    class Reader:
        @pytest.hookimpl(tryfirst=True)
        def pytest_cmdline_main(self, config: pytest.Config) -> int:
            folders.extend(case_folders(config))
            return 0

    # Skip conftest.py and plugins, which may import a framework, and the keys that refer to them.
    cleared = ("addopts", "required_plugins", "filterwarnings")
    isolated = ["--noconftest", "--disable-plugin-autoload", *(f"-o{key}=" for key in cleared)]
    with pytest.MonkeyPatch.context() as environment:
        for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
            environment.delenv(name, raising=False)
        if pytest.main([*isolated, "-p", "gradharness.plugin"], plugins=[Reader()]):
            raise ValueError("pytest's configuration cannot be read: mend it, or give a path")
    return folders
