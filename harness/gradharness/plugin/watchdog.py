"""Ending an item that runs too long, and leaving word of where a dying process was."""

import faulthandler
import os
import re
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gradharness.sites import Site

_FOREVER = 1e6  # seconds; the timers overflow not far beyond
_GRACE = 5.0  # seconds for the polite way to work


class TimedOut(BaseException):
    """Not an Exception, so that the user's `except Exception` cannot swallow it."""


class Watchdog:
    """A worker's last stack goes to `stack_file`, for the controller; anyone else's to stderr."""

    def __init__(self, *, in_worker: bool) -> None:
        self._stderr = self._output = os.dup(2)  # before pytest captures it
        self.stack_file: str | None = None
        if in_worker:
            self._output, self.stack_file = tempfile.mkstemp(prefix="gradharness-stack-")

    def close(self) -> None:
        if self.stack_file is not None:
            os.close(self._output)
            Path(self.stack_file).unlink(missing_ok=True)

    @contextmanager
    def limit(self, seconds: float | None) -> Iterator[None]:
        """Raise `TimedOut` in Python code; end the process if native code will not come back."""
        with ExitStack() as stack:
            if self.stack_file is not None:
                faulthandler.enable(self._output)
                stack.callback(faulthandler.enable, self._stderr)
            if seconds is not None and seconds < _FOREVER:
                faulthandler.dump_traceback_later(seconds + _GRACE, exit=True, file=self._output)
                stack.callback(faulthandler.cancel_dump_traceback_later)
                stack.enter_context(_alarm(seconds))
            yield


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    if not hasattr(signal, "SIGALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def ring(*_: object) -> None:
        raise TimedOut

    previous = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def post_mortem(stack_file: str, case_file: str, timeout: float) -> tuple[str, Site | None]:
    """Why a worker died, and on which line of the case, as far as its last stack tells."""
    try:
        stack = Path(stack_file).read_text(errors="replace")
        Path(stack_file).unlink()
    except OSError:
        stack = ""  # The worker was on another machine.
    if stack.startswith("Timeout"):
        message = f"timed out after {timeout:g} s in native code, so its worker was ended"
    else:
        cause = re.match(r"Fatal Python error: (.*)", stack)
        message = "the worker process died" + (f" ({cause[1]})" if cause else "")
    # faulthandler escapes what is not ASCII.
    escaped = case_file.encode("ascii", "backslashreplace").decode()
    line = re.search(rf'File "{re.escape(escaped)}", line (\d+)', stack)
    return message, Site(case_file, int(line[1])) if line else None
