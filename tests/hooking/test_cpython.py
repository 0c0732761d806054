import array
import ctypes
import gc
import math
import operator

import pytest

from gradharness.core.errors import GuardDisarmed
from gradharness.hooking import cpython
from gradharness.hooking.cpython import Interception, clear_sequence_slots, without_buffer_protocol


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


def is_sequence(value):
    return bool(ctypes.pythonapi.PySequence_Check(ctypes.py_object(value)))


def test_only_a_class_with_indexing_of_its_own_stays_a_sequence():
    base = type("Base", (), {"__getitem__": lambda self, i: i, "__setitem__": print})
    heir, own = type("Heir", (base,), {}), type("Own", (base,), {"__getitem__": lambda self, i: 0})
    assert is_sequence(heir())
    clear_sequence_slots(base)
    assert [is_sequence(cls()) for cls in (base, heir, own)] == [False, False, True]
    assert heir()[3] == 3


def test_the_buffer_protocol_is_withdrawn_and_comes_back():
    values = array.array("b", [1])
    with without_buffer_protocol(array.array), pytest.raises(TypeError):
        memoryview(values)
    assert memoryview(values)[0] == 1


def test_a_built_in_type_is_refused_since_it_may_share_its_slots():
    with pytest.raises(GuardDisarmed), without_buffer_protocol(bytes):
        pass
    assert memoryview(b"a")[0] == 97


@pytest.mark.parametrize(
    "wrong",
    [
        {"_OB_TYPE": cpython._OB_TYPE + 1},
        {"_TP_FLAGS": cpython._TP_FLAGS - 1},
        {"_SQ_ITEM": cpython._SQ_ITEM._replace(position=0)},
        {"_SQ_ASS_ITEM": cpython._SQ_ASS_ITEM._replace(table=cpython._TP_FLAGS)},
        {"_BF_GETBUFFER": cpython._BF_GETBUFFER._replace(position=1)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_another_layout_is_refused_before_anything_is_written(wrong, monkeypatch):
    cls = type("Bytes", (bytearray,), {})
    monkeypatch.setattr(cpython, *next(iter(wrong.items())))
    cpython._check_layout.cache_clear()
    for write in (
        lambda: Interception(lambda: 1, negated),
        lambda: clear_sequence_slots(cls),
        without_buffer_protocol(cls).__enter__,
    ):
        with pytest.raises(GuardDisarmed, match="lays out its objects"):
            write()
    assert is_sequence(cls())
    assert memoryview(cls(b"a"))[0] == 97
