"""Time limits for items, and the stack dump that a crashed or hung process leaves."""

import faulthandler
import math
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

_MAX_SECONDS = 1e6  # The timers overflow not far beyond this.
_GRACE_SECONDS = 5.0  # from raising TimedOut until the process is ended


class TimedOut(BaseException):
    """Raised in an item that runs too long. The user's `except Exception` cannot swallow it."""


class Watchdog:
    """Limits each item's time. A worker dumps its stack to `stack_file`, others to stderr."""

    def __init__(self, *, in_worker: bool) -> None:
        self._stderr = self._output = os.dup(2)  # before pytest captures it
        self._seconds: float | None = None
        # The alarm that was set when the item began, as by pytest-timeout.
        self._outer_deadline = math.inf
        self._outer_handler: Any = None
        self.stack_file: str | None = None
        if in_worker:
            self._output, self.stack_file = tempfile.mkstemp(prefix="gradharness-stack-")

    def close(self) -> None:
        if self.stack_file is not None:
            os.close(self._output)
            Path(self.stack_file).unlink(missing_ok=True)

    @contextmanager
    def limit(self, seconds: float | None) -> Iterator[None]:
        """Raise `TimedOut` after `seconds`, and end the process if native code does not return."""
        self._seconds = seconds if seconds is not None and seconds < _MAX_SECONDS else None
        with ExitStack() as stack:
            if self.stack_file is not None:
                faulthandler.enable(self._output)
                stack.callback(faulthandler.enable, self._stderr)
            if self._seconds is not None:
                stack.callback(faulthandler.cancel_dump_traceback_later)
                if _has_alarm():
                    remaining, _ = signal.setitimer(signal.ITIMER_REAL, 0)
                    self._outer_deadline = time.monotonic() + (remaining or math.inf)
                    self._outer_handler = signal.getsignal(signal.SIGALRM)
                    stack.callback(self._set_alarm, math.inf)
            self.restart()
            yield

    def restart(self) -> None:
        """Start the time of the enclosing `limit` again."""
        if self._seconds is not None:
            limit = self._seconds + _GRACE_SECONDS
            faulthandler.dump_traceback_later(limit, exit=True, file=self._output)
            if _has_alarm():
                self._set_alarm(self._seconds)

    def _set_alarm(self, seconds: float) -> None:
        """Set our alarm or the outer one, whichever is due first. A process has only one."""
        outer = self._outer_deadline - time.monotonic()
        ours_first = seconds < outer or (outer <= 0 and seconds < math.inf)
        delay = seconds if ours_first else outer
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, self._time_out if ours_first else self._outer_handler)
        if 0 < delay < math.inf:
            signal.setitimer(signal.ITIMER_REAL, delay)

    def _time_out(self, *_: object) -> None:
        raise TimedOut(f"timed out after {self._seconds:g} s")


def _has_alarm() -> bool:
    return hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
