"""What tracing and caching must not change. Single expressions are in the conformance suite."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from gradharness import allow_scalar, to_device, to_host

pytestmark = pytest.mark.gpu

INDEX, READ, TRANSFER = "scalar_index", "host_read", "transfer"


def sine_on_host(a):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(a.shape, a.dtype), a)


@pytest.mark.parametrize(
    ("body", "check"), [(lambda a: a[0] * a, INDEX), (sine_on_host, READ)], ids=[INDEX, READ]
)
def test_a_jit_reports_on_every_call_whenever_it_was_cached(body, check, x, events):
    jitted = jax.jit(body)
    jitted(x)
    assert events(jitted, x) == [(check, "forward", 1)]
    jitted(x)
    assert events(lambda: [jitted(x) for _ in range(3)]) == [(check, "forward", 3)]


def printed(a):
    jax.debug.print("{}", a)
    return a


def sent(a):
    io_callback(lambda _: None, None, a)
    return a


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("branch", [sine_on_host, printed, sent])
def test_a_callback_in_a_branch_counts_when_it_is_taken(branch, outer, x, events):
    f = outer(lambda a: jax.lax.cond(a.sum() < 0, branch, jnp.sin, a))
    for _ in ("traced", "cached"):
        assert events(f, x) == []
        assert events(f, -x) == [(READ, "forward", 1)]


def test_a_taken_branch_counts_in_a_program_with_no_results(x, events):
    f = jax.jit(lambda a: jax.lax.cond(a.sum() < 0, lambda: (sent(a), None)[1], lambda: None))
    assert events(f, x) == []
    assert events(f, -x) == [(READ, "forward", 1)]


def test_a_cached_jit_reports_each_upload(x, events):
    double = jax.jit(lambda a: a * 2)
    values = np.asarray(x)
    double(values)
    assert events(lambda: [double(values), double(values)]) == [(TRANSFER, "forward", 2)]


def test_a_guard_leaves_nothing_in_a_trace(x, watch):
    jitted = jax.jit(lambda a: a[0])
    watch(jitted, x)
    assert "gradharness" not in str(jitted.trace(x).jaxpr)


def test_a_program_compiled_ahead_reports_on_every_call(x, events):
    before = jax.jit(sine_on_host).lower(x).compile()
    assert events(before, x) == [(READ, "forward", 1)]

    def compile_and_call_twice():
        compiled = jax.jit(lambda a: a[0]).lower(x).compile()
        return compiled(x), compiled(x)

    assert events(compile_and_call_twice) == [(INDEX, "forward", 2)]


def test_an_index_whose_result_is_unused_counts_as_it_does_eagerly(x, events):
    jitted = jax.jit(lambda a: (a[0], a)[1])
    assert events(jitted, x) == [(INDEX, "forward", 1)]
    assert events(lambda: jitted.lower(x).compile()(x)) == [(INDEX, "forward", 1)]


def test_each_turn_of_a_loop_counts(x, events):
    def nested(a):
        def row(_, total):
            return lax.fori_loop(0, 4, lambda j, t: t + a[j], total)

        return lax.fori_loop(0, 3, row, 0.0)

    assert events(jax.jit(nested), x) == [(INDEX, "forward", 12)]


def test_a_permit_inside_a_jit_holds_on_every_call(x, events):
    @jax.jit
    def permitted(a):
        with allow_scalar():
            return a[0] + sine_on_host(a)

    assert events(permitted, x) == events(permitted, x) == []


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_permit_around_the_first_call_does_not_silence_the_second(outer, x, events):
    def body(total, _):
        return total + total[0], None

    def twice(a):
        with allow_scalar():
            a, _ = lax.scan(body, a, length=2)
        return lax.scan(body, a, length=2)

    assert events(outer(twice), x) == [(INDEX, "forward", 2)]


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "nested"])
def test_a_rule_is_reported_in_the_backward_pass_at_its_own_line(
    outer, inner, x, watch, marked_line
):
    def rule(_, g):
        return (jax.pure_callback(np.sin, g, g) * g[0],)  # here

    identity = jax.custom_vjp(lambda a: a)
    identity.defvjp(lambda a: (a, None), rule)
    gradient = outer(jax.grad(inner(lambda a: identity(a).sum())))
    for _ in ("traced", "cached"):
        seen = {(e.check, e.phase, e.file, e.line) for e in watch(gradient, x).events}
        place = ("backward", __file__, marked_line(rule))
        assert seen == {(READ, *place), (INDEX, *place)}


def test_a_permit_around_a_call_does_not_reach_its_rule(x, events):
    identity = jax.custom_vjp(lambda a: a)
    identity.defvjp(lambda a: (a, None), lambda _, g: (g * g[0],))

    def loss(a):
        with allow_scalar():
            return identity(a).sum()

    assert events(jax.grad(loss), x) == [(INDEX, "backward", 1)]
    assert events(jax.jit(jax.grad(loss)), x) == [(INDEX, "backward", 1)]


def test_indexing_a_tangent_shows_in_the_backward_pass(x, events):
    total = jax.custom_jvp(jnp.sum)
    total.defjvp(lambda a, t: (a[0].sum(), sum(t[0][i] for i in range(4))))
    assert events(jax.grad(total), x) == [(INDEX, "backward", 4)]


def write_to_ref(a):
    ref = jax.new_ref(a)
    ref[0] = 1.0
    return ref[...]


@pytest.mark.parametrize(
    ("indexing", "count"),
    [
        (lambda a: jnp.unstack(a), 4),
        (lambda a: jnp.take(a, 1), 1),
        (lambda a: a.take(1), 1),
        (lambda a: lax.index_in_dim(a, 1, keepdims=False), 1),
        (lambda a: lax.dynamic_index_in_dim(a, a.argmax(), keepdims=False), 1),
        (lambda a: jax.new_ref(a)[0], 1),
        (write_to_ref, 1),
    ],
)
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_indexing_by_another_name(outer, indexing, count, x, events):
    assert (INDEX, "forward", count) in events(outer(indexing), x)


def test_a_pallas_kernel_may_index(x, events):
    from jax.experimental import pallas

    def kernel(given, result):
        result[pallas.program_id(0)] = 2 * given[pallas.program_id(0)]

    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    assert events(pallas.pallas_call(kernel, shape, grid=4, interpret=True), x) == []


def test_an_index_under_checkpoint_is_seen(x, events):
    assert (INDEX, "forward", 1) in events(jax.grad(jax.checkpoint(lambda a: a[0] * 2)), x)


@pytest.mark.parametrize(
    "innocent",
    [
        lambda a: jax.vmap(lambda row: row[0])(a.reshape(2, 2)),
        lambda a: jax.vmap(jax.jit(lambda row: row[0]))(a.reshape(2, 2)),
        lambda a: jax.vmap(lambda i: a[i])(jnp.arange(2)),
        lambda a: jax.grad(lambda b: jnp.cross(b[:3], b[1:]).sum())(a),
        lambda a: jax.jit(lambda key: [*jax.random.split(key)])(jax.random.key(0)),
        lambda a: jax.jit(lambda b: b * a)(a),
        lambda a: jax.jit(lambda b: b * np.ones(4))(a),
        lambda a: jnp.arange(0.0, 1.0, 0.25) + a[::-1],
        lambda a: jax.device_put(a, jax.devices()[0]) + a,
        lambda a: jnp.from_dlpack(a),
        jax.jit(lambda a: (sine_on_host(a), a * 2)[1]),
        lambda a: [jnp.unstack(a.reshape(2, 2)), jnp.take(a, jnp.arange(2)), jnp.median(a)],
    ],
)
def test_no_alarm(innocent, x, events):
    assert events(innocent, x) == []


def test_an_operation_that_crosses_several_times_is_one_event(x, events):
    assert events(jnp.bincount, abs(x).astype(int)) == [(READ, "forward", 1)]
    assert events(jax.device_get, [x, x + 1]) == [(READ, "forward", 1)]
    assert events(lambda: x[np.array([0, 1])]) == [(TRANSFER, "forward", 1)]


def test_the_gradient_of_a_copy_is_put_at_the_copy(x, host, watch, marked_line):
    def round_trip(a):
        return jax.device_put(a, host) * 2  # here

    def both_passes():
        y, pullback = jax.vjp(round_trip, x)
        return pullback(y)

    seen = [(e.check, e.phase, e.line) for e in watch(both_passes).events]
    line = marked_line(round_trip)
    assert seen == [(TRANSFER, "forward", line), (TRANSFER, "backward", line)]


@pytest.mark.parametrize("start", ["host", "device"])
def test_moves_are_no_events_and_the_gradient_goes_back(start, backend, x, events):
    a, gradients = backend.move(x, start), []

    def f(a):
        on_host = abs(to_host(2 * to_device(a)))
        return (on_host + jnp.zeros_like(on_host))[0]

    assert events(lambda: gradients.append(jax.grad(f)(a))) == []
    assert backend.describe(gradients[0]) == backend.describe(a)
    assert gradients[0].tolist() == [2, 0, 0, 0]


def test_an_array_made_on_the_host_by_default_is_on_the_host(x, host, events):
    def mixed():
        with jax.default_device(host):
            ones = jnp.ones(4)
        return float(np.asarray(ones)[0]) * x * ones

    assert events(mixed) == [(TRANSFER, "forward", 1)]


def test_reading_a_constant_to_compile_it_is_a_note(x, watch):
    (event,) = watch(jax.jit(lambda a: a * x), x).events
    assert (event.check, event.note) == (READ, True)


def test_another_thread_is_watched(x, events):
    def in_a_thread():
        thread = threading.Thread(target=lambda: float(jnp.ones(2).sum()))
        thread.start()
        thread.join()

    assert events(in_a_thread) == [(READ, "forward", 1)]


def test_a_pullback_outlives_its_guard(x, watch):
    double = jax.custom_vjp(lambda a: 2 * a)
    double.defvjp(lambda a: (2 * a, None), lambda _, g: (2 * g,))
    pullbacks = []
    watch(lambda: pullbacks.append(jax.vjp(double, x)[1]))
    assert pullbacks[0](x)[0].tolist() == [2, -4, 6, 8]


@pytest.mark.parametrize(
    ("refused", "check"),
    [
        (lambda x, on_host: x + on_host, "device"),
        (lambda x, _: jax.jit(float)(x.sum()), READ),
        (lambda x, _: jax.jit(lambda a: a[a > 0])(x), READ),
        (lambda x, _: jax.jit(lambda a: range(a.argmax()))(x), READ),
        (lambda x, _: jax.jit(lambda a: jnp.zeros(a.argmax()))(x), READ),
        (lambda x, _: jax.jit(lambda a: a[: a.argmax()])(x), READ),
        (lambda x, _: jax.grad(np.linalg.norm)(x), READ),
        (lambda x, _: x.reshape(3), None),
    ],
)
def test_classify(refused, check, backend, x):
    with pytest.raises((TypeError, ValueError, IndexError)) as raised:
        refused(x, backend.move(x, "host"))
    assert backend.classify(raised.value) == check
