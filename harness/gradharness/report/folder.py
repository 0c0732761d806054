"""The folder that a report goes to: its lock, and which of its files gradharness may replace.

The plugin imports this before a project's conftest.py, so it must not import NumPy or pydantic.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

RESULTS, PAGE, SUMMARY, JOURNAL = "results.json", "index.html", "summary.md", "journal.jsonl"

# How each file begins when gradharness wrote it.
_RUN = rb'\s*\{\s*"format":\s*\d+,\s*"environment":\s*\{\s*"python"'
_SIGNATURES = {
    RESULTS: _RUN,
    JOURNAL: _RUN,
    PAGE: rb"(?s)<!doctype html>.*gradharness</title> <style>",
    SUMMARY: rb"## \S+ gradharness: ",
}
_SIGNATURE_BYTES = 4096
_WAY_OUT = "choose another folder with --grad-report=DIR"


class ReportFolder:
    """A report folder. The operating system releases its lock if the process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # A case may change the working directory.
        self._lock = FileLock(self.path / ".gradharness.lock", blocking=False)
        self._hidden: list[Path] = []

    def claim(self) -> None:
        """Lock the folder. Raise ValueError if it is in use or holds someone else's report."""
        try:
            self._refuse_foreign(*_SIGNATURES)
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"another run is writing to {self.path}: {_WAY_OUT}") from None
        except OSError as error:
            cause = f"--grad-report: cannot write to {self.path}: {error.strerror}"
            raise ValueError(cause) from None

    def release(self) -> None:
        self._lock.release(force=True)

    def hide_report(self) -> None:
        """Rename the last report, so that a run that dies early is not taken to have passed.

        Errors are left for `claim` to raise, since this run may turn out to have no case.
        """
        with suppress(OSError):
            if any(map(self._is_ours, _SIGNATURES)):
                self._lock.acquire()
                for name in filter(self._is_ours, _SIGNATURES):
                    self._hidden.append((self.path / name).replace(self._hidden_path(name)))

    def restore_report(self) -> None:
        """Undo `hide_report`."""
        while self._hidden:
            file = self._hidden.pop()
            file.replace(self.path / file.name.removeprefix(".previous-"))
        self.release()

    def write(self, name: str, text: str) -> None:
        self._refuse_foreign(name)  # A test or another plugin may have written it during the run.
        write_atomically(self.path / name, text)

    def remove(self, *names: str) -> None:
        for name in names:
            self._hidden_path(name).unlink(missing_ok=True)
            if self._is_ours(name):
                (self.path / name).unlink()

    def _hidden_path(self, name: str) -> Path:
        return self.path / f".previous-{name}"

    def _is_ours(self, name: str) -> bool:
        if not (self.path / name).is_file():
            return False
        with (self.path / name).open("rb") as file:
            return bool(re.match(_SIGNATURES[name], file.read(_SIGNATURE_BYTES)))

    def _refuse_foreign(self, *names: str) -> None:
        if foreign := [n for n in names if os.path.lexists(self.path / n) and not self._is_ours(n)]:
            raise ValueError(
                f"{self.path} holds {', '.join(foreign)}, which gradharness did not write and "
                f"will not replace: {_WAY_OUT}"
            )


def write_atomically(path: Path, text: str) -> None:
    """Write a file so that a reader sees the old text or the new. An OSError names `path`."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(printable(text).encode())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def printable(text: str) -> str:
    """Escape lone surrogates, which is how a file name that is not UTF-8 reaches Python."""
    return text.encode(errors="backslashreplace").decode()
