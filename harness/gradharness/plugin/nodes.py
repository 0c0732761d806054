"""Case items as pytest's test items."""

import os
import shlex
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from gradharness.backends.protocol import Backend
from gradharness.cases.discovery import bundled_cases, shown_path
from gradharness.cases.errors import CaseError
from gradharness.core.errors import Unavailable
from gradharness.core.findings import error_result
from gradharness.core.results import NOWHERE, CaseInfo, Result
from gradharness.core.source_lines import Site, raising_site
from gradharness.plugin import options
from gradharness.plugin.loading import load_backend
from gradharness.plugin.watchdog import TimedOut, Watchdog
from gradharness.report.paths import with_shown_paths
from gradharness.suite.items import Item, judge, run_item, skipped_result

_FRAMES_SHOWN = 12
_NO_CATCH = (
    "such an end catches a bug only if it has `caught_by: error`, its `match` fits, "
    "and the run without it finished clean"
)
WATCHDOG = pytest.StashKey[Watchdog]()


class CaseItem(pytest.Item):
    backend: Backend | None = None
    result: Result | None = None
    # Tells the controller which death of this worker would catch the bug; None stands for none.
    await_death: Callable[[str | None], None] | None = None
    _excusable = False

    def __init__(self, *, item: Item, **node: Any) -> None:
        super().__init__(**node)
        self.item = item

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.case_info.line - 1, self.name

    @property
    def case_info(self) -> CaseInfo:
        return replace(self.item.case.info(), file=shown_path(self.path, self.config.rootpath))

    def setup(self) -> None:
        """Load the framework here, outside the time limit."""
        device = options.settings(self.config).device
        if self.item.case.slow and not self._slow_was_asked_for():
            self.result = self.unrun("slow: add --grad-slow to run it")
            return
        try:
            self.backend = load_backend(self.item.backend, device)
        except Unavailable as error:
            self.result = self.unrun(str(error))
            if device == "cuda":
                self.result = replace(self.result, outcome="failed")
                self.session.shouldfail = (
                    f"--grad-device=cuda needs a GPU for every selected backend, but {error}"
                )

    def unrun(self, reason: str) -> Result:
        """The result of this item, skipped before its backend was loaded."""
        device = options.settings(self.config).device
        where = NOWHERE if device == "auto" else device
        backend = self.item.backend
        return self.named(Result(backend=backend, device=where, outcome="skipped", reason=reason))

    def _slow_was_asked_for(self) -> bool:
        option, name = self.config.option, self.item.case.name
        named = option.grad_case or any(name in arg.partition("::")[2] for arg in self.config.args)
        return bool(option.grad_slow or named or name in option.keyword)

    def runtest(self) -> None:
        if self.backend is None:
            return
        timeout, started, folder = self.item.case.timeout, time.perf_counter(), Path.cwd()
        try:
            with self.config.stash[WATCHDOG].limit(None if self.config.option.usepdb else timeout):
                settings = options.settings(self.config)
                result = run_item(self.item, self.backend, settings, self._sheltered, self._excuse)
        except TimedOut as error:
            result = self.stopped(str(error), raising_site(error))
        except pytest.skip.Exception as skip:
            result = skipped_result(self.backend, str(skip))
        except pytest.fail.Exception as error:
            result = self.stopped(str(error), raising_site(error))
        except Exception:  # The runner has dealt with everything that the case raised.
            trace = traceback.format_exc(limit=-_FRAMES_SHOWN)
            fault = f"a fault in gradharness itself:\n{trace}"
            result = error_result(self.backend.name, self.backend.device, fault, None, "harness")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # such as asyncio's CancelledError
            result = self.stopped(repr(error), raising_site(error))
        finally:
            os.chdir(folder)
        self.result = self.named(replace(result, seconds=round(time.perf_counter() - started, 3)))

    def _excuse(self) -> None:
        self._excusable = True
        if self.await_death:
            self.await_death(None)

    def _sheltered(self, run_with_bug: Callable[[], Result]) -> Result:
        # What the clean run took must not count towards the bug's hanging.
        self.config.stash[WATCHDOG].restart()
        if self.await_death:
            self.await_death(self.item.awaited_error)
        try:
            return run_with_bug()
        except TimedOut as error:
            return self._error(str(error), raising_site(error))
        finally:
            if self.await_death:
                self.await_death(None)

    def stopped(self, message: str, site: Site | None = None) -> Result:
        """The result of this item, had it ended for this reason before its checks were done."""
        result = self._error(message, site)
        if self.item.kind == "bug":
            result = replace(result, reason=_NO_CATCH)
        settings = options.settings(self.config)
        return judge(self.item, result, settings) if self._excusable else result

    def _error(self, message: str, site: Site | None) -> Result:
        assert self.backend is not None
        site = site or Site(str(self.path), self.case_info.line)
        return error_result(self.backend.name, self.backend.device, message, site)

    def named(self, result: Result) -> Result:
        item = self.item
        result = replace(result, id=self.nodeid, case=item.case.name, kind=item.kind, bug=item.bug)
        return with_shown_paths(replace(result, rerun=self._rerun()), self.config.rootpath)

    def _rerun(self) -> str:
        config = self.config
        here, flags = config.invocation_params.dir, options.settings(config).as_options()
        program = ["gradharness", "run"] if config.option.grad_run else ["pytest"]
        if self.path.is_relative_to(here) and "[" not in str(self.path.relative_to(here)):
            return shlex.join([*program, f"{self.path.relative_to(here)}::{self.name}", *flags])
        where = [] if self.path.is_relative_to(bundled_cases()) else [str(self.path.parent)]
        which = [f"--grad-case={self.item.case.name}", f"--grad-backend={self.item.backend}"]
        return shlex.join([*program, *where, *which, *flags])


class BrokenCase(pytest.Item):
    """A failing item, since a collection error would keep every other file from running."""

    def __init__(self, *, error: CaseError, **node: Any) -> None:
        super().__init__(**node)
        shown = shown_path(self.path, self.config.rootpath)
        self.message = str(error).replace(str(self.path), shown)
        self._line = error.line

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._line - 1, f"{self.path.name} is not a valid case file"

    def runtest(self) -> None:
        pytest.fail(self.message, pytrace=False)
