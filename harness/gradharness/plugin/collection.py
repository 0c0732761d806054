"""Which files are cases, and which of their items a run takes."""

import difflib
import os
from collections.abc import Generator, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import pytest

from gradharness.cases.discovery import (
    bundled_cases,
    bundled_notice,
    is_case_file,
    may_hold_cases,
    shown_path,
)
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import Catalogue
from gradharness.plugin import options, sharding
from gradharness.plugin.loading import collector_paused
from gradharness.plugin.nodes import BrokenCase, CaseItem
from gradharness.suite.items import items_of


class Collection:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._catalogue = Catalogue()
        self._folders = options.case_folders(config)
        self._entered_for_cases: set[Path] = set()
        if missing := [folder for folder in self._folders if not folder.exists()]:
            raise pytest.UsageError(f"`grad_cases` names {missing[0]}, which does not exist")
        self._notice: str | None = None
        if config.args_source != pytest.Config.ArgsSource.ARGS:
            self._add_default_paths()

    def _add_default_paths(self) -> None:
        config = self._config
        if config.option.grad_run:
            config.args = [str(folder) for folder in self._folders or [bundled_cases()]]
            self._notice = None if self._folders else bundled_notice()
        elif config.invocation_params.dir == config.rootpath:
            named = [config.rootpath / arg for arg in config.args]
            config.args += [
                str(folder)
                for folder in self._folders
                if not any(folder.is_relative_to(path) for path in named)
            ]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        """Before the wait, and also with -q, which hides pytest's header."""
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if self._notice and terminal and not hasattr(self._config, "workerinput"):
            terminal.write_line(self._notice, yellow=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with collector_paused():
            return (yield)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        config, path = self._config, collection_path
        # `gradharness run` takes no Python tests, nor the shrunk cases of earlier runs.
        if config.option.grad_run and (path.suffix == ".py" or path == options.report_dir(config)):
            return True
        holds_cases = any(folder.is_relative_to(path) for folder in self._folders)
        shut = not self._entered_for_cases.isdisjoint(path.parents)
        if shut and not (holds_cases or self._in_case_folder(path)):
            return True
        # pytest passes over `dist` and `build` in silence, yet cases may lie in either.
        if not _passed_over(path, config.getini("norecursedirs")):
            return None
        if self._in_case_folder(path):
            return False if holds_cases or may_hold_cases(path) else None
        if holds_cases:
            self._entered_for_cases.add(path)
            return False
        return None

    def _in_case_folder(self, path: Path) -> bool:
        return self._config.option.grad_run or any(map(path.is_relative_to, self._folders))

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> "CaseFile | None":
        wanted = self._in_case_folder(file_path) or parent.session.isinitpath(file_path)
        if not (wanted and is_case_file(file_path)):
            return None
        nodeid = shown_path(file_path, self._config.rootpath)
        return CaseFile.from_parent(
            parent, path=file_path, nodeid=nodeid, catalogue=self._catalogue
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        broken = [item for item in items if isinstance(item, BrokenCase)]
        self._check_case_names(broken)
        chosen = [item for item in items if self._chosen(item)]
        if chosen and not broken and _has_cases(items) and not _has_cases(chosen):
            backends = " or ".join(self._config.option.grad_backend)
            raise pytest.UsageError(f"--grad-backend: no case runs on {backends}")
        self._keep(items, chosen)
        yield
        if not items:
            # What was asked for may be in a file that cannot be read; say so, not "no tests ran".
            items += broken
        elif self._config.option.grad_shard:
            self._keep(items, sharding.deal(self._config, items))

    def _check_case_names(self, broken: list[BrokenCase]) -> None:
        for name in self._config.option.grad_case or ():
            if name not in self._catalogue.files:
                close = difflib.get_close_matches(name, self._catalogue.files, n=1)
                hints = [f"Did you mean {match}?" for match in close]
                hints += [f"It may be in a broken file: {item.message}" for item in broken]
                raise pytest.UsageError(" ".join([f"no case is named {name!r}.", *hints]))

    def _chosen(self, node: pytest.Item) -> bool:
        names, backends = self._config.option.grad_case, self._config.option.grad_backend
        if not isinstance(node, CaseItem):
            return not names
        item = node.item
        return (not names or item.case.name in names) and (not backends or item.backend in backends)

    def _keep(self, items: list[pytest.Item], kept: list[pytest.Item]) -> None:
        if len(kept) < len(items):
            self._config.hook.pytest_deselected(items=list(set(items) - set(kept)))
            items[:] = kept


def _passed_over(path: Path, globs: list[str]) -> bool:
    """As pytest reads `norecursedirs`: a pattern with a slash is for the end of the whole path."""
    return any(
        fnmatch(str(path), f"*{os.sep}{glob}") if "/" in glob else fnmatch(path.name, glob)
        for glob in globs
    )


def _has_cases(items: list[pytest.Item]) -> bool:
    return any(isinstance(item, CaseItem) for item in items)


class CaseFile(pytest.File):
    def __init__(self, *, catalogue: Catalogue, **node: Any) -> None:
        super().__init__(**node)
        self._catalogue = catalogue

    def collect(self) -> Iterator[pytest.Item]:
        self.add_marker("grad_case")
        config = self.config
        cache = config.cache.mkdir("gradharness") if hasattr(config, "cache") else None
        settings = options.settings(config)
        for entry in self._catalogue.load(self.path, cache):
            if isinstance(entry, CaseError):
                yield BrokenCase.from_parent(self, name=f"line-{entry.line}", error=entry)
                continue
            for item in items_of(entry, settings):
                yield CaseItem.from_parent(self, **self._named(item.name), item=item)

    def _named(self, name: str) -> dict[str, str]:
        """With its id spelt out: one that pytest 9.2 derives is not found again by `--lf`."""
        return {"name": name, "nodeid": f"{self.nodeid}::{name}"}
