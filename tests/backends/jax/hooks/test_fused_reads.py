"""Inside a compiled program, only a walk over an array is a finding."""

import jax
import jax.numpy as jnp
import pytest

from tests.checks.numeric import result_of


def stepped(x):
    table = jnp.array([0.5, 0.25, 0.125, 0.0625])
    return jax.lax.fori_loop(0, 4, lambda i, y: jnp.sin(y) * table[i], x)


@pytest.mark.parametrize(
    ("f", "status"),
    [
        (lambda x: x[0] * x[1], "passed"),
        (stepped, "passed"),
        (lambda x: sum(x[i] ** 2 for i in range(len(x))), "failed"),
        (lambda x: jax.lax.fori_loop(0, len(x), lambda i, s: s + x[i] ** 2, 0.0), "failed"),
        (lambda x: jax.lax.fori_loop(0, len(x), lambda i, y: y.at[i].set(2 * x[i]), x), "failed"),
    ],
)
def test_compiled_reads(f, status):
    assert result_of(jax.jit(f), jnp.arange(1.0, 5)).checks["scalar_index"] == status


def test_an_eager_read_is_a_kernel():
    assert result_of(lambda x: x[0] * x[1], jnp.ones(4)).checks["scalar_index"] == "failed"
