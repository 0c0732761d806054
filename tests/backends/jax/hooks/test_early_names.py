"""A library imports its functions long before a guard starts."""

import gc

import jax
import pytest
from jax.lax import dynamic_index_in_dim, index_in_dim
from jax.numpy import unstack

pytestmark = pytest.mark.gpu

TAKERS = [
    (lambda a: index_in_dim(a, 1, keepdims=False), 1),
    (lambda a: dynamic_index_in_dim(a, 1, keepdims=False), 1),
    (lambda a: sum(unstack(a)), 4),
]


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("take", "count"), TAKERS)
def test_an_element_is_seen_and_a_row_is_not(take, count, outer, x, watch, events):
    f = outer(take)
    f(x)
    assert events(f, x) == [("scalar_index", "forward", count)]
    assert {event.line for event in watch(f, x).events} == {take.__code__.co_firstlineno}
    assert events(f, x[:, None]) == []


def test_the_functions_are_left_as_they_were(watch):
    def classes():
        return [type(f) for f in (index_in_dim, dynamic_index_in_dim, unstack)]

    before = classes()
    watch(gc.collect)
    assert classes() == before
