"""The command-line options."""

import argparse
import os
from pathlib import Path
from typing import Any

import pytest

from gradharness.cases.discovery import is_case_file
from gradharness.core.names import ACCEPTED_FILE, BACKENDS, CHECK_NAMES, DEVICE_CHOICES
from gradharness.suite.settings import Settings


def _backends(text: str) -> list[str]:
    names = [name.strip().lower().replace("pytorch", "torch") for name in text.split(",")]
    if unknown := [name for name in names if name not in BACKENDS]:
        raise argparse.ArgumentTypeError(
            f"unknown backend {unknown[0]!r}: expected some of {', '.join(BACKENDS)}"
        )
    return names


def _checks(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in CHECK_NAMES]:
        raise argparse.ArgumentTypeError(
            f"unknown check {unknown[0]!r}: expected some of {', '.join(CHECK_NAMES)}"
        )
    return names


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, not {text!r}")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    part, _, parts = text.partition("/")
    if not (part.isdecimal() and parts.isdecimal() and 1 <= int(part) <= int(parts)):
        raise argparse.ArgumentTypeError(f"expected K/N with K from 1 to N, not {text!r}")
    return int(part), int(parts)


OPTIONS: dict[str, dict[str, Any]] = {
    "backend": {
        "type": _backends,
        "action": "extend",
        "metavar": "A,B",
        "help": f"run only these of {', '.join(BACKENDS)}",
    },
    "case": {"action": "append", "metavar": "NAME", "help": "run only the case of this very name"},
    "device": {
        "choices": DEVICE_CHOICES,
        "help": "auto (the default): the GPU if there is one, else sim; cuda: fail without a GPU; "
        "cpu: host arrays and no guards",
    },
    "fuzz": {"type": _count, "metavar": "N", "help": "draws for each fuzz item; 0 for none"},
    "seed": {"type": _count, "metavar": "N", "help": "the seed of all draws (default: 0)"},
    "report": {"metavar": "DIR", "help": "where the report goes (default: reports)"},
    "strict": {
        "action": "store_true",
        "help": "ignore `known` and accepted findings; fail what is undecided or `sim` cannot run",
    },
    "baseline": {"metavar": "FILE", "help": "an earlier results.json to compare with"},
    "shard": {"type": _shard, "metavar": "K/N", "help": "run the Kth of N parts of the cases"},
    "slow": {"action": "store_true", "help": "also run the cases marked `slow`"},
    "adopt": {
        "action": "store_true",
        "help": "run the checks in every call of gradcheck, gradgradcheck and check_grads",
    },
    "accept": {
        "action": "store_true",
        "help": f"write today's findings of placement to {ACCEPTED_FILE}",
    },
    "accept-check": {
        "type": _checks,
        "action": "extend",
        "metavar": "A,B",
        "help": "as --grad-accept, and also the findings of these checks, such as gradient",
    },
    # Set by `gradharness run`: the paths given are case folders, and nothing else is collected.
    "run": {"action": "store_true", "help": argparse.SUPPRESS},
}
_FOR_CASES_ALONE = ("backend", "case", "fuzz", "slow")
RATCHET: pytest.StashKey[Any] = pytest.StashKey()


def declare(parser: pytest.Parser) -> None:
    parser.addini("grad_cases", "folders of gradharness case files", type="paths")
    group = parser.getgroup("gradharness", "gradient regression cases")
    for name, details in OPTIONS.items():
        group.addoption(f"--grad-{name}", default=None, **details)


def settings(config: pytest.Config) -> Settings:
    option = config.option
    return Settings(
        option.grad_device or "auto",
        option.grad_seed or 0,
        option.grad_fuzz,
        bool(option.grad_strict),
        ratchet=config.stash.get(RATCHET, None),
    )


def case_folders(config: pytest.Config) -> list[Path]:
    """Return the `grad_cases` folders, with `..` resolved as in pytest's own paths."""
    return [Path(os.path.normpath(folder)) for folder in config.getini("grad_cases")]


def has_cases(config: pytest.Config) -> bool:
    return bool(config.getini("grad_cases") or config.option.grad_run)


def is_accepting(config: pytest.Config) -> bool:
    return bool(config.option.grad_accept or config.option.grad_accept_check)


def always_reports(config: pytest.Config, option: argparse.Namespace) -> bool:
    """Return whether the run writes a report even if it meets no case, check or guard."""
    has_folders = config.getini("grad_cases") or option.grad_run
    return bool(option.grad_adopt or (option.grad_report and not has_folders))


def has_opted_in(config: pytest.Config) -> bool:
    asked = always_reports(config, config.option) or is_accepting(config)
    return has_cases(config) or asked or (config.rootpath / ACCEPTED_FILE).is_file()


def refuse_if_idle(config: pytest.Config) -> None:
    """Raise if a --grad option was given that would do nothing, while the run passes."""
    idle = () if has_cases(config) else _FOR_CASES_ALONE if has_opted_in(config) else OPTIONS
    for name in idle:
        if config.getoption(f"--grad-{name}") is not None:
            raise pytest.UsageError(
                f"--grad-{name} was given, but no `grad_cases` names a case folder in "
                f"{config.inipath or f'a configuration file of {config.rootpath}'}. Add that key, "
                "or use `gradharness run PATH`; for tests in Python, add --grad-adopt or "
                "--grad-report=DIR. If this is the wrong project, write paths with =: after a "
                "space, pytest looks for its root there."
            )


def report_dir(config: pytest.Config, option: argparse.Namespace) -> Path:
    """Return the report folder. `option` is `config.option`, or what has been parsed so far."""
    given = option.grad_report
    return config.invocation_params.dir / given if given else config.rootpath / "reports"


def is_dry_run(option: argparse.Namespace) -> bool:
    return any(getattr(option, name, False) for name in ("collectonly", "setuponly", "setupplan"))


def expects_report(config: pytest.Config, option: argparse.Namespace) -> bool:
    """Return whether the options ask for a report, or the paths can include a case."""
    if is_dry_run(option):
        return False
    if always_reports(config, option):
        return True
    here, folders = config.invocation_params.dir, case_folders(config)
    paths = [Path(os.path.normpath(here / arg.partition("::")[0])) for arg in option.file_or_dir]
    return option.grad_run or any(
        is_case_file(path) or path.is_relative_to(folder) or folder.is_relative_to(path)
        for folder in folders
        for path in paths or [folder]
    )
