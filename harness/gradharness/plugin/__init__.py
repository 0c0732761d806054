"""The pytest plugin. It does nothing, and imports little, until a project opts in.

PYTEST_DONT_REWRITE: `gradharness run` imports this before pytest starts, which pytest warns of.
"""

import sys
from collections.abc import Generator, Sequence
from importlib.machinery import ModuleSpec, PathFinder

import pytest

from gradharness.plugin import options


class _WithoutRewriting:
    """Imports our modules from their bytecode. pytest would recompile them to rewrite asserts."""

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("gradharness.") else None


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)
    parser.getgroup("gradharness").addoption(
        "--grad-simulate-cuda",
        action="store_true",
        help="with no GPU, give torch two simulated ones before any test is imported",
    )


def _simulate_cuda_if_asked(config: pytest.Config, option: object) -> None:
    if getattr(option, "grad_simulate_cuda", False):
        from gradharness.plugin import simulated_cuda

        simulated_cuda.start(config)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Hide the last report while conftest.py loads, in case the run dies there."""
    option = early_config.known_args_namespace
    _simulate_cuda_if_asked(early_config, option)
    if not options.expects_report(early_config, option):
        return (yield)

    from gradharness.report.folder import ReportFolder

    folder = ReportFolder(options.report_dir(early_config, option))
    folder.hide_report()
    try:
        yield
        folder.restore_report()
    finally:
        folder.release()


def pytest_configure(config: pytest.Config) -> None:
    _simulate_cuda_if_asked(config, config.option)  # if a conftest.py loaded this plugin
    options.refuse_if_idle(config)
    if not options.has_opted_in(config):
        return

    sys.meta_path.insert(0, finder := _WithoutRewriting())
    config.add_cleanup(lambda: sys.meta_path.remove(finder))

    from gradharness.plugin.accepting import load_ratchet
    from gradharness.plugin.adoption import Adoption
    from gradharness.plugin.calls import Calls
    from gradharness.plugin.collection import Collection
    from gradharness.plugin.controller import Controller
    from gradharness.plugin.items import Running
    from gradharness.suite.worker_resources import take_share

    config.addinivalue_line("markers", "grad_case: an item of a gradharness case file")
    load_ratchet(config)
    if config.option.grad_adopt:
        config.add_cleanup(Adoption().close)
    config.pluginmanager.register(Calls(config), "gradharness-calls")
    config.pluginmanager.register(Collection(config), "gradharness-collection")
    config.pluginmanager.register(Running(config), "gradharness-running")
    if worker := getattr(config, "workerinput", None):
        number = "".join(filter(str.isdecimal, worker["workerid"]))
        take_share(int(number or 0), worker["workercount"])
    elif not options.is_dry_run(config.option):
        config.pluginmanager.register(Controller(config), "gradharness-controller")
