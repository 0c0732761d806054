"""The backend protocol, as the NumPy and CuPy backends share it."""

import gc
import inspect
import threading
import weakref
from typing import get_args

import numpy as np
import pytest

from gradharness import custom_vjp, device_of, to_device, to_host
from gradharness.backends import using
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.names import Layout
from gradharness.core.source_lines import raising_site
from gradharness.hooking.recorder import Recorder
from gradharness.run.arming import watching

pytestmark = pytest.mark.gpu

VALUES = np.arange(1, 7, dtype="float32").reshape(2, 3)


def put(backend, values=VALUES, **details):
    return backend.put(Leaf("x", values, str(values.dtype), **details))


def both_passes(backend, f, x):
    """The gradient, and each event as its check and phase."""
    with watching(backend, recorder := Recorder()):
        (y,), pullback = backend.vjp(lambda arrays: [f(*arrays)], [x])
        recorder.phase = "backward"
        (gradient,) = pullback([backend.xp.ones_like(y)])
    return gradient, recorder.events


@pytest.mark.parametrize("layout", get_args(Layout))
def test_an_array_is_put_in_its_layout(tape, layout):
    values = np.tile(np.arange(24.0).reshape(2, 3, 4), (2, 1, 1, 1))
    array = put(tape, values, layout=layout)
    assert tape.layout_of(array) == layout
    np.testing.assert_array_equal(tape.fetch(array), values)


def test_arrays_are_made_on_the_device_unless_told(on_device):
    xp, device, host = on_device.xp, put(on_device), put(on_device, place="host")
    with using(on_device):
        made = [
            (device, [xp.zeros(2), xp.asarray(host), xp.ones_like(host, device=device_of(device))]),
            (host, [xp.sum(host), xp.zeros_like(host), xp.eye(2, device=device_of(host))]),
        ]
    for model, arrays in made:
        assert {on_device.describe(a).device for a in arrays} == {on_device.describe(model).device}


@pytest.mark.parametrize("place", ["device", "host"])
def test_a_move_and_its_gradient_are_no_transfer(on_device, place):
    x = put(on_device, place=place)
    gradient, events = both_passes(on_device, lambda a: to_host(to_device(to_host(a)) * 2)[0, 1], x)
    assert events == []
    assert on_device.describe(gradient) == on_device.describe(x)
    assert on_device.fetch(gradient).tolist() == [[0, 2, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x[0, 1]", ["scalar_index"]),
        ("sum(x[0])", ["scalar_index"] * 3),
        ("x[[0, 1], [1, 2]]", ["transfer"]),
        ("xp.unstack(x[0])[1]", ["scalar_index"]),
        ("xp.unstack(x)[1] * xp.take(x, 1, axis=0)", []),
        ("xp.take(x, 1) * x[0].take(1, axis=0)", ["scalar_index"] * 2),
        ("x * (1.0 in x[0])", ["host_read"]),
        ("x[x > 2]", ["host_read"]),
        ("x * float(x.sum())", ["host_read"]),
        ("x * len(x.tolist())", ["host_read"]),
        ("xp.unique_counts(x).values", ["host_read"]),
        ("x * xp.asarray(2.0) * np.float32(2)", []),
        ("x * xp.asarray([1.0, 2.0, 3.0])", ["transfer"]),
    ],
)
def test_an_operation_is_one_event_traced_or_not(on_device, source, expected):
    def f(x):
        return eval(compile(source, "<user>", "eval"), {"x": x, "xp": on_device.xp, "np": np})

    x = put(on_device)
    with watching(on_device, untraced := Recorder()):
        f(x)
    for events in (untraced.events, both_passes(on_device, f, x)[1]):
        found = [(event.check, event.phase, event.file) for event in events]
        assert found == [(check, "forward", "<user>") for check in expected]


def test_an_event_in_a_built_in_rule_names_the_forward_line(on_device):
    def f(x):
        return on_device.xp.asarray(x, device="cpu")

    line = inspect.getsourcelines(f)[1] + 1
    _, events = both_passes(on_device, f, put(on_device))
    assert [(e.check, e.phase, e.file, e.line) for e in events] == [
        ("transfer", phase, __file__, line) for phase in ("forward", "backward")
    ]


