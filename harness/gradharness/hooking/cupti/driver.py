"""Tracing the kernels and copies of the CUDA driver with CUPTI.

CUPTI's activity records say what ran, but arrive late. Its callbacks run at once, on the thread
that asks for a copy, but do not always know the direction. A correlation id joins the two.
"""

import ctypes
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from gradharness.core.once import once
from gradharness.hooking.cupti.callbacks import BUFFER_BYTES, Callbacks, CannotAudit

_READ_EVERY = 1.0  # seconds
_FORCED = 1  # a flush that does not wait for kernels to end
_NO_MORE_RECORDS = 12  # CUPTI_ERROR_MAX_LIMIT_REACHED
_MAY_COPY_TO_HOST = re.compile("cuMemcpy(?!.to[AD])|cuGraphLaunch")


@dataclass(eq=False)
class Trace:
    """What the whole process did on the GPU inside `tracing`."""

    on_call: Callable[[int, str], None]  # gets the id and the name of a call that may copy
    kernels: int = 0
    to_device: int = 0
    to_host: list[int] = field(default_factory=list)  # the correlation id of each copy
    incomplete: str | None = None  # why the counts may be too low


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """Fill in `trace` during the block. Raises `CannotAudit` if CUPTI cannot be used."""
    session = _session()
    if isinstance(session, str):
        raise CannotAudit(session)
    session.open(trace)
    try:
        yield
    finally:
        session.close(trace)


def give_way() -> None:
    """Release CUPTI, which serves one tool at a time, for a profiler that is about to start."""
    if _session.cache_info().currsize and isinstance(session := _session(), _Session):
        session.abandon()


@once
def _session() -> "_Session | str":
    """Return the process's session, or why it has none, so that a failure is not tried again."""
    try:
        from cupti import cupti

        cupti.get_timestamp()  # loads the library, and can hang if two threads do so at once
        return _Session(cupti, ctypes.CDLL("libcupti.so.13"))
    except ImportError:
        return "CUPTI is missing: install the package cupti-python"
    except CannotAudit as error:
        return str(error)
    except Exception as error:
        return f"CUPTI cannot be loaded: {error}"


