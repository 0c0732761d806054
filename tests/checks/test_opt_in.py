"""`forward_mode`, `second_order`, `compiled` and `batched`."""

import numpy as np
import pytest

from gradharness.backends import get_backend
from tests.checks.numeric import failed, leaf, normal, said, solve, with_rule

BOTH = frozenset({"forward_mode", "second_order"})


@pytest.fixture
def jax():
    import jax

    return jax


def on_jax(f, values, *checks):
    return solve(get_backend("jax", "cpu"), f, values, checks=frozenset(checks))


@pytest.mark.gpu
def test_right_code_passes_in_every_nesting(backend):
    xp = backend.xp
    leaves = leaf(normal(2, 3)), leaf([1 + 1j, 2, -1j], "complex64", "z")
    result = solve(backend, lambda x, z: xp.tanh(x) * z * xp.conj(z), *leaves, checks=BOTH)
    assert (result.checks["forward_mode"], result.checks["second_order"]) == ("passed",) * 2
    assert "over" not in said(result)


@pytest.mark.parametrize("values", [[0, 1, 1, -2], [1, 1, 1, 0.5]])
def test_kinks_raise_no_alarm(values):
    backend = get_backend("torch", "cpu")
    result = solve(backend, lambda x: x.relu() * x.max() + x.median(), values, checks=BOTH)
    assert result.outcome == "passed", said(result)


@pytest.mark.parametrize(
    ("tangent", "message"),
    [(lambda t: 2.002 * t, "a constant factor: 1.001"), (lambda t: 2 * t.double(), "float64")],
)
def test_a_wrong_tangent(tangent, message):
    import torch

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: 2 * g)
        jvp = staticmethod(lambda ctx, t: tangent(t))

    result = solve(get_backend("torch", "cpu"), Twice.apply, normal(4), checks={"forward_mode"})
    assert failed(result) == {"forward_mode"}
    assert message in said(result)


def test_forward_mode_does_not_apply_to_a_backward_rule():
    result = on_jax(with_rule(lambda x: 2 * x, lambda g, x: 2 * g), normal(2), *BOTH)
    assert (result.outcome, result.checks["forward_mode"]) == ("passed", "not_applicable")


def test_a_rule_with_a_detached_value_is_wrong_at_second_order(jax):
    cube = with_rule(lambda x: x**3, lambda g, x: 3 * g * x * jax.lax.stop_gradient(x))
    result = on_jax(cube, normal(3), "second_order")
    assert failed(result) == {"second_order"}
    assert "reverse over reverse" in said(result)


def test_a_second_derivative_that_is_not_finite_on_the_tape():
    backend = get_backend("numpy", "cpu")
    f = with_rule(lambda x: x**4 / 4, lambda g, x: g * x * backend.xp.sqrt(x**4))
    assert failed(solve(backend, f, [0, 1], checks={"second_order"})) == {"second_order"}


def test_each_nesting_is_tried(jax):
    f = jax.custom_jvp(jax.numpy.sin)
    f.defjvps(lambda t, y, x: t * jax.lax.stop_gradient(jax.numpy.cos(x)))
    nestings = {f.message.partition(":")[0] for f in on_jax(f, normal(3), *BOTH).findings}
    modes = "forward", "reverse"
    assert nestings == {f"{outer} over {inner}" for outer in modes for inner in modes}


@pytest.mark.parametrize(("factor", "caught_by"), [(1, set()), (1.01, {"compiled"})])
def test_code_that_differs_when_compiled(monkeypatch, factor, caught_by):
    backend = get_backend("jax", "cpu")
    scaled, compile_ = with_rule(lambda x: x * 1, lambda g, x: factor * g), backend.compile
    monkeypatch.setattr(backend, "compile", lambda f: compile_(lambda xs: f([scaled(xs[0])])))
    result = on_jax(backend.xp.sin, normal(3), "compiled")
    assert failed(result) == caught_by
    assert result.checks["compiled"] == ("failed" if caught_by else "passed")


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_right_code_passes_batched(backend_on, name):
    backend = backend_on(name)
    xp, index = backend.xp, leaf([2, 0], "int32", "index", grad=False)
    result = solve(
        backend, lambda x, i: xp.sin(x)[i] * xp.sum(x), normal(3), index, checks={"batched"}
    )
    assert result.checks["batched"] == "passed", said(result)


@pytest.mark.parametrize(("axis", "caught_by"), [(-1, set()), (0, {"batched"})])
def test_a_batching_rule_that_mixes_the_examples(axis, caught_by):
    import torch

    class Flip(torch.autograd.Function):
        forward = staticmethod(lambda x: x.flip(0))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, g: g.flip(0))
        vmap = staticmethod(lambda info, dims, x: (x.movedim(dims[0], 0).flip(axis), 0))

    result = solve(get_backend("torch", "cpu"), Flip.apply, normal(4), checks={"batched"})
    assert failed(result) == caught_by


def test_the_tape_has_no_compiler():
    result = solve(get_backend("numpy", "cpu"), lambda x: x * x, np.ones(2), checks={"compiled"})
    assert result.checks["compiled"] == "not_applicable"


def test_a_second_order_finding_points_at_the_rule():
    def rule(g, x):
        return 2 * g * x.detach()

    f = with_rule(lambda x: x * x, rule)
    result = solve(get_backend("torch", "cpu"), f, normal(3), checks={"second_order"})
    assert {(x.check, x.text) for x in result.findings} == {
        ("second_order", "return 2 * g * x.detach()")
    }
