"""Which copies the audit holds against the user, with a scripted driver in place of CUPTI."""

import itertools
import sys
from contextlib import contextmanager

import pytest

from gradharness import allow_scalar
from gradharness.backends import get_backend
from gradharness.core.results import DriverCounts
from gradharness.core.source_lines import Site
from gradharness.hooking.cupti import driver, native_stack
from gradharness.hooking.recorder import Recorder, listening, quiet, record
from gradharness.run import audit


class Script:
    def __init__(self):
        self.traces, self.ids = [], itertools.count()

    @contextmanager
    def tracing(self, trace):
        self.traces.append(trace)
        yield
        self.traces.remove(trace)

    def copy(self, kind, *, in_background=False):
        self.kind, self.in_background, call = kind, in_background, next(self.ids)
        self.site = Site(__file__, sys._getframe(1).f_lineno)
        for trace in self.traces:
            trace.on_call(call, "cuMemcpy")
            trace.to_host.append(call)


@pytest.fixture
def script(monkeypatch):
    script = Script()
    monkeypatch.setattr(driver, "tracing", script.tracing)
    monkeypatch.setattr(native_stack, "caller", lambda: native_stack.Caller("lib.so", script.kind))
    monkeypatch.setattr(audit, "_in_background", lambda: script.in_background)
    monkeypatch.setattr(audit, "_self_test", lambda backend: None)
    monkeypatch.setattr(get_backend("numpy"), "responsible", lambda: (script.site, None))
    return script


@contextmanager
def a_pass(recorder=None, phase="forward"):
    recorder = recorder or Recorder()
    with listening(recorder), audit.audited(get_backend("numpy"), recorder, phase):
        yield recorder


def unseen(recorder):
    return ["note" if e.note else "read" for e in recorder.events if "lib.so" in e.operation]


@pytest.mark.parametrize(
    ("kind", "alone", "beside_a_seen_read"),
    [("third_party", ["read"], ["read"]), ("framework", ["read"], []), ("routine", ["note"], [])],
)
def test_a_hook_explains_only_the_frameworks_copies_on_its_line(
    script, kind, alone, beside_a_seen_read
):
    with a_pass() as recorder:
        record("host_read", "item()")
        script.copy(kind)
    assert unseen(recorder) == alone
    assert recorder.events[1].line == recorder.events[0].line + 1
    with a_pass() as recorder:
        script.copy(kind), record("host_read", "item()")
    assert unseen(recorder) == beside_a_seen_read


@pytest.mark.parametrize("scope", [quiet, allow_scalar])
def test_an_excused_copy_is_counted_and_no_event(script, scope):
    with a_pass() as recorder, scope():
        script.copy("third_party")
    assert (recorder.events, recorder.audit) == ([], {"forward": DriverCounts(0, 1, 0)})


def test_a_background_copy_is_a_read_unless_something_in_the_pass_accounts_for_it(script):
    with a_pass() as recorder:
        script.copy("framework", in_background=True)
    assert unseen(recorder) == ["read"]
    with a_pass() as recorder:
        with quiet():
            pass
        script.copy("framework", in_background=True)
    assert unseen(recorder) == []


def test_each_pass_stands_alone(script):
    recorder = Recorder()
    for phase in ("forward", "backward"):
        with a_pass(recorder, phase):
            script.copy("framework"), phase == "forward" and record("host_read", "item()")
    assert unseen(recorder) == ["read"]
    assert recorder.events[-1].phase == "backward"
    assert list(recorder.audit) == ["forward", "backward"]


def test_an_audit_that_was_cut_short_is_not_passed_off_as_one(script):
    recorder = Recorder()
    with a_pass(recorder):
        script.traces[0].incomplete = "a profiler took CUPTI over"
    with a_pass(recorder, "backward"):
        pass
    assert (recorder.audit, recorder.unaudited) == (None, "a profiler took CUPTI over")


def test_a_driver_that_reports_nothing_is_not_trusted(monkeypatch):
    monkeypatch.setattr(driver, "tracing", Script().tracing)
    with a_pass() as recorder:
        pass
    assert recorder.audit is None
    assert "made on purpose" in recorder.unaudited
