"""The gate, with this file in CUPTI's place."""

import ctypes
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradharness.hooking.cupti import callback as gate_module
from gradharness.hooking.cupti.callback import make_gate

ENTER, EXIT = 0, 1
NAME = ctypes.create_string_buffer(b"cuMemcpy")


@pytest.fixture(params=["cc", "no-such-compiler"])
def compiler(request, monkeypatch):
    monkeypatch.setenv("CC", request.param)


def arguments(gate, call_id, site=ENTER):
    data = struct.pack("iPPPPPIPI", site, ctypes.addressof(NAME), 1, 2, 3, 4, 5, 6, call_id)
    return None, 1, 0, ctypes.cast(ctypes.create_string_buffer(data), gate.callback.argtypes[3])


def call(gate, call_id, site=ENTER):
    gate.callback(*arguments(gate, call_id, site))


@pytest.mark.usefixtures("compiler")
def test_only_the_start_of_a_call_passes_and_only_while_it_is_open():
    heard = []
    gate = make_gate(lambda *news: heard.append(news))
    for call_id in (1, 2**32 - 1):
        call(gate, 7)
        gate.open()
        call(gate, call_id), call(gate, call_id, EXIT)
        gate.close()
    assert heard == [(1, b"cuMemcpy"), (2**32 - 1, b"cuMemcpy")]


@pytest.mark.usefixtures("compiler")
def test_closing_waits_for_the_threads_inside():
    inside, left = threading.Barrier(3), []

    def linger(call_id, _):
        inside.wait()
        time.sleep(0.1 * call_id)
        left.append(call_id)

    gate = make_gate(linger)
    gate.open()
    with ThreadPoolExecutor(2) as pool:
        pool.map(call, [gate, gate], [1, 2])
        inside.wait()
        gate.close()
        assert sorted(left) == [1, 2]


def test_python_runs_only_once_the_thread_has_been_counted(monkeypatch):
    """Or a thread that waits for the GIL would not be waited for."""
    monkeypatch.delenv("CC", raising=False)
    gate, counted = make_gate(lambda *_: None), []
    ready = arguments(gate, 1)
    gate.open()
    sys.setprofile(lambda _, event, __: event == "call" and counted.append(gate._occupied()))
    try:
        gate.callback(*ready)
    finally:
        sys.setprofile(None)
    assert counted == [True]


@pytest.mark.usefixtures("compiler")
def test_closing_it_from_inside_ends(monkeypatch):
    monkeypatch.setattr(gate_module, "_PATIENCE", 0.01)
    closed = []
    gate = make_gate(lambda *_: closed.append(gate.close()))
    gate.open()
    call(gate, 1), call(gate, 2)
    assert closed == [None]
