"""How the session holds CUPTI, with a mock in its place."""

import threading
from unittest import mock

import pytest

from gradharness.hooking.cupti import driver


class CuptiError(Exception):
    def __init__(self, status):
        super().__init__({39: "MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED"}.get(status, f"error {status}"))


@pytest.fixture
def world(monkeypatch):
    world = mock.MagicMock()
    world.cupti.cuptiError = CuptiError
    world.cupti.driver_api_trace_cbid = [mock.Mock()]
    world.cupti.driver_api_trace_cbid[0].name = "cuMemcpyDtoH"
    world.library.cuptiSubscribe.return_value = 0
    monkeypatch.setattr(driver, "make_buffers", lambda: world.buffers)
    monkeypatch.setattr(driver, "make_gate", lambda listener: world.gate)
    monkeypatch.setattr(driver, "_READ_EVERY", 0.01)
    return world


@pytest.fixture
def session(world):
    session = driver._Session(world.cupti, world.library)
    yield session
    session.abandon()


@pytest.mark.parametrize("for_a_profiler", [False, True])
def test_no_thread_is_in_a_callback_when_it_unsubscribes(world, session, for_a_profiler):
    trace = driver.Trace(print)
    session.open(trace)
    world.reset_mock()
    session.abandon() if for_a_profiler else session.close(trace)
    steps = ["cupti.enable_callback", "gate.close", "library.cuptiUnsubscribe"]
    assert [name for name, _, _ in world.mock_calls if name in steps] == steps
    assert world.cupti.enable_callback.call_args.args[0] == 0


@pytest.mark.parametrize(("status", "reason"), [(39, "a profiler"), (15, "CUPTI says error 15")])
def test_a_refusal_gives_its_reason_and_takes_nothing(world, session, status, reason):
    world.library.cuptiSubscribe.return_value = status
    with pytest.raises(driver.NoDriver, match=reason):
        session.open(driver.Trace(print))
    assert [name for name, _, _ in world.library.mock_calls] == ["cuptiSubscribe"]


def test_records_are_read_before_a_long_trace_ends(world, session):
    session.open(driver.Trace(print))
    read = threading.Event()
    world.buffers.filled.side_effect = lambda: read.set() or []
    assert read.wait(60)
