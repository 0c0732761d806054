import collections
import dataclasses
import logging

import numpy as np
import pytest

from gradharness.backends import get_backend
from gradharness.core.trees import flatten

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    name: str = "kept"


class Plain:
    def __init__(self, x):
        self.x, self.log, self.me = x, logging.getLogger(), self


class Record(dict):
    pass


@pytest.fixture
def adapter():
    return get_backend("numpy", "cpu")


@pytest.mark.parametrize(
    ("wrap", "path", "read"),
    [
        (lambda a: {"x": a, 3: None}, "s.x", lambda s: s["x"]),
        (lambda a: [1, (a,)], "s[1][0]", lambda s: s[1][0]),
        (lambda a: Point(a, "y"), "s.x", lambda s: s.x),
        (lambda a: collections.OrderedDict(x=a), "s.x", lambda s: s["x"]),
        (lambda a: Record(x=a), "s.x", lambda s: s["x"]),
        (Frozen, "s.x", lambda s: s.x),
        (Plain, "s.x", lambda s: s.x),
        (lambda a: {"p": Plain(Frozen([a]))}, "s.p.x.x[0]", lambda s: s["p"].x.x[0]),
    ],
)
def test_every_container_is_opened_and_rebuilt_without_being_touched(adapter, wrap, path, read):
    old, new = np.zeros(2), np.ones(2)
    tree = wrap(old)
    flat = flatten(tree, adapter, "s")
    assert flat.paths == [path]
    rebuilt = flat.rebuild([new])
    assert type(rebuilt) is type(tree)
    assert read(rebuilt) is new
    assert read(tree) is old


def test_a_container_that_appears_twice_is_opened_twice(adapter):
    shared = [np.zeros(1)]
    assert flatten((shared, shared), adapter).paths == ["[0][0]", "[1][0]"]


def test_keys_that_print_alike_stay_two_leaves(adapter):
    flat = flatten({"a.b": np.zeros(1), "a": {"b": np.ones(2)}}, adapter)
    assert len(set(flat.paths)) == len(flat.arrays) == 2
