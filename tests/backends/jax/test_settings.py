"""The user's settings hold for their own code, and come back as they were."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradharness import CheckFailed, check, custom_vjp, to_device, to_host

pytestmark = pytest.mark.gpu
CHECKS = ["second_order", "compiled", "batched"]


@pytest.fixture(params=["guarded", "cpu"])
def on(request, device):
    return device if request.param == "guarded" else "cpu"


@custom_vjp
def sine_and_argmax(a):
    return jnp.sin(a), a.argmax()


sine_and_argmax.backward(lambda g, a: g[0] * jnp.cos(a))


@pytest.mark.parametrize("level", ["disallow", "disallow_explicit"])
@pytest.mark.parametrize(
    ("f", "arguments"),
    [
        (jnp.sin, lambda x: [x]),
        (jnp.sin, lambda x: [x * 1j]),
        (jax.jit(lambda a, b: (2 * a * b, a.argmax())), lambda x: [x, x + 1]),
        (lambda a, unused: a * a, lambda x: [x, x + 1]),
        (sine_and_argmax, lambda x: [x]),
        (lambda a: to_device(jnp.sin(to_host(a))), lambda x: [x]),
        (jax.jit(lambda a, ref: a * ref[...]), lambda x: [x, jax.new_ref(x)]),
        (jax.jit(lambda a, k: a * jax.random.normal(k)), lambda x: [x, jax.random.key(0)]),
    ],
    ids=["real", "complex", "jit", "unused", "rule", "moves", "ref", "key"],
)
def test_a_transfer_guard_lets_our_own_copies_through(f, arguments, level, on):
    given = arguments(jnp.arange(1.0, 4))
    checks = CHECKS if f is sine_and_argmax else ["forward_mode", *CHECKS]
    with jax.transfer_guard(level):
        assert check(f, *given, checks=checks, device=on).outcome == "passed"


def test_a_transfer_guard_still_stops_the_users_copies(on):
    x = jnp.arange(1.0, 4)
    with jax.transfer_guard("disallow"), pytest.raises(CheckFailed, match="Disallowed host-to"):
        check(lambda a: a * np.ones(3, np.float32), x, allow={"transfer": "any"}, device=on)


def test_an_evaluation_undoes_what_it_and_the_users_code_changed(backend_on):
    backend, before = backend_on("jax"), dict(jax.config.values)
    with backend.evaluating(0, wide=False):
        assert jnp.zeros(1).dtype == np.float32
        jax.config.update("jax_enable_x64", True)
    with backend.evaluating(0, wide=True):
        assert jnp.zeros(1).dtype == np.float64
        jax.config.update("jax_numpy_rank_promotion", "raise")
    assert dict(jax.config.values) == before


@pytest.mark.parametrize("in_the_block", [False, True])
def test_a_change_that_a_with_block_hides_is_undone(in_the_block, backend_on):
    with jax.enable_x64(in_the_block), backend_on("jax").evaluating(0, wide=False):
        jax.config.update("jax_enable_x64", True)
    assert not jax.config.jax_enable_x64


def test_a_setting_that_another_overwrites_comes_back(backend_on):
    jax.config.update("jax_transfer_guard_device_to_device", "log")
    try:
        with backend_on("jax").evaluating(0, wide=False):
            jax.config.update("jax_transfer_guard", "allow")
        assert jax.config.jax_transfer_guard_device_to_device == "log"
    finally:
        jax.config.update("jax_transfer_guard_device_to_device", None)
