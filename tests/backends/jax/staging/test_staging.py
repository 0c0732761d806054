"""A staged function must be indistinguishable from the eager one, but for what it costs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad

from gradharness import CheckFailed, check, custom_vjp, to_host
from gradharness.backends.jax.staging import tracing
from gradharness.backends.protocol import Partial
from gradharness.core.errors import HarnessError
from gradharness.hooking.recorder import Recorder
from gradharness.run.arming import watching

pytestmark = pytest.mark.gpu


def cpu():
    return jax.devices("cpu")[0]


def with_rule(rule):
    identity = jax.custom_vjp(lambda a: a)
    identity.defvjp(lambda a: (a, None), lambda _, g: (rule(g),))
    return identity


def with_our_rule(rule):
    identity = custom_vjp(lambda a: a)
    identity.backward(lambda g, a: rule(g))
    return identity


def by_default_on_host(a):
    with jax.default_device(cpu()):
        ones = jnp.ones(4)
    return a * ones


def callback(a):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(a.shape, a.dtype), a)


FUNCTIONS = {
    "smooth": lambda a: jnp.tanh(a) @ a,
    "weak": lambda a: jnp.where(a > 0, 1.0, 2.0),
    "narrowed": lambda a: (a / 3).astype(jnp.bfloat16).astype(a.dtype),
    "index": lambda a: a[0] * a,
    "branch": lambda a: a if a.sum() > 0 else -a,
    "mask": lambda a: a[a > 0],
    "numpy operand": lambda a: a * np.arange(4, dtype=np.float32),
    "list": lambda a: a * jnp.array([1.0, 2, 3, 4]),
    "numpy output": lambda a: np.ones(4, np.float32),
    "numpy draw": lambda a: a * np.random.rand(),
    "to_host": to_host,
    "device_put": lambda a: jax.device_put(a, cpu()),
    "zeros on host": lambda a: a + jnp.zeros(4, device=cpu()),
    "zeros_like on host": lambda a: a + jnp.zeros_like(a, device=cpu()),
    "arange on host": lambda a: a + jnp.arange(4.0, device=cpu()),
    "eye on host": lambda a: a @ jnp.eye(4, device=cpu()),
    "linspace on host": lambda a: a + jnp.linspace(0, 1, 4, device=cpu()),
    "default device": by_default_on_host,
    "rule indexes": with_rule(lambda g: g * g[0]),
    "rule reads": with_rule(lambda g: g * float(g.sum())),
    "rule calls back": with_rule(callback),
    "rule returns numpy": with_rule(lambda g: np.ones(4, np.float32)),
    "rule returns host zeros": with_rule(lambda g: jnp.zeros(4, device=cpu())),
    "rule narrows": with_rule(lambda g: g.astype(jnp.float16)),
    "our rule narrows": with_our_rule(lambda g: g.astype(jnp.float16)),
    "our rule moves": with_our_rule(to_host),
}


def behaviour(backend, f, x):
    recorder = Recorder()
    np.random.seed(0)
    try:
        with watching(backend, recorder):
            (y,), pullback = backend.vjp(f, [x])
            (gradient,) = pullback([y])
    except ValueError as error:
        return backend.classify(error), []
    infos = [backend.describe(array) for array in (y, gradient)]
    seen = [(e.check, e.phase, e.line, e.count) for e in recorder.events if not e.note]
    facts = seen, recorder.rule_reports, [str(info) for info in infos]
    return facts, np.concatenate([backend.fetch(array).ravel() for array in (y, gradient)])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_staging_hides_nothing(name, backend, x):
    def f(arrays):
        return [FUNCTIONS[name](*arrays)]

    staged = backend.stage(f)
    facts, values = behaviour(backend, f, x)
    for _ in ("first", "after an unwatched run"):
        staged_facts, staged_values = behaviour(backend, staged, x)
        assert staged_facts == facts
        np.testing.assert_allclose(staged_values, values, rtol=1e-5)
        if len(values):
            backend.vjp(staged, [x])
            assert str(backend.describe(staged([x])[0])) == facts[2][0]


def test_an_argument_that_a_program_refuses_is_taken_eagerly(x, device):
    weights = jnp.ones((4, 2), jnp.int4)
    assert check(lambda a, w: a @ w.astype(a.dtype), x, weights, device=device).outcome == "passed"
    with pytest.raises(CheckFailed, match="gradient failed"):
        check(
            lambda a, w: with_rule(jnp.negative)(a) @ w.astype(a.dtype), x, weights, device=device
        )


def test_what_cannot_be_compiled_runs_eagerly(backend, x):
    double = Primitive("with_no_lowering")
    double.def_impl(lambda a: 2 * a)
    double.def_abstract_eval(lambda a: a)
    ad.deflinear2(double, lambda g, _: [2 * g])
    staged = backend.stage(lambda arrays: [double.bind(*arrays)])
    assert staged([x])[0].tolist() == (2 * x).tolist()
    assert backend.vjp(staged, [x])[1]([x])[0].tolist() == (2 * x).tolist()


def test_a_fault_of_ours_is_not_taken_for_a_function_that_cannot_be_staged(backend, x, monkeypatch):
    monkeypatch.delattr(tracing, "user_passed_only_constants")
    with pytest.raises(HarnessError, match="staging failed: NameError"):
        backend.stage(lambda arrays: [jnp.sin(arrays[0])])([x])


def test_the_same_kind_of_error_from_jax_only_prevents_staging(backend, x):
    staged = backend.stage(lambda arrays: [arrays[0][arrays[0] > 0] * len(arrays[0].devices())])
    assert staged([x])[0].tolist() == [1, 3, 4]


def test_a_host_array_in_a_closure_is_still_refused(backend, x):
    on_host = backend.move(x, "host")
    with pytest.raises(ValueError, match="incompatible devices"):
        backend.stage(lambda arrays: [arrays[0] * on_host])([x])


def test_one_program_serves_every_evaluation_of_a_shape(backend, x, watch):
    calls = []

    def f(arrays):
        calls.append(None)
        a, n = arrays
        return [a * a * n, a.argmax(), jnp.sin(a)]

    staged, n = backend.stage(f), jnp.asarray(3)

    def gradient(a):
        outputs, pullback = backend.vjp(Partial(staged, [a, n], (True, False)), [a])
        assert outputs[0].shape == a.shape
        return pullback([a, None, 0 * a])[0]

    assert watch(gradient, x).events == []
    traced = len(calls)
    np.testing.assert_allclose(gradient(2 * x), 24 * x * x)
    np.testing.assert_allclose(staged([2 * x, n])[0], 12 * x * x)
    assert len(calls) == traced


def test_a_staged_function_nests_in_every_transformation(backend, x):
    cube = backend.stage(lambda arrays: [arrays[0] ** 3])

    def gradient(arrays):
        return backend.vjp(cube, arrays)[1]([jnp.ones(4)])

    def pulled(cotangents):
        return backend.vjp(cube, [x])[1](cotangents)

    np.testing.assert_allclose(backend.jvp(cube, [x], [x])[1][0], 3 * x**3)
    np.testing.assert_allclose(backend.jvp(gradient, [x], [x])[1][0], 6 * x**2)
    np.testing.assert_allclose(backend.vjp(gradient, [x])[1]([x])[0], 6 * x**2)
    np.testing.assert_allclose(backend.vmap(pulled)([x[None]])[0][0], 3 * x**3)
    np.testing.assert_allclose(backend.compile(cube)([x])[0], x**3)


def in_a_body(kept):
    f = jax.custom_jvp(lambda a: a * kept())
    f.defjvps(lambda t, _output, _a: t * kept())
    return f


@pytest.mark.parametrize(
    "make",
    [
        lambda: jnp.hanning(4),
        lambda: jnp.asarray(2.0),
        lambda: jax.nn.relu(jnp.arange(4.0) - 1),
        lambda: jax.random.normal(jax.random.split(jax.random.key(0))[1], (4,)),
    ],
)
@pytest.mark.parametrize(
    "using",
    [
        lambda kept: lambda a: a * kept(),
        lambda kept: with_rule(lambda g: g * kept()),
        in_a_body,
    ],
)
def test_what_f_keeps_is_an_array_and_f_is_still_staged(using, make, backend, x):
    kept, calls = functools.cache(make), []

    def f(arrays):
        calls.append(None)
        return [using(kept)(*arrays)]

    staged = backend.stage(f)
    (gradient,) = backend.vjp(staged, [x])[1]([x])
    traced = len(calls)
    backend.vjp(staged, [x])
    assert len(calls) == traced
    assert not isinstance(kept(), jax.core.Tracer)
    np.testing.assert_allclose(gradient, backend.vjp(f, [x])[1]([x])[0], rtol=1e-5)


def test_jaxs_own_constants_cost_no_compilation(backend, x, monkeypatch):
    def f(arrays):
        return [jnp.tril(jnp.outer(arrays[0], arrays[0]))[::2, 1:].mean(0) + 2]

    monkeypatch.setattr(jax, "ensure_compile_time_eval", lambda: pytest.fail("a constant was run"))
    assert backend.vjp(backend.stage(f), [x])[0][0].shape == (3,)