class _Session:
    """Holds CUPTI for as long as any trace is open.

    Records are read straight from the buffers: cupti-python takes 90 us to make an object for one,
    which is many times what it takes to launch the kernel.
    """

    def __init__(self, cupti: Any, library: ctypes.CDLL) -> None:
        self._cupti, self._library = cupti, library
        self._calls = [c for c in cupti.driver_api_trace_cbid if _MAY_COPY_TO_HOST.match(c.name)]
        fields = cupti.activity_memcpy6_dtype.fields
        self._copy_fields = [
            fields[key][1] for key in ("copy_kind", "correlation_id", "copy_count")
        ]
        self._callbacks = Callbacks(self._called)
        self._traces: tuple[Trace, ...] = ()  # read without the lock, by CUPTI's threads
        self._lock, self._held = threading.Lock(), ExitStack()
        threading.Thread(target=self._keep_reading, name="gradharness audit", daemon=True).start()

    def open(self, trace: Trace) -> None:
        with self._lock:
            if self._traces:
                self._flush()
            else:
                self._read_filled()  # Discards what an interrupted trace left.
                self._held = self._acquire()
            self._traces += (trace,)

    def close(self, trace: Trace) -> None:
        with self._lock:
            if trace not in self._traces:
                return
            if len(self._traces) > 1:
                self._flush()
            else:
                self._held.close()
            self._traces = tuple(other for other in self._traces if other is not trace)

    def abandon(self) -> None:
        """End every open trace as incomplete, and release CUPTI."""
        with self._lock:
            self._mark_incomplete("a profiler took CUPTI over")
            self._held.close()
            self._traces = ()

    def _acquire(self) -> ExitStack:
        """Subscribe and switch tracing on. Closing the result undoes it."""
        cupti, library, callbacks = self._cupti, self._library, self._callbacks
        subscriber = ctypes.c_void_p()
        try:
            with ExitStack() as stack:
                # First, since it fails if a profiler has CUPTI, whose buffers we must not take.
                self._check(
                    library.cuptiSubscribe(ctypes.byref(subscriber), callbacks.driver_called, None)
                )
                stack.callback(library.cuptiUnsubscribe, subscriber)
                on_buffers = callbacks.buffer_requested, callbacks.buffer_completed
                self._check(library.cuptiActivityRegisterCallbacks(*on_buffers))
                self._take_dropped()  # What an earlier tool lost is not missing from our traces.
                stack.callback(self._flush)
                for kind in (cupti.ActivityKind.MEMCPY, cupti.ActivityKind.CONCURRENT_KERNEL):
                    cupti.activity_enable(kind)
                    stack.callback(cupti.activity_disable, kind)
                callbacks.start_forwarding()
                stack.callback(callbacks.stop_forwarding)
                for call in self._calls:
                    which = subscriber.value, cupti.CallbackDomain.DRIVER_API, call
                    cupti.enable_callback(1, *which)
                    stack.callback(cupti.enable_callback, 0, *which)
                return stack.pop_all()
        except cupti.cuptiError as error:
            taken = "MULTIPLE_SUBSCRIBERS" in str(error)
            reason = "a profiler in this process holds CUPTI" if taken else f"CUPTI says {error}"
            raise CannotAudit(reason) from error

    def _check(self, status: int) -> None:
        if status:
            raise self._cupti.cuptiError(status)

    def _mark_incomplete(self, reason: str) -> None:
        for trace in self._traces:
            trace.incomplete = trace.incomplete or reason

    def _flush(self) -> None:
        """Add all records so far to the open traces."""
        try:
            self._check(self._library.cuptiActivityFlushAll(_FORCED))
            if dropped := self._take_dropped():
                self._mark_incomplete(f"CUPTI dropped {dropped} of its records")
        except self._cupti.cuptiError as error:
            self._mark_incomplete(f"CUPTI says {error}")
        self._read_filled()

    def _take_dropped(self) -> int:
        """Return how many records found no buffer since the last call."""
        dropped = ctypes.c_size_t()
        self._check(self._library.cuptiActivityGetNumDroppedRecords(None, 0, ctypes.byref(dropped)))
        return dropped.value

    def _keep_reading(self) -> None:
        """Read full buffers regularly, so that those of a long trace do not pile up."""
        while True:
            time.sleep(_READ_EVERY)
            if self._traces:
                with self._lock:
                    self._read_filled()

    def _called(self, call_id: int, function: bytes) -> None:
        for trace in self._traces:
            trace.on_call(call_id, function.decode())

    def _read_filled(self) -> None:
        for address, used in self._callbacks.filled_buffers():
            self._read(address, used)

    def _read(self, address: int, used: int) -> None:
        kinds, directions = self._cupti.ActivityKind, self._cupti.ActivityMemcpyKind
        memory = memoryview((ctypes.c_char * BUFFER_BYTES).from_address(address)).cast("B")
        uint32s, uint64s = memory.cast("I"), memory.cast("Q")
        kernel, copy = kinds.CONCURRENT_KERNEL, kinds.MEMCPY
        direction_at, id_at, count_at = self._copy_fields
        kernels, to_device, to_host = 0, 0, []
        for offset in self._offsets(address, used):
            kind = uint32s[offset // 4]
            if kind == kernel:
                kernels += 1
            elif kind == copy:
                direction = memory[offset + direction_at]
                copies = max(uint64s[(offset + count_at) // 8], 1)  # A batch is one record.
                # "A" is a CUDA array: the device memory behind a texture.
                if direction in (directions.HTOD, directions.HTOA):
                    to_device += copies
                elif direction in (directions.DTOH, directions.ATOH):
                    to_host += [uint32s[(offset + id_at) // 4]] * copies
        for trace in self._traces:
            trace.kernels += kernels
            trace.to_device += to_device
            trace.to_host += to_host

    def _offsets(self, address: int, used: int) -> Iterator[int]:
        """Yield where each record of a buffer starts."""
        record = ctypes.c_void_p()
        arguments = ctypes.c_void_p(address), ctypes.c_size_t(used), ctypes.byref(record)
        while not (status := self._library.cuptiActivityGetNextRecord(*arguments)):
            yield (record.value or address) - address
        if status != _NO_MORE_RECORDS:  # Its size is unknown, so the records after it are lost too.
            error = self._cupti.cuptiError(status)
            self._mark_incomplete(f"a record from CUPTI was incomplete: {error}")
