import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradharness import CheckFailed, check, device_of, guard
from gradharness.backends import get_backend
from gradharness.core.leaves import Leaf

pytestmark = pytest.mark.gpu


def test_the_simulated_device_leaves_jax_as_it_was():
    earlier = jnp.arange(3.0)
    devices, settings, hooks = jax.devices(), dict(jax.config.values), dict(vars(type(earlier)))

    @guard("jax", device="sim")
    def failing():
        assert (earlier + 1).device == jax.devices()[0] == get_backend("jax", "sim").accelerator
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        failing()
    assert (jax.devices(), dict(jax.config.values)) == (devices, settings)
    assert dict(vars(type(earlier))) == hooks
    assert (earlier + 1).device == devices[0]
    assert memoryview(jax.device_put(earlier, jax.devices("cpu")[0])).nbytes == 12


def test_an_array_made_before_the_guard_is_on_the_device(device):
    earlier = jnp.arange(3.0)
    with pytest.raises(CheckFailed) as failure, guard("jax", device=device):
        np.asarray(earlier), earlier * 2
    assert [finding.check for finding in failure.value.result.findings] == ["host_read"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "complex128", "int64", "bool"])
@pytest.mark.parametrize("place", ["host", "device"])
def test_put_and_fetch(dtype, place, backend):
    leaf = Leaf("x", np.zeros(0), dtype, place).holding([[0, 1, 3]])
    with backend.evaluating(0, wide=dtype[-2:] in ("64", "28")):
        array = backend.put(leaf)
    info, fetched = backend.describe(array), backend.fetch(array)
    assert (info.dtype, info.device == "cpu", info.committed) == (dtype, place == "host", True)
    assert fetched.dtype == leaf.value.dtype
    assert fetched.tolist() == leaf.value.tolist()


def test_the_gradient_of_an_unused_host_leaf_is_uncommitted(backend, x):
    outputs, pullback = backend.vjp(lambda arrays: [arrays[0]], [x, backend.move(x, "host")])
    assert not backend.describe(pullback(outputs)[1]).committed


@pytest.mark.parametrize("place", ["host", "device"])
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_device_of_under_tracing(place, outer, backend, x, events):
    gradient = outer(jax.grad(lambda a: a @ jnp.arange(4.0, device=device_of(a))))
    a = backend.move(x, place)
    assert events(gradient, a) == []
    assert gradient(a).tolist() == [0, 1, 2, 3]


def test_float32_matrices_are_multiplied_in_float32(backend):
    values = np.random.default_rng(0).uniform(1, 2, (64, 64)).astype(np.float32)
    m = backend.put(Leaf("m", values, "float32"))
    np.testing.assert_allclose(m @ m, values.astype(float) @ values, rtol=2e-6)


def test_the_gpu_is_not_preallocated_and_the_environment_is_left_alone(device):
    script = f"""
import os, jax
from gradharness.backends import get_backend
accelerator = get_backend("jax", {device!r}).accelerator
jax.device_put(1.0, accelerator).block_until_ready()
assert (accelerator.memory_stats() or {{}}).get("pool_bytes", 0) < 2**30
assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("XLA_PYTHON_CLIENT")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: jax.random.bernoulli(key, 0.7, (9,)),
        lambda key: jax.random.normal(key, (9,)),
        lambda key: jax.random.randint(key, (9,), -3, 1000),
        lambda key: jax.random.categorical(key, jnp.zeros((9, 5))),
        lambda key: jax.random.bits(key, (9,)),
        lambda key: jax.random.normal(key, (9,), jnp.float32).astype(jnp.bfloat16).astype(float),
        lambda _: jax.random.normal(jax.random.key(-1), (9,)),
        lambda _: jax.random.normal(jax.random.PRNGKey(2**40 + 7), (9,)),
        lambda _: jax.random.normal(jax.jit(jax.random.key)(-5), (9,)),
    ],
)
def test_a_key_draws_the_same_in_the_reference(draw, backend):
    narrow = np.asarray(draw(jax.random.key(1)))
    with backend.evaluating(0, wide=True):
        wide = np.asarray(draw(jax.random.key(1)))
    np.testing.assert_allclose(wide, narrow, atol=1e-5)


def on_a_new_mesh(a):
    mesh = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(a)


@pytest.mark.parametrize("f", [jax.pmap(jnp.sin), on_a_new_mesh], ids=["pmap", "mesh"])
def test_jax_maps_over_the_device_by_default(f, device):
    assert check(f, jnp.ones((1, 4)), device=device).outcome == "passed"
