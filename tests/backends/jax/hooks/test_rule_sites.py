"""A hand-written rule gets further runs, whatever its kind and whatever was traced before."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters import ad
from jax.extend.core import Primitive
from jax.interpreters import mlir

from gradharness import CheckFailed, check, custom_vjp, to_device
from gradharness.backends.jax import _private

pytestmark = pytest.mark.gpu


def site(function):
    return __file__, function.__code__.co_firstlineno


def on_host(function, a):
    return jax.pure_callback(function, jax.ShapeDtypeStruct(a.shape, a.dtype), a)


def sine_with_a_workspace(kind, *, shared):
    """If `shared`, the rule reads what the latest call left, which need not be its own."""
    workspace = {}

    def save(a):
        workspace[a.dtype] = np.array(a)
        return np.sin(workspace[a.dtype])

    def slope(a):
        return np.cos(workspace[a.dtype] if shared else np.asarray(a))

    def rule(g, a):
        return g * on_host(slope, a + 0 * g)

    if kind == "ours":
        f = custom_vjp(lambda a: on_host(save, a))
        f.backward(rule)
    else:
        f = jax.custom_vjp(lambda a: on_host(save, a))
        f.defvjp(lambda a: (f(a), a), lambda a, g: (rule(g, a),))
    return jax.jit(lambda a: f(a))


def assert_caught_every_time(kind, device):
    x, options = jnp.array([1.0, -2, 3]), {"allow": {"host_read": "any"}, "device": device}
    right, wrong = (sine_with_a_workspace(kind, shared=shared) for shared in (False, True))
    jax.grad(lambda a: wrong(a).sum())(x)
    for _ in ("traced", "cached"):
        assert check(right, x, **options).outcome == "passed"
        with pytest.raises(CheckFailed, match="called twice"):
            check(wrong, x, **options)


@pytest.mark.parametrize("kind", ["native", "ours"])
def test_a_second_check_finds_what_the_first_did(kind, device):
    assert_caught_every_time(kind, device)


@pytest.mark.parametrize("kind", ["native", "ours"])
def test_a_second_check_finds_it_on_the_host(kind):
    assert_caught_every_time(kind, "cpu")


def test_a_second_check_finds_it_without_private_interfaces(monkeypatch):
    monkeypatch.setattr(_private, "IS_SUPPORTED", False)
    assert_caught_every_time("ours", "cpu")


def primitive(function):
    p = Primitive("users")
    p.def_impl(function)
    p.def_abstract_eval(lambda a, *_: a)
    mlir.register_lowering(p, mlir.lower_fun(function, multiple_results=False))
    return p


def product(sign):
    def rule(primals, tangents):
        (a, b), (da, db) = primals, tangents
        if type(da) is ad.Zero:
            return a * b, sign * a * db
        return a * b, da * b if type(db) is ad.Zero else da * b + a * db

    p = primitive(jnp.multiply)
    ad.primitive_jvps[p] = rule
    return lambda a, b: p.bind(a, b)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_primitives_rule_is_tried_with_each_leaf_alone(outer, x, device):
    checks = ["forward_mode", "second_order", "compiled"]
    assert check(outer(product(1)), x, x + 1, checks=checks, device=device).outcome == "passed"
    wrong = outer(product(-1))
    for _ in ("traced", "cached"):
        with pytest.raises(CheckFailed, match="with only b differentiated"):
            check(wrong, x, x + 1, device=device)


def doubled(t, *_):
    return 2 * t


def transposed(g, _):
    return [2 * g]


def nothing(_, g):
    return (None,)


def jvp(primals, tangents):
    return 2 * primals[0], 2 * tangents[0]


def by_defjvp():
    ad.defjvp(p := primitive(doubled), doubled)
    return p.bind, doubled


def by_deflinear():
    ad.deflinear2(p := primitive(doubled), transposed)
    return p.bind, transposed


def by_custom_jvp():
    f = jax.custom_jvp(lambda a: 2 * a)
    f.defjvp(jvp)
    return f, jvp


def by_a_rule_that_returns_none():
    f = jax.custom_vjp(lambda a: 2 * a)
    f.defvjp(lambda a: (2 * a, None), nothing)
    return f, nothing


OUTERS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "checkpoint": lambda f: jax.jit(jax.checkpoint(f)),
    "scan": lambda f: jax.jit(lambda a: jax.lax.scan(lambda c, _: (f(c), None), a, length=2)[0]),
    "cond": lambda f: jax.jit(lambda a: jax.lax.cond(a.sum() > 0, f, jnp.sin, a)),
}


@pytest.mark.parametrize("outer", OUTERS)
@pytest.mark.parametrize(
    "make", [by_defjvp, by_deflinear, by_custom_jvp, by_a_rule_that_returns_none]
)
def test_a_rule_is_reported_on_every_call(make, outer, x, watch):
    inner, rule = make()
    f = OUTERS[outer](lambda a: inner(a))
    for _ in ("traced", "cached"):
        assert watch(jax.grad(lambda a: f(a).sum()), x).rule_sites == [site(rule)]
    assert watch(f, x).rule_sites == []


def test_no_rule_of_jaxs_or_ours_counts(x, watch):
    def f(a):
        matrix = jnp.outer(a, jnp.tanh(a)) + 9 * jnp.eye(4)
        return jnp.linalg.solve(matrix, jnp.sort(a).cumsum()).max() * to_device(a)[0]

    assert watch(jax.grad(f), x).rule_sites == []


def test_a_kernel_gets_no_mark(x, watch):
    from jax.experimental import pallas

    def kernel(given, result):
        result[...] = jax.grad(lambda a: by_custom_jvp()[0](a).sum())(given[...])

    call = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
    assert "gradharness_mark" not in str(jax.make_jaxpr(call)(x))
