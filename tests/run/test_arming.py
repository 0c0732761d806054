import pytest

from gradharness.backends import get_backend
from gradharness.core.errors import GuardDisarmed
from gradharness.run import arming


def arm_twice():
    for _ in range(2):
        with arming.armed(get_backend("numpy")):
            pass


def test_hooks_are_tripped_each_time_unless_asked_otherwise(monkeypatch):
    trips = []
    monkeypatch.setattr(arming, "_trip_guards", trips.append)
    with arming.proving_once():
        arm_twice()
    assert len(trips) == 1
    arm_twice()
    assert len(trips) == 3


def test_a_failed_proof_is_no_proof(monkeypatch):
    monkeypatch.setattr("gradharness.hooking.recorder.listeners", list)
    with arming.proving_once():
        for _ in range(2):
            with pytest.raises(GuardDisarmed, match="did not fire"):
                arm_twice()
