"""Hand-written rules, JAX's and ours, and the convention for complex numbers."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradharness import CheckFailed, check, custom_vjp
from gradharness.core.errors import Unsupported
from gradharness.core.results import Finding

pytestmark = pytest.mark.gpu


def native(rule):
    def total(a):
        return a.sum()

    function = jax.custom_vjp(total)
    function.defvjp(lambda a: (a.sum(), a), lambda a, g: rule(a * g))
    return function


def failed(recorder):
    return [(r.check, r.leaf) for r in recorder.rule_reports if isinstance(r, Finding)]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda g: (g,), []),
        (lambda g: [g], []),
        (lambda g: (None,), []),
        (lambda g: (np.ones(4, np.float32),), [("device", "a")]),
        (lambda g: (jax.device_put(g, jax.devices("cpu")[0]),), [("device", "a")]),
        (lambda g: (g.astype(jnp.bfloat16),), [("dtype", "a")]),
        (lambda g: (g[None],), [("shape", "a")]),
        (lambda g: (1.0,), [("shape", "a")]),
        (lambda g: g, [("structure", None)]),
        (lambda g: (g, g), [("structure", None)]),
        (lambda g: ({"a": g},), [("structure", "a")]),
    ],
)
def test_what_a_native_rule_returns_is_inspected(rule, expected, x, watch):
    def gradient():
        with contextlib.suppress(TypeError, ValueError):
            jax.grad(native(rule))(x)

    assert failed(watch(gradient)) == expected


def test_a_leaf_is_named_by_its_argument_and_path(x, watch):
    def scaled(factor, params):
        return factor * params["w"].sum()

    function = jax.custom_vjp(scaled, nondiff_argnums=(0,))
    function.defvjp(
        lambda factor, params: (scaled(factor, params), None),
        lambda factor, _, g: ({"b": None, "w": jnp.full(4, g, jnp.float16)},),
    )
    recorder = watch(jax.grad(lambda p: function(2, params=p)), {"b": x, "w": x})
    assert failed(recorder) == [("dtype", "params['w']")]


def test_a_rule_inside_a_cached_jit_is_reported_again(x, watch):
    @custom_vjp
    def ours(a):
        return a.sum()

    ours.backward(lambda g, a: (a * g).astype(jnp.float16))
    for function in (ours, native(lambda g: (g.astype(jnp.float16),))):
        gradient = jax.jit(jax.grad(function))
        gradient(x)
        for _ in range(2):
            assert set(failed(watch(gradient, x))) == {("dtype", "a")}


def test_our_rule_is_inspected_once(x, watch):
    ours = custom_vjp(lambda a: a.sum())
    ours.backward(lambda g, a: np.ones(4, np.float32))
    assert failed(watch(jax.grad(ours), x)) == [("device", "a")]


def test_complex_cotangents_follow_torch_and_native_rules_follow_jax(backend, x):
    ours = custom_vjp(lambda z: z * z)
    ours.backward(lambda g, z: g * 2 * z.conj())
    theirs = jax.custom_vjp(lambda z: z * z)
    theirs.defvjp(lambda z: (z * z, z), lambda z, g: (g * 2 * z,))
    z, g = x * (1 + 2j), x * (3 - 1j)
    for square in (lambda z: z * z, ours, theirs):
        _, pullback = backend.vjp(lambda arrays, square=square: [square(arrays[0])], [z])
        np.testing.assert_allclose(pullback([g])[0], g * 2 * z.conj())


def test_a_second_derivative_goes_through_our_rule_not_its_forward(x):
    opaque = custom_vjp(lambda a: jax.lax.stop_gradient(a * a))
    opaque.backward(lambda g, a: 2 * a * g)
    first = jax.grad(lambda a: (opaque(a) ** 2).sum())
    np.testing.assert_allclose(jax.grad(lambda a: first(a).sum())(x), 12 * x * x)


def test_our_rule_takes_keys_numpy_arrays_and_integer_outputs(x):
    @custom_vjp
    def pick(a, indices, key):
        assert type(indices) is np.ndarray
        return a[indices], jax.random.fold_in(key, 1), a.argmax()

    pick.backward(lambda g, a, indices, key: (jnp.zeros(4).at[indices].add(g[0]), None, None))
    gradient = jax.jit(jax.grad(lambda a, key: pick(a, np.array([1, 1]), key)[0].sum()))
    assert gradient(x, jax.random.key(0)).tolist() == [0, 2, 0, 0]


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_forward_mode_through_a_rule_is_unsupported(outer, backend, x):
    f = outer(native(lambda g: (g,)))
    with pytest.raises(Unsupported):
        backend.jvp(lambda arrays: [f(arrays[0])], [x], [x])


def test_a_native_rule_is_inspected_on_the_host_too(x):
    f = native(lambda g: (g.astype(jnp.float16),))
    with pytest.raises(CheckFailed, match="what the rule of total returns for a is float16"):
        check(lambda a: f(a.astype(jnp.float16).astype(a.dtype)), x, device="cpu")


def test_a_custom_gradient_is_the_suspect_for_a_wrong_gradient(x, watch):
    def square(a):
        return a * a, lambda g: 3 * g * a

    gradient = jax.grad(lambda a: jax.custom_gradient(square)(a).sum())
    assert watch(gradient, x).rule_sites == [(__file__, square.__code__.co_firstlineno)]


def test_only_the_users_custom_jvp_is_a_suspect(x, watch):
    def whole(primals, tangents):
        return 2 * primals[0], 2 * tangents[0]

    def by_argument(tangent, _output, _a):
        return 2 * tangent

    one, other = (jax.custom_jvp(lambda a: 2 * a) for _ in range(2))
    one.defjvp(whole)
    other.defjvps(by_argument)
    for f, rules in [(one, [whole]), (other, [by_argument]), (jax.nn.relu, [])]:
        sites = [(__file__, rule.__code__.co_firstlineno) for rule in rules]
        assert watch(jax.grad(lambda a, f=f: f(a).sum()), x).rule_sites == sites
        assert watch(f, x).rule_sites == []
