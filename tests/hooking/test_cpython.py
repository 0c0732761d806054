import gc
import math
import operator

import pytest

from gradharness.core.errors import GuardDisarmed
from gradharness.hooking import cpython as intercepting
from gradharness.hooking.cpython import Interception


def half(x):
    return x / 2


def negated(original):
    return lambda *args, **kwargs: -original(*args, **kwargs)


@pytest.mark.parametrize("function", [math.sqrt, operator.abs, half])
def test_a_call_that_python_has_specialised_is_intercepted(function):
    def total():
        return sum(function(4) for _ in range(5000))

    right, kind, key = total(), type(function), hash(function)
    with Interception(function, negated):
        gc.collect()
        assert (total(), hash(function)) == (-right, key)
        assert list(map(function, [4])) == [-right / 5000]
    gc.collect()
    assert (total(), type(function)) == (right, kind)


@pytest.mark.parametrize("offset", ["_OB_TYPE", "_TP_FLAGS"])
def test_another_layout_is_refused_before_anything_is_written(offset, monkeypatch):
    def fresh():
        return 1

    monkeypatch.setattr(intercepting, offset, getattr(intercepting, offset) - intercepting._POINTER)
    flags = type(fresh).__flags__
    with pytest.raises(GuardDisarmed, match="lays out its objects"):
        Interception(fresh, negated)
    assert (fresh(), type(fresh).__flags__) == (1, flags)
