"""Inside a compiled program, only a walk over an array is a finding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.checks.numeric import result_of


def stepped(x):
    table = jnp.array([0.5, 0.25, 0.125, 0.0625])
    return jax.lax.fori_loop(0, 4, lambda i, y: jnp.sin(y) * table[i], x)


def restored(x):
    """Reads one entry of each of many histories, as a checkpointed loop does."""
    histories = [x * k for k in range(20)]
    return sum(jax.tree.map(lambda history: history[1], histories))


def walks_each_leaf(x):
    return sum(jax.tree.map(lambda a: sum(a[i] ** 2 for i in range(len(a))), [x, 2 * x]))


@pytest.mark.parametrize(
    ("f", "status"),
    [
        (lambda x: x[0] * x[1], "passed"),
        (stepped, "passed"),
        (restored, "passed"),
        (lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y * jnp.sin(restored(y)), x), "passed"),
        (walks_each_leaf, "failed"),
        (lambda x: sum(x[i] ** 2 for i in range(len(x))), "failed"),
        (lambda x: jax.lax.fori_loop(0, len(x), lambda i, s: s + x[i] ** 2, 0.0), "failed"),
        (lambda x: jax.lax.fori_loop(0, len(x), lambda i, y: y.at[i].set(2 * x[i]), x), "failed"),
    ],
)
def test_compiled_reads(f, status):
    assert result_of(jax.jit(f), jnp.arange(1.0, 5)).checks["scalar_index"] == status


def test_an_eager_read_is_a_kernel():
    assert result_of(lambda x: x[0] * x[1], jnp.ones(4)).checks["scalar_index"] == "failed"


TABLE = np.array([1, 2], np.float32)


@pytest.mark.parametrize(
    ("f", "status"),
    [
        (jax.jit(lambda x: x * TABLE), "passed"),
        (lambda x: jax.lax.scan(lambda h, _: (h * TABLE, None), x, length=2)[0], "passed"),
        (lambda x: x * TABLE, "failed"),
    ],
)
def test_a_compiled_constant_is_no_transfer_although_jax_keeps_it_as_a_residual(f, status):
    assert result_of(f, jnp.ones(2)).checks["transfer"] == status


def test_a_rule_that_uploads_a_constant_is_a_transfer():
    f = jax.custom_vjp(lambda x: x * 1)
    f.defvjp(lambda x: (x * 1, None), lambda _, g: (g * np.ones(2, np.float32),))
    assert result_of(f, jnp.ones(2)).checks["transfer"] == "failed"
