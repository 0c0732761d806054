"""How the session holds CUPTI and reads its records, with a mock in CUPTI's place.

The numbers and the layout of a record are those of cupti_activity.h and cupti_result.h in CUDA 13.
"""

import ctypes
import struct
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from gradharness.hooking.cupti import driver
from gradharness.hooking.cupti.callbacks import BUFFER_BYTES, Callbacks, CannotAudit

INVALID, MEMCPY, KERNEL = 0, 1, 10
DIRECTIONS = {"HTOD": 1, "DTOH": 2, "HTOA": 3, "ATOH": 4, "ATOD": 6, "DTOD": 8, "HTOH": 9}
FIELDS = {"copy_kind": ("u1", 4), "correlation_id": ("u4", 44), "copy_count": ("u8", 88)}
RECORD = struct.Struct("<IB39xI40xQ")


class CuptiError(Exception):
    def __init__(self, status):
        super().__init__({39: "MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED"}.get(status, f"error {status}"))


def next_record(buffer, used, record):
    address = record._obj.value + RECORD.size if record._obj.value else buffer.value
    if address >= buffer.value + used.value:
        return 12
    if ctypes.c_uint32.from_address(address).value == INVALID:
        return 21
    record._obj.value = address
    return 0


@pytest.fixture
def world(monkeypatch):
    world = mock.MagicMock(dropped=0)
    world.cupti.configure_mock(
        cuptiError=CuptiError,
        driver_api_trace_cbid=[SimpleNamespace(name="cuMemcpyDtoH")],
        ActivityKind=SimpleNamespace(MEMCPY=MEMCPY, CONCURRENT_KERNEL=KERNEL),
        ActivityMemcpyKind=SimpleNamespace(**DIRECTIONS),
        activity_memcpy6_dtype=SimpleNamespace(fields=FIELDS),
    )

    def take_dropped(context, stream, count):
        count._obj.value, world.dropped = world.dropped, 0
        return 0

    for name in ("Subscribe", "ActivityRegisterCallbacks", "ActivityFlushAll"):
        getattr(world.library, f"cupti{name}").return_value = 0
    world.library.cuptiActivityGetNextRecord = next_record
    world.library.cuptiActivityGetNumDroppedRecords = take_dropped
    monkeypatch.setattr(driver, "Callbacks", lambda listener: world.callbacks)
    monkeypatch.setattr(driver, "_READ_EVERY", 0.01)
    return world


@pytest.fixture
def session(world):
    session = driver._Session(world.cupti, world.library)
    yield session
    session.abandon()


@pytest.fixture
def traced(world, session):
    """Return the trace of a block in which CUPTI fills one buffer for each list of records."""

    def run(*buffers, dropped=0):
        memory = [ctypes.create_string_buffer(b"".join(b), BUFFER_BYTES) for b in buffers]
        sizes = [RECORD.size * len(records) for records in buffers]
        session.open(trace := driver.Trace(print))
        world.dropped = dropped
        filled = zip(map(ctypes.addressof, memory), sizes, strict=True)
        world.callbacks.filled_buffers.return_value = filled
        session.close(trace)
        return trace

    return run


def copy(direction, call_id=0, count=1):
    return RECORD.pack(MEMCPY, DIRECTIONS[direction], call_id, count)


def test_kernels_and_copies_between_host_and_device_are_counted(traced):
    copies = [copy(direction, call_id) for call_id, direction in enumerate(DIRECTIONS)]
    trace = traced(copies, [], [RECORD.pack(KERNEL, 2, 0, 0)] * 3)
    assert (trace.kernels, trace.to_device, trace.to_host, trace.incomplete) == (3, 2, [1, 3], None)


def test_a_batch_counts_as_its_copies(traced):
    trace = traced([copy("DTOH", 7, count=3), copy("HTOD", count=5), copy("DTOH", 8, count=0)])
    assert (trace.to_device, trace.to_host) == (5, [7, 7, 7, 8])


def test_an_incomplete_record_is_not_taken_for_the_end_of_its_buffer(traced):
    trace = traced([copy("DTOH", 1), bytes(RECORD.size), copy("DTOH", 2)], [copy("DTOH", 3)])
    assert trace.to_host == [1, 3]
    assert trace.incomplete == "a record from CUPTI was incomplete: error 21"
    assert traced([copy("DTOH")]).incomplete is None


def test_dropped_records_count_against_the_trace_that_lost_them(world, traced):
    assert traced(dropped=4).incomplete == "CUPTI dropped 4 of its records"
    world.dropped = 9  # between traces
    assert traced().incomplete is None


def test_a_flush_that_fails_leaves_the_trace_incomplete(world, traced):
    world.library.cuptiActivityFlushAll.return_value = 999
    assert traced().incomplete == "CUPTI says error 999"


@pytest.mark.parametrize("for_a_profiler", [False, True])
def test_no_thread_is_in_a_callback_when_it_unsubscribes(world, session, for_a_profiler):
    trace = driver.Trace(print)
    session.open(trace)
    world.reset_mock()
    session.abandon() if for_a_profiler else session.close(trace)
    steps = ["cupti.enable_callback", "callbacks.stop_forwarding", "library.cuptiUnsubscribe"]
    assert [name for name, _, _ in world.mock_calls if name in steps] == steps
    assert world.cupti.enable_callback.call_args.args[0] == 0
    assert trace.incomplete == ("a profiler took CUPTI over" if for_a_profiler else None)


@pytest.mark.parametrize(("status", "reason"), [(39, "a profiler"), (15, "CUPTI says error 15")])
def test_a_refusal_gives_its_reason_and_takes_nothing(world, session, status, reason):
    world.library.cuptiSubscribe.return_value = status
    with pytest.raises(CannotAudit, match=reason):
        session.open(driver.Trace(print))
    assert [name for name, _, _ in world.library.mock_calls] == ["cuptiSubscribe"]


def test_records_are_read_before_a_long_trace_ends(world, session):
    session.open(driver.Trace(print))
    read = threading.Event()
    world.callbacks.filled_buffers.side_effect = lambda: read.set() or []
    assert read.wait(60)


def test_without_a_compiler_there_is_no_trace(world, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupti", world)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: world.library)
    monkeypatch.setattr(driver, "Callbacks", Callbacks)
    monkeypatch.setattr(driver, "_session", driver._session.__wrapped__.__wrapped__)
    monkeypatch.setenv("CC", "no-such-compiler")
    with (
        pytest.raises(CannotAudit, match=r"^CUPTI's callbacks"),
        driver.tracing(driver.Trace(print)),
    ):
        pass
    assert world.library.mock_calls == []
