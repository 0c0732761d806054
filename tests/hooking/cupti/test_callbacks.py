"""The compiled callbacks, with this file calling them in CUPTI's place."""

import ctypes
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradharness.hooking.cupti.callbacks import BUFFER_BYTES, Callbacks, CannotAudit

ENTER, EXIT = 0, 1
NAME = ctypes.create_string_buffer(b"cuMemcpy")


def fill(callbacks, records):
    address, size, most_records = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t(7)
    callbacks.buffer_requested(*map(ctypes.byref, (address, size, most_records)))
    assert (address.value % 8, size.value, most_records.value) == (0, BUFFER_BYTES, 0)
    ctypes.memmove(address, records, len(records))
    callbacks.buffer_completed(None, 0, address, size, ctypes.c_size_t(len(records)))


def read(callbacks):
    return [ctypes.string_at(address, used) for address, used in callbacks.filled_buffers()]


def call(callbacks, call_id, site=ENTER):
    data = struct.pack("iPPPPPIPI", site, ctypes.addressof(NAME), 1, 2, 3, 4, 5, 6, call_id)
    callbacks.driver_called(None, 1, 0, data)


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-compiler", "No such file"),
        ("false", "exit status 1"),
        ("'unclosed", "No closing quotation"),
        ("cc -include no-such-header.h", "error: .*no-such-header.h"),
        ("true", "callbacks.so"),
    ],
)
def test_a_compiler_that_fails_is_named_with_the_cause(monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(CannotAudit, match=f"cannot be built with .{compiler}. .*{cause}"):
        Callbacks(print)


def test_each_buffer_is_read_once_and_in_order():
    callbacks = Callbacks(print)
    for written in ([b"first", b"", b"x" * BUFFER_BYTES], [], [b"after it ran empty"]):
        for records in written:
            fill(callbacks, records)
        assert read(callbacks) == written


def test_no_buffer_is_lost_while_other_threads_fill_them():
    callbacks, written, seen = Callbacks(print), [b"%03d" % n for n in range(400)], []
    with ThreadPoolExecutor(4) as pool:
        for _ in pool.map(lambda records: fill(callbacks, records), written):
            seen += read(callbacks)
    assert sorted(seen) == written


def test_the_buffer_callbacks_run_no_python():
    callbacks, called = Callbacks(print), []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        fill(callbacks, b"records")
    finally:
        sys.setprofile(None)
    assert called == ["fill"]


def test_only_the_start_of_a_call_is_forwarded_and_only_until_stopped():
    heard = []
    callbacks = Callbacks(lambda *call: heard.append(call))
    for call_id in (1, 2**32 - 1):
        call(callbacks, 7)
        callbacks.start_forwarding()
        call(callbacks, call_id), call(callbacks, call_id, EXIT)
        callbacks.stop_forwarding()
    assert heard == [(1, b"cuMemcpy"), (2**32 - 1, b"cuMemcpy")]


def test_stopping_waits_for_the_threads_inside():
    inside, left = threading.Barrier(3), []

    def linger(call_id, _):
        inside.wait()
        time.sleep(0.1 * call_id)
        left.append(call_id)

    callbacks = Callbacks(linger)
    callbacks.start_forwarding()
    with ThreadPoolExecutor(2) as pool:
        pool.map(call, [callbacks] * 2, [1, 2])
        inside.wait()
        callbacks.stop_forwarding()
        assert sorted(left) == [1, 2]


def test_stopping_from_inside_the_callback_returns(monkeypatch):
    monkeypatch.setattr("gradharness.hooking.cupti.callbacks._STOP_TIMEOUT", 0.01)
    stopped = []
    callbacks = Callbacks(lambda *_: stopped.append(callbacks.stop_forwarding()))
    callbacks.start_forwarding()
    call(callbacks, 1), call(callbacks, 2)
    assert stopped == [None]
