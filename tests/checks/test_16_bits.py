"""Where rounding is coarse, a fault must still stand out, and right code must still pass."""

import numpy as np
import pytest

from gradharness.backends import get_backend
from tests.checks.numeric import failed, leaf, normal, result_of, said, solve, with_rule

pytestmark = pytest.mark.gpu
FAULTS = [("bfloat16", 1.1), ("bfloat16", 0.9), ("float16", 1.02)]


@pytest.fixture(params=["torch", "jax"])
def backend(request, backend_on):
    return backend_on(request.param)


def is_narrow(x):
    return "16" in str(x.dtype)


@pytest.mark.parametrize(("dtype", "factor"), [*FAULTS, ("bfloat16", 1), ("float16", 1)])
def test_a_kernel_that_forgets_a_scale(backend, dtype, factor):
    xp = backend.xp

    def kernel(x):
        assert is_narrow(x)
        return xp.sin(x)

    f = with_rule(kernel, lambda g, x: factor * g * xp.cos(x))
    result = solve(backend, f, leaf(normal(16, 8), dtype), reference=xp.sin)
    assert result.outcome == ("passed" if factor == 1 else "failed"), said(result)
    assert ("a constant factor" in said(result)) == (factor != 1)


@pytest.mark.parametrize(("factor", "outcome"), [(1.06, "inconclusive"), (1.2, "failed")])
def test_a_branch_for_16_bits_is_never_passed_on_its_float64(backend, factor, outcome):
    xp, x = backend.xp, leaf(normal(16, 8), "bfloat16")

    def scale(x):
        return factor if is_narrow(x) else 1

    rule = with_rule(xp.sin, lambda g, x: scale(x) * g * xp.cos(x))
    assert solve(backend, rule, x).checks["gradient"] == "failed"
    assert solve(backend, lambda x: scale(x) * xp.sin(x), x).checks["value"] == outcome


def test_a_sum_that_stalls_in_bfloat16(backend_on):
    import jax

    def one_by_one(g, b):
        return jax.lax.scan(lambda total, row: (total + row, None), 0 * b, g)[0]

    def outcome(rule):
        f = with_rule(lambda b: jax.numpy.tile(b, (4096, 1)), rule)
        return solve(backend_on("jax"), f, leaf(np.ones(4), "bfloat16")).checks["gradient"]

    assert outcome(one_by_one) == "failed"
    assert outcome(lambda g, b: g.sum(0)) == "passed"


@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (1.25, "failed")])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_rule_may_cast_to_the_dtype_of_its_inputs(backend, dtype, factor, outcome):
    xp = backend.xp

    def rule(g, x):
        narrow_g, narrow_x = (xp.astype(a, getattr(xp, dtype)) for a in (g, x))
        return xp.astype(factor * narrow_g * xp.cos(narrow_x), x.dtype)

    result = solve(backend, with_rule(xp.sin, rule), leaf(normal(20), dtype))
    assert result.outcome == outcome, said(result)


def test_a_rule_that_runs_in_float32_is_held_to_that(backend):
    xp = backend.xp

    def rule(g, x):
        wide_g, wide_x = (xp.astype(a, xp.float32) for a in (g, x))
        return xp.astype(1.005 * wide_g * xp.cos(wide_x), x.dtype)

    assert failed(solve(backend, with_rule(xp.sin, rule), leaf(normal(20), "bfloat16")))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("narrow", ["bfloat16", "float16"])
def test_a_rule_that_narrows_its_cotangent_alone(backend, dtype, narrow):
    xp = backend.xp
    f = with_rule(
        xp.sin, lambda g, x: xp.astype(xp.astype(g, getattr(xp, narrow)), g.dtype) * xp.cos(x)
    )
    result = solve(backend, f, leaf(normal(20), dtype))
    assert failed(result) == {"gradient"}
    assert "rounds it to a narrower dtype" in said(result)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("returned", ["bfloat16", "float32"])
def test_mixed_precision_raises_no_alarm(returned, seed):
    backend = get_backend("torch", "cpu")
    xp = backend.xp

    def network(*arrays):
        x, w, v = (xp.astype(array, xp.bfloat16) for array in arrays)
        return xp.astype(xp.tanh(x @ w) @ v, getattr(xp, returned))

    shapes = {"x": (5, 4), "w": (4, 3), "v": (3, 2)}
    leaves = [leaf(normal(*s, seed=seed + sum(s)), path=path) for path, s in shapes.items()]
    result = solve(backend, network, *leaves)
    assert result.outcome == "passed", said(result)
    result = solve(backend, network, *leaves, reference=lambda x, w, v: xp.tanh(x @ w) @ v)
    assert result.outcome == "passed", said(result)


@pytest.mark.parametrize(
    "rule",
    [lambda g, x: 2 * g * x.cos(), lambda g, x: -(g.bfloat16() * x.bfloat16().cos()).to(x.dtype)],
)
def test_mixed_precision_does_not_hide_a_gross_fault(rule):
    f = with_rule(lambda x: x.bfloat16().sin().to(x.dtype), rule)
    assert failed(solve(get_backend("torch", "cpu"), f, normal(24) / 2)) == {"gradient"}


@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (1.01, "failed")])
def test_bfloat16_code_that_works_in_float32_is_held_to_that(factor, outcome):
    f = with_rule(
        lambda x: x.float().sin().to(x.dtype),
        lambda g, x: (factor * g.float() * x.float().cos()).to(x.dtype),
    )
    result = solve(get_backend("torch", "cpu"), f, leaf(normal(24), "bfloat16"))
    assert result.outcome == outcome, said(result)


def test_a_loss_under_autocast_that_is_right_by_chance():
    import torch

    def loss(w, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return (torch.nn.functional.gelu(x @ w) @ w).float().square().mean()

    generator = torch.Generator().manual_seed(34)
    w, x = (torch.randn(shape, generator=generator) for shape in [(4, 4), (5, 4)])
    assert result_of(loss, w, x, device="cpu").outcome == "passed"
