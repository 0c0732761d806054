"""`guard` around a jitted training step, as its user would write one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradharness import CheckFailed, guard

pytestmark = pytest.mark.gpu


def log(loss):
    jax.debug.callback(lambda value: None, loss)  # here


def training(after_loss):
    def loss_of(params, batch):
        def cell(state, row):
            return jnp.tanh(state @ params["w"] + row + params["b"]), None

        state, _ = jax.lax.scan(cell, jnp.zeros(3), batch)
        loss = jnp.mean((state - 0.5) ** 2)
        after_loss(loss)
        return loss

    @jax.jit
    def step(params, key):
        key, subkey = jax.random.split(key)
        batch = 0.1 * jax.random.normal(subkey, (5, 3))
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        return jax.tree.map(lambda p, g: p - 0.2 * g, params, gradients), key, loss

    def run(params, key):
        for _ in range(3):
            params, key, loss = step(params, key)
        return loss

    return run, {"w": jnp.eye(3) / 2, "b": jnp.zeros(3)}, jax.random.key(0)


def test_a_clean_step_passes_and_trains_as_it_does_unguarded(device):
    run, params, key = training(lambda loss: None)
    unguarded = run(params, key)
    with guard("jax", device=device) as seen:
        loss = run(params, key)
    assert [event for event in seen.events if not event.note] == []
    np.testing.assert_allclose(loss, unguarded, rtol=1e-2)


def test_a_planted_callback_is_reported_at_its_line(device, marked_line):
    run, params, key = training(log)
    run(params, key)
    for _ in range(2):
        with pytest.raises(CheckFailed) as failure, guard("jax", device=device):
            run(params, key)
        (finding,) = failure.value.result.findings
        assert (finding.check, finding.phase, finding.count) == ("host_read", "forward", 3)
        assert (finding.file, finding.line) == (__file__, marked_line(log))
