"""Writing in place means under the tape what it means in NumPy, or raises."""

import numpy as np
import pytest

from gradharness import custom_vjp
from gradharness.backends import using
from gradharness.core.leaves import Leaf

pytestmark = pytest.mark.gpu

POINT = np.array([[0.3, -1.2, 0.7], [1.5, 0.4, -0.8]])
PROGRAMS = [
    "y = xp.exp(x); y += x; y *= y",
    "y = x * 1; y[0] += x[1] ** 2",
    "y = xp.exp(x); z = y * y; y[:, 1:] = 0; y = y + z",
    "y = x * 1; row = y[0]; row *= x[1]",
    "z = x * 1; y = z.T[1:]; z[0] = x[1] ** 2",
    "y = x * 1; y.reshape(-1)[::2][1:] *= x[:, 0]",
    "y = x * 1; a, b = y[:, :2], y[:, 1:]; a *= x[:, :2]; b += a",
    "y = x * 1; z = y.copy(); z[0] = 0; w = y[i]; w[0] = 0; y = y * z",
    "y = x * 1; y[0], y[1] = y[1], y[0]",
    "y = xp.zeros((2, 3)); top = y[0]; y[:] = x * x; y = top",
    "y = xp.empty((2, 3)); y[0] = x[1]; y[1] = x[0, 1] ** 2",
    "y = xp.zeros(()); y += xp.sum(x * x); y -= x.max()",
    "y = xp.sum(x); y *= xp.sum(x)",
    "y = xp.ones((2, 3)); xp.multiply(x, x, out=y); xp.sin(y, y)",
    "y = xp.zeros(2); xp.add.at(y, i, x[0] ** 2)",
    "y = x * 1; xp.fill_diagonal(y, xp.sum(x)); y.sort(axis=1)",
    "y = x * 1; xp.put_along_axis(y, i[:2, None], x[:, 2:] ** 2, axis=1)",
    "c = xp.ones(3); y = x * c; c += 1; y = y * c",
    "y = x * fixed; fixed *= 3; y = y * fixed",
    "fixed[0] = xp.ones(3); fixed += xp.ones(3); y = x * fixed",
    "y = x[i]; i[:] = 0; y = y * x[i]",
    "y = x * x; x *= 2; y = y + xp.sin(x)",
]


def run(backend, program, x):
    names = {"x": x, "xp": backend.xp, "np": np, "fixed": put(backend, POINT + 1)}
    names["i"] = put(backend, np.array([1, 0, 1]))
    with using(backend):
        exec(program, names)
    return names["y"]


def put(backend, values):
    return backend.put(Leaf("x", values, str(values.dtype)))


def gradient(backend, program):
    (y,), pullback = backend.vjp(lambda a: [run(backend, program, *a)], [put(backend, POINT)])
    weights = np.random.default_rng(0).normal(size=y.shape)
    return backend.fetch(y), weights, backend.fetch(*pullback([put(backend, weights)]))


@pytest.mark.parametrize("program", PROGRAMS)
def test_value_and_gradient_are_those_of_the_untraced_program(tape, program):
    def untraced(point):
        return tape.fetch(run(tape, program, put(tape, point)))

    value, weights, found = gradient(tape, program)
    np.testing.assert_allclose(value, untraced(POINT))
    steps = np.eye(POINT.size).reshape(-1, *POINT.shape) * 1e-6
    slopes = [np.sum(weights * (untraced(POINT + h) - untraced(POINT - h))) / 2e-6 for h in steps]
    np.testing.assert_allclose(found.ravel(), slopes, rtol=1e-6, atol=1e-7)


def test_of_repeated_indices_only_the_write_that_stays_has_a_gradient(tape):
    value, weights, found = gradient(tape, "y = xp.zeros(2); y[i] = x[0]")
    stayed = np.isin(POINT[0], value)
    assert stayed.sum() == 2
    np.testing.assert_allclose(found[0], stayed * weights[[1, 0, 1]])


def test_a_write_to_an_input_shows_in_its_memory(tape):
    x = put(tape, POINT)
    tape.vjp(lambda a: [run(tape, "x[0] *= 2; y = x", *a)], [x])
    np.testing.assert_allclose(tape.fetch(x), POINT * [[2], [1]])


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        ("fixed += x", "lose its gradient"),
        ("fixed[0] = x[0]", "lose its gradient"),
        ("fixed[0, 0] = x[0, 0]", "lose its gradient|with a sequence"),
        ("xp.add.at(fixed, i, x[0])", "lose its gradient"),
        ("np.asarray(x)", "lose its gradient|Implicit conversion"),
        ("z = x * 1j; z.real[0] = x[0]", r"write to the \.real"),
        ("xp.i0(x)", "i0 has no derivative rule"),
        ("np.unwrap(x)", "unwrap has no derivative rule"),
        ("xp.putmask(x * 1, x > 0, 0.0)", "putmask has no derivative rule"),
        ("xp.linalg.lstsq(fixed, x, rcond=None)", "lstsq has no derivative rule"),
        ("xp.random.normal(loc=x)", "normal has no derivative rule"),
        ("xp.sum(a=x)", "that argument of sum has no derivative rule"),
        ("x.view('int64')", "'view' has no derivative rule"),
    ],
)
def test_nothing_loses_a_gradient_in_silence(tape, program, complaint):
    with pytest.raises((TypeError, ValueError, AttributeError), match=complaint):
        gradient(tape, program)


def test_a_function_with_no_rule_may_take_constants(tape):
    _, weights, found = gradient(tape, "y = x * xp.i0(xp.ones(3))")
    np.testing.assert_allclose(found, weights * np.i0(1))


def test_a_hand_written_rule_cannot_hide_an_argument(tape):
    def f(arrays):
        return [custom_vjp(lambda a: a * arrays[0])(arrays[0])]

    with using(tape), pytest.raises(TypeError, match="not among its arguments"):
        tape.vjp(f, [put(tape, POINT)])
