import jax
import jax.numpy as jnp
import pytest
from jax import lax


def unrolled(m):
    return sum(jnp.sin(row) for row in m)  # here


def scanned(m):
    return lax.scan(lambda total, row: (total + jnp.sin(row), None), m[0], m)[0]  # here


def looped_until(m):
    def turn(state):
        return state[0] + 1, jnp.sin(state[1]) * 2  # here

    start = (0, lax.stop_gradient(m[0]))
    return m * lax.while_loop(lambda state: state[0] < len(m), turn, start)[1]


def untraceable(m):
    return unrolled(m) if m.sum() > 0 else m


def counts(backend, f):
    return [
        backend.count_operations(lambda arrays: [f(*arrays)], [jnp.ones((rows, 2))])
        for rows in (4, 8, 16)
    ]


@pytest.mark.parametrize(
    ("f", "culprit"),
    [
        (unrolled, unrolled),
        (jax.jit(unrolled), unrolled),
        (scanned, scanned),
        (looped_until, looped_until),
        (untraceable, unrolled),
    ],
)
def test_each_turn_counts_at_the_users_line(f, culprit, backend, marked_line):
    small, middle, large = counts(backend, f)
    assert large.total() - middle.total() == 2 * (middle.total() - small.total()) > 0
    assert (large - small).most_common(1)[0][0] == (__file__, marked_line(culprit))


def test_a_loop_in_a_rule_counts_at_the_rules_line(backend, marked_line):
    def rule(_, g):
        return (jnp.stack([2 * row for row in g]),)  # here

    identity = jax.custom_vjp(lambda m: m)
    identity.defvjp(lambda m: (m, None), rule)
    small, _, large = counts(backend, identity)
    assert set(large - small) == {(__file__, marked_line(rule))}


def test_whole_array_code_does_not_grow(backend):
    totals = {count.total() for count in counts(backend, lambda m: jax.nn.softmax(m @ m.T))}
    assert len(totals) == 1
