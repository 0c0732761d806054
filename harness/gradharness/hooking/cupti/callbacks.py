"""The callbacks that CUPTI calls, compiled from callbacks.c. They cannot be written in Python.

- CUPTI requests and returns buffers on any thread, while it holds its own lock. A Python callback
  would wait there for the GIL, and deadlock if the thread that holds the GIL calls the driver.
- After a driver-call callback, CUPTI reads its record of the subscriber again, without a lock.
  Unsubscribing frees that record, so every thread must have left the callback first. A thread that
  still waits for the GIL is inside too, and only C can count it.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

BUFFER_BYTES = 1 << 18

_STOP_TIMEOUT = 10.0  # seconds; a finalizer may stop forwarding from inside the callback itself
_POLL_EVERY = 1e-4
_Listener = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_char_p)


class CannotAudit(RuntimeError):
    """The CUDA driver cannot be traced now. The message gives the cause."""


class Callbacks:
    """The compiled callbacks. `listener` gets the correlation id and name of each driver call."""

    def __init__(self, listener: Callable[[int, bytes], None]) -> None:
        self._library, self._listener = _compile(), _Listener(listener)
        self._library.take_buffer.restype = ctypes.c_void_p
        self.buffer_requested = self._library.buffer_requested
        self.buffer_completed = self._library.buffer_completed
        self.driver_called = self._library.driver_called

    def filled_buffers(self) -> Iterator[tuple[int, int]]:
        """Yield the address and used size of each buffer, oldest first, and then free it."""
        used = ctypes.c_size_t()
        while address := self._library.take_buffer(ctypes.byref(used)):
            yield address, used.value
            self._library.release_buffer(ctypes.c_void_p(address))

    def start_forwarding(self) -> None:
        self._library.set_listener(self._listener)

    def stop_forwarding(self) -> None:
        """Stop calling the listener, and wait for the threads that are still in the callback."""
        self._library.set_listener(None)
        deadline = time.monotonic() + _STOP_TIMEOUT
        while self._library.threads_inside() and time.monotonic() < deadline:
            time.sleep(_POLL_EVERY)


def _compile() -> ctypes.CDLL:
    compiler = os.environ.get("CC") or "cc"
    flags = ["-shared", "-fPIC", "-pthread", f"-DBUFFER_BYTES={BUFFER_BYTES}"]
    try:
        with tempfile.TemporaryDirectory(prefix="gradharness-") as folder:
            source, built = str(Path(__file__).with_suffix(".c")), f"{folder}/callbacks.so"
            command = [*shlex.split(compiler), *flags, source, "-o", built]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if not done.returncode:
                return ctypes.CDLL(built)
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            cause = errors[0] if errors else f"exit status {done.returncode}"
    except (OSError, ValueError) as error:
        cause = str(error)
    raise CannotAudit(
        f"CUPTI's callbacks cannot be built with {compiler!r} ({cause}): "
        "install a C compiler, or name one in CC"
    )