def test_an_error_in_a_built_in_rule_names_the_forward_line(on_device):
    def f(arrays):
        return [arrays[0] @ arrays[0].T]

    _, pullback = on_device.vjp(f, [put(on_device)])
    with pytest.raises((TypeError, ValueError)) as raised:
        pullback([np.ones((2, 2), "float32")])
    assert raising_site(raised.value) == (__file__, inspect.getsourcelines(f)[1] + 1)
    assert on_device.classify(raised.value) == "device"


def test_other_threads_are_watched(on_device):
    x = put(on_device)
    with watching(on_device, recorder := Recorder()):
        thread = threading.Thread(target=lambda: x.tolist())
        thread.start()
        thread.join()
    assert [event.check for event in recorder.events] == ["host_read"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x + host", "device"),
        ("host * x", "device"),
        ("x @ host.T", "device"),
        ("host @ x.T", "device"),
        ("x.dot(host.T)", "device"),
        ("xp.stack([x, host])", "device"),
        ("xp.linalg.solve(x[:, :2], host)", "device"),
        ("np.asarray(x)", "host_read"),
        ("x + x.T", None),
    ],
)
def test_refusals_are_classified_traced_or_not(on_device, source, expected):
    def f(arrays):
        return [eval(source, {"x": arrays[0], "host": VALUES, "xp": on_device.xp, "np": np})]

    for run in (f, lambda arrays: on_device.vjp(f, arrays)):
        with pytest.raises((TypeError, ValueError)) as raised:
            run([put(on_device)])
        assert on_device.classify(raised.value) == expected


def test_a_loop_is_counted_and_a_whole_operation_is_not(tape):
    xp = tape.xp
    looped = custom_vjp(lambda a: a * a)
    looped.backward(lambda g, a: xp.stack([2 * g[i] * a[i] for i in range(len(a))]))

    def totals(f):
        with using(tape):
            points = [put(tape, np.ones((n, 3))) for n in (8, 16, 32)]
            return [tape.count_operations(lambda a: [f(*a)], [x]).total() for x in points]

    for loop in (looped, lambda a: sum(row * 2 for row in a)):
        small, middle, large = totals(loop)
        assert large - middle == 2 * (middle - small) > 0
    assert len(set(totals(lambda a: xp.cumprod(xp.stack(xp.unstack(a)), axis=0)))) == 1


def test_forward_mode(tape):
    x, tangent = put(tape), put(tape, VALUES[::-1].copy())
    xp = tape.xp
    _, tangents = tape.jvp(lambda a: [xp.exp(1j * a[0]), xp.argmax(a[0])], [x], [tangent])
    expected = 1j * np.exp(1j * VALUES) * VALUES[::-1]
    np.testing.assert_allclose(tape.fetch(tangents[0]), expected, rtol=1e-5)
    assert tangents[1] is None


def test_an_inner_gradient_is_not_confused_with_an_outer_one(tape):
    def f(arrays):
        (x,) = arrays
        _, pullback = tape.vjp(lambda inner: [x * inner[0] ** 2], [x])
        return pullback([x])  # 2 x^3

    (y,), pullback = tape.vjp(f, [put(tape)])
    np.testing.assert_allclose(tape.fetch(*pullback([tape.xp.ones_like(y)])), 6 * VALUES**2)


def test_a_long_chain_needs_no_recursion(tape):
    def f(arrays):
        (x,) = arrays
        for _ in range(1500):
            x = -x
        return [x]

    _, pullback = tape.vjp(f, [put(tape)])
    np.testing.assert_array_equal(tape.fetch(*pullback([put(tape)])), VALUES)


def test_what_cannot_be_had_says_so(tape):
    for attempt in (tape.vmap, tape.compile, lambda _: tape.put(Leaf("x", VALUES, "bfloat16"))):
        with pytest.raises(Unsupported):
            attempt(abs)


def test_memory_is_freed_without_the_cycle_collector(tape):
    saved = []

    def f(arrays):
        y = tape.xp.exp(arrays[0])
        saved.append(weakref.ref(y.state.value))
        return [tape.xp.sum(y * y)]

    gc.disable()
    try:
        tape.vjp(f, [put(tape)])
        assert saved[0]() is None
    finally:
        gc.enable()
