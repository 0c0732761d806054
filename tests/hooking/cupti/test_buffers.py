"""The buffers, with this file in CUPTI's place."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradharness.hooking.cupti.buffers import BUFFER_BYTES, make_buffers


@pytest.fixture(params=["cc", "no-such-compiler", "false", "'unclosed"])
def buffers(request, monkeypatch):
    monkeypatch.setenv("CC", request.param)
    return make_buffers()


def fill(buffers, records):
    lend, collect = buffers.callbacks
    address, size, most_records = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t(7)
    lend(address, size, most_records)
    assert (address.value % 8, size.value, most_records.value) == (0, BUFFER_BYTES, 0)
    ctypes.memmove(address, records, len(records))
    collect(None, 0, address, size, len(records))


def read(buffers):
    return [ctypes.string_at(address, used) for address, used in buffers.filled()]


def test_each_buffer_is_read_once_and_in_order(buffers):
    for written in ([b"first", b"", b"x" * BUFFER_BYTES], [], [b"after it ran empty"]):
        for records in written:
            fill(buffers, records)
        assert read(buffers) == written


def test_none_is_lost_while_other_threads_fill_them(buffers):
    written, seen = [b"%03d" % n for n in range(400)], []
    with ThreadPoolExecutor(4) as pool:
        for _ in pool.map(lambda records: fill(buffers, records), written):
            seen += read(buffers)
    assert sorted(seen) == written


def test_the_callbacks_run_no_python(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    buffers, called = make_buffers(), []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        fill(buffers, b"records")
    finally:
        sys.setprofile(None)
    assert called == ["fill"]
