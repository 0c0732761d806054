"""What the CUDA driver does, as CUPTI tells it.

Its activity records say what ran, but late. Its callbacks come at once, on the thread that asks for
a copy, but do not always know the direction. A correlation id joins the two.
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
from gradharness.hooking.cupti.buffers import BUFFER_BYTES, make_buffers
from gradharness.hooking.cupti.callback import make_gate

_READ_EVERY = 1.0  # seconds
_FORCED = 1  # a flush that does not wait for kernels to end
_MAY_COPY_TO_HOST = re.compile("cuMemcpy(?!.to[AD])|cuGraphLaunch")


class NoDriver(RuntimeError):
    """The driver cannot be watched now. The message says why."""


@dataclass(eq=False)
class Trace:
    """What the whole process did while this was open."""

    on_call: Callable[[int, str], None]  # gets the id and the name of a call that may copy
    kernels: int = 0
    to_device: int = 0
    to_host: list[int] = field(default_factory=list)  # the id of each copy's call
    complete: bool = True


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    session = _session()
    session.open(trace)
    try:
        yield
    finally:
        session.close(trace)


def give_way() -> None:
    """Let go of CUPTI, which serves one tool at a time, for a profiler that is about to start."""
    if _session.cache_info().currsize:
        _session().abandon()


@once
def _session() -> "_Session":
    try:
        from cupti import cupti

        cupti.get_timestamp()  # loads the library, and can hang if two threads do so at once
        return _Session(cupti, ctypes.CDLL("libcupti.so.13"))
    except ImportError as error:
        raise NoDriver("CUPTI is missing: install the package cupti-python") from error
    except Exception as error:
        raise NoDriver(f"CUPTI cannot be loaded: {error}") from error


class _Session:
    """Holds CUPTI for as long as any trace is open.

    The records are read where they lie: cupti-python's object for one takes 90 us to make, which
    is many times what it takes to launch the kernel.
    """

    def __init__(self, cupti: Any, library: ctypes.CDLL) -> None:
        self._cupti, self._library = cupti, library
        self._calls = [c for c in cupti.driver_api_trace_cbid if _MAY_COPY_TO_HOST.match(c.name)]
        self._copy_fields = cupti.activity_memcpy6_dtype.fields
        self._buffers, self._gate = make_buffers(), make_gate(self._called)
        self._traces: tuple[Trace, ...] = ()  # read without the lock, by CUPTI's threads
        self._lock, self._held = threading.Lock(), ExitStack()
        threading.Thread(target=self._keep_reading, name="gradharness audit", daemon=True).start()

    def open(self, trace: Trace) -> None:
        with self._lock:
            if self._traces:
                self._flush()
            else:
                self._read_filled()  # What an interrupted trace left belongs to none.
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
        with self._lock:
            self._held.close()
            for trace in self._traces:
                trace.complete = False
            self._traces = ()

    def _acquire(self) -> ExitStack:
        cupti = self._cupti
        try:
            with ExitStack() as stack:
                # First, since it fails if a profiler has CUPTI, whose buffers we must not take.
                subscriber = self._subscribe()
                stack.callback(self._library.cuptiUnsubscribe, ctypes.c_void_p(subscriber))
                self._library.cuptiActivityRegisterCallbacks(*self._buffers.callbacks)
                stack.callback(self._flush)
                for kind in (cupti.ActivityKind.MEMCPY, cupti.ActivityKind.CONCURRENT_KERNEL):
                    cupti.activity_enable(kind)
                    stack.callback(cupti.activity_disable, kind)
                self._gate.open()
                stack.callback(self._gate.close)
                for call in self._calls:
                    which = subscriber, cupti.CallbackDomain.DRIVER_API, call
                    cupti.enable_callback(1, *which)
                    stack.callback(cupti.enable_callback, 0, *which)
                return stack.pop_all()
        except cupti.cuptiError as error:
            taken = "MULTIPLE_SUBSCRIBERS" in str(error)
            reason = "a profiler in this process holds CUPTI" if taken else f"CUPTI says {error}"
            raise NoDriver(reason) from error

    def _subscribe(self) -> int | None:
        subscriber = ctypes.c_void_p()
        status = self._library.cuptiSubscribe(ctypes.byref(subscriber), self._gate.callback, None)
        if status:
            raise self._cupti.cuptiError(status)
        return subscriber.value

    def _flush(self) -> None:
        self._library.cuptiActivityFlushAll(_FORCED)
        self._read_filled()

    def _keep_reading(self) -> None:
        """Or the records of a long guarded block would pile up until it ends."""
        while True:
            time.sleep(_READ_EVERY)
            if self._traces:
                with self._lock:
                    self._read_filled()

    def _called(self, call_id: int, function: bytes) -> None:
        for trace in self._traces:
            trace.on_call(call_id, function.decode())

    def _read_filled(self) -> None:
        for address, used in self._buffers.filled():
            self._read(address, used)

    def _read(self, address: int, used: int) -> None:
        cupti = self._cupti
        memory = memoryview((ctypes.c_char * BUFFER_BYTES).from_address(address)).cast("B")
        words, fields = memory.cast("I"), self._copy_fields
        kernel, copy = cupti.ActivityKind.CONCURRENT_KERNEL, cupti.ActivityKind.MEMCPY
        kernels, to_device, to_host = 0, 0, []
        for offset in self._offsets(address, used):
            kind = words[offset // 4]
            if kind == kernel:
                kernels += 1
            elif kind == copy:
                direction = memory[offset + fields["copy_kind"][1]]
                to_device += direction == cupti.ActivityMemcpyKind.HTOD
                if direction == cupti.ActivityMemcpyKind.DTOH:
                    to_host.append(words[(offset + fields["correlation_id"][1]) // 4])
        for trace in self._traces:
            trace.kernels += kernels
            trace.to_device += to_device
            trace.to_host += to_host

    def _offsets(self, address: int, used: int) -> Iterator[int]:
        record = ctypes.c_void_p()
        arguments = ctypes.c_void_p(address), ctypes.c_size_t(used), ctypes.byref(record)
        while not self._library.cuptiActivityGetNextRecord(*arguments) and record.value:
            yield record.value - address
