"""Collecting case files, and selecting their items by name, backend and shard."""

import difflib
import hashlib
import os
from collections.abc import Generator, Iterator
from contextlib import suppress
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
from gradharness.plugin import options
from gradharness.plugin.items import BrokenCase, CaseItem, gc_paused
from gradharness.suite.items import items_of

SHARD_DIGEST = pytest.StashKey[str]()  # of the list of tests that was split into shards


class Collection:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._catalogue = Catalogue()
        self._folders = options.case_folders(config)
        self._report_dir = options.report_dir(config, config.option)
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
        """Print the notice before collection starts, even with -q, which hides pytest's header."""
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if self._notice and terminal and not hasattr(self._config, "workerinput"):
            terminal.write_line(self._notice, yellow=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with gc_paused(self._config):
            return (yield)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        config, path = self._config, collection_path
        # `gradharness run` takes no Python tests, nor the shrunk cases of earlier runs.
        if config.option.grad_run and (path.suffix == ".py" or path == self._report_dir):
            return True
        holds_cases = any(folder.is_relative_to(path) for folder in self._folders)
        only_for_cases = not self._entered_for_cases.isdisjoint(path.parents)
        if only_for_cases and not (holds_cases or self._in_case_folder(path)):
            return True
        # pytest silently skips folders such as `dist` and `build`, which may hold cases.
        if not _matches_norecursedirs(path, config.getini("norecursedirs")):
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
            # The case that was asked for may be in a broken file, so show those.
            items += broken
        elif self._config.option.grad_shard:
            self._keep(items, self._shard(items))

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

    def _shard(self, items: list[pytest.Item]) -> list[pytest.Item]:
        """Return this shard's items. Whole cases go to each in turn, so all get every backend."""
        part, parts = self._config.option.grad_shard
        keys = [n.item.case.name if isinstance(n, CaseItem) else n.nodeid for n in items]
        # Sorted, since `--ff` or another plugin may order the items differently on each machine.
        units = sorted(set(keys))
        digest = hashlib.sha256(ascii(units).encode()).hexdigest()[:12]
        self._config.stash[SHARD_DIGEST] = digest
        getattr(self._config, "workeroutput", {})["grad_shard_digest"] = digest
        ours = set(units[part - 1 :: parts])
        return [node for node, key in zip(items, keys, strict=True) if key in ours]

    def _keep(self, items: list[pytest.Item], kept: list[pytest.Item]) -> None:
        if len(kept) < len(items):
            self._config.hook.pytest_deselected(items=list(set(items) - set(kept)))
            items[:] = kept


def _matches_norecursedirs(path: Path, globs: list[str]) -> bool:
    """Match as pytest does: a pattern with a slash applies to the end of the whole path."""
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
        config, cache = self.config, None
        with suppress(OSError):  # The cache only saves time.
            cache = config.cache.mkdir("gradharness") if hasattr(config, "cache") else None
        settings = options.settings(config)
        for entry in self._catalogue.load(self.path, cache):
            if isinstance(entry, CaseError):
                yield BrokenCase.from_parent(self, name=f"line-{entry.line}", error=entry)
                continue
            for item in items_of(entry, settings):
                # `--lf` does not find an id again that pytest 9.2 derived itself.
                nodeid = f"{self.nodeid}::{item.name}"
                yield CaseItem.from_parent(self, name=item.name, nodeid=nodeid, item=item)
