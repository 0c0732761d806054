"""Faults that look right from one angle, each beside the correct code that it resembles."""

import struct
from functools import partial

import numpy as np
import pytest
import torch

from gradharness import custom_vjp
from gradharness.backends import get_backend
from gradharness.run.problem import Expectation, Tolerance
from tests.checks.numeric import failed, leaf, normal, result_of, said, solve, with_rule


@pytest.fixture
def host():
    return get_backend("numpy", "cpu")


@pytest.mark.parametrize("rule", ["custom_vjp", "custom_jvp"])
@pytest.mark.parametrize("truth", ["itself", "reference", "expect"])
def test_a_rule_whose_forward_pass_is_another_function(backend_on, rule, truth):
    import jax

    def cube(power):
        f = getattr(jax, rule)(lambda x: x**power)
        if rule == "custom_vjp":
            f.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x * x * g,))
        else:
            f.defjvp(lambda x, t: (x[0] ** 3, 3 * x[0] ** 2 * t[0]))
        given = {
            "itself": {},
            "reference": {"reference": lambda x: x**3},
            "expect": {"expect": Expectation(value={"output": np.array([1.0, 8])})},
        }
        return solve(backend_on("jax"), f, [1, 2], **given[truth])

    assert cube(3).outcome == "passed"
    assert "value" in failed(result := cube(2))
    assert "when it is not differentiated, the value of output[1] is 4" in said(result)


@pytest.mark.parametrize("other", [lambda x: x * x + 1, lambda x: x.sum()])
def test_another_value_when_no_gradient_is_needed(other):
    backend = get_backend("torch", "cpu")
    assert "value" in failed(
        solve(backend, lambda x: x * x if x.requires_grad else other(x), [1, 2])
    )


UNSTABLE_RULES = {
    "saturated": (
        with_rule(lambda x: -np.log1p(np.exp(-x)), lambda g, x: g * (1 - 1 / (1 + np.exp(-x)))),
        [20, 18, 25],
    ),
    "cancelling": (with_rule(np.square, lambda g, x: ((2 * x + 1e7) - 1e7) * g), normal(5)),
}


@pytest.mark.parametrize("name", UNSTABLE_RULES)
@pytest.mark.parametrize(
    ("tolerance", "outcome"),
    [(Tolerance(), "inconclusive"), (Tolerance(1e-3), "failed"), (Tolerance(atol=4), "passed")],
)
def test_a_rule_that_loses_its_digits(host, name, tolerance, outcome):
    assert solve(host, *UNSTABLE_RULES[name], tolerance=tolerance).outcome == outcome


@pytest.mark.parametrize("seed", range(5))
def test_a_value_that_loses_its_digits(host, seed):
    xp, x = host.xp, normal(16, seed=seed) + 1e4

    def one_pass(x):
        return xp.mean(x * x) - xp.mean(x) ** 2

    for reference in (xp.var, None):
        result = solve(host, one_pass, x, reference=reference)
        assert result.checks["value"] in ("failed", "inconclusive")
    assert solve(host, xp.var, x).outcome == "passed"


@pytest.mark.parametrize("tolerance", [Tolerance(), Tolerance(1e-3)])
def test_a_true_zero_has_no_digits_to_lose(host, tolerance):
    def f(x):
        return host.xp.sum(x / host.xp.sum(x)) - 1

    results = (solve(host, f, normal(7, seed=seed) + 3, tolerance=tolerance) for seed in range(20))
    assert {result.outcome for result in results} == {"passed"}


@pytest.mark.parametrize(
    ("use", "outcome"),
    [
        (lambda g: g, "passed"),
        (lambda g: np.clip(g, -1, 1), "passed"),
        (np.ones_like, "failed"),
        (np.abs, "failed"),
        (lambda g: (g + 1) / 2, "failed"),
    ],
)
def test_expect_does_not_hide_what_a_rule_does_with_its_cotangent(host, use, outcome):
    f = with_rule(np.square, lambda g, x: 2 * x * use(g))
    expect = Expectation(grad={"x": np.array([2.0, 4])})
    assert solve(host, f, [1, 2], expect=expect, skip={"linearity": "it clips"}).outcome == outcome
    assert (solve(host, f, [1, 2], expect=expect).outcome == "passed") == (
        use(2.0) == 2 and use(-2.0) < 0
    )


@pytest.mark.parametrize("x", [2, 2.1])
@pytest.mark.parametrize(("error", "outcome"), [(0, "passed"), (1e-3, "failed")])
def test_a_wrong_expectation_is_not_taken_for_rounding(host, x, error, outcome):
    expect = Expectation(value={"output": np.array([round(x * x + error, 3)])})
    assert solve(host, lambda x: x * x, [x], expect=expect).outcome == outcome


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("slope", [-1, -0.2, 0, 0.1, 0.5, 1, 1.5])
def test_a_gradient_on_a_kink_lies_between_its_sides_or_zero(host, slope, dtype):
    f = with_rule(
        lambda x: np.maximum(x, x / 10) + x * x,
        lambda g, x: g * (np.select([x > 0, x < 0], [1, 0.1], slope).astype(x.dtype) + 2 * x),
    )
    result = solve(host, f, leaf([0, 0.5, 0, -1], dtype))
    assert result.outcome == ("passed" if 0 <= slope <= 1 else "failed"), said(result)


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_a_kink_with_many_sides_is_no_fault(host, seed):
    xp = host.xp

    def f(x):
        for layer in range(3):
            x = x @ xp.asarray(normal(3, 3, seed=3 * seed + layer), dtype=x.dtype)
            x = xp.maximum(x, xp.zeros_like(x))
        return x

    assert not failed(solve(host, f, np.zeros(3)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rtol_leaves_a_true_zero_its_rounding_in_every_check(dtype):
    import torch

    def f(x, bias):
        return torch.nn.functional.batch_norm(x + bias, None, None, training=True).tanh()

    leaves = leaf(normal(6, 8), dtype), leaf(normal(8, seed=1), dtype, "bias")
    result = solve(get_backend("torch", "cpu"), f, *leaves, tolerance=Tolerance(1e-3))
    assert result.outcome == "passed", said(result)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("share", [1e-4, 1e-5, 1e-6])
def test_curvature_is_not_taken_for_kinks_that_excuse_a_small_fault(host, seed, share):
    x = normal(1000, seed=seed)
    gradient = 20 * np.sinh(20 * np.tanh(x) / 8) / np.cosh(x) ** 2 / 8
    error = share * np.linalg.norm(gradient) * (np.arange(1000) == 500)

    def f(x):
        return np.sum(np.cosh(20 * np.tanh(x) / 8))

    right, wrong = (with_rule(f, lambda g, _, e=e: g * (gradient + e)) for e in (0, error))
    assert solve(host, right, leaf(x, "float64")).outcome == "passed"
    assert failed(solve(host, wrong, leaf(x, "float64"))) == {"gradient"}


def saving_logsumexp(dtype):
    class LogSumExp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            total = x.float().logsumexp(-1)
            ctx.save_for_backward(x, total.to(dtype))
            return total

        @staticmethod
        def backward(ctx, g):
            x, total = ctx.saved_tensors
            return g[:, None] * (x - total[:, None]).exp()

    return LogSumExp.apply


@pytest.mark.parametrize("rows", [4, 400])
def test_an_array_saved_in_16_bits_does_not_excuse_what_it_costs(rows):
    x = torch.tensor(normal(rows, 5)).float()
    assert not said(result_of(saving_logsumexp(torch.float32), x + 100, device="cpu")).count("16")
    far, near = (result_of(saving_logsumexp(torch.bfloat16), x + c, device="cpu") for c in (100, 0))
    assert (far.outcome, near.outcome) == ("inconclusive", "passed")
    assert all("a cast to 16 bits spares the value" in said(result) for result in (far, near))


@pytest.mark.parametrize("count", [5, 12])
@pytest.mark.parametrize("asked", [-1, -2])
def test_each_of_several_inputs_is_differentiated_alone(count, asked):
    class Sum(torch.autograd.Function):
        forward = staticmethod(lambda ctx, *terms: sum(terms))

        @staticmethod
        def backward(ctx, g):
            return *[g] * (count - 1), g if ctx.needs_input_grad[asked] else None

    result = result_of(Sum.apply, *torch.tensor(normal(count, 2)), device="cpu")
    assert failed(result) == (set() if asked == -1 else {"gradient"})


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("right", [True, False])
@pytest.mark.parametrize("initial", [0, 1])
def test_a_fault_that_an_initial_weight_hides(library, right, initial):
    product = custom_vjp(lambda x, w: x * w)
    product.backward(lambda g, x, w: (g * (w if right else initial), g * x))
    weight = leaf(np.full(3, initial), path="w")
    result = solve(get_backend(library, "cpu"), product, normal(3), weight)
    assert failed(result) == (set() if right else {"gradient"})
    assert right or "after moving the inputs that were all ones or zeros" in said(result)


def test_a_leaf_whose_gradient_is_nan_is_not_called_right():
    result = result_of(lambda x, y: torch.where(y > 0, y.sqrt(), 0) + x, *-torch.ones(2, 3))
    assert [x.verdict for x in result.leaves] == ["right", "unverified"]


@pytest.mark.parametrize("exponent", range(3, 10))
def test_the_zero_gradient_of_a_floor_of_large_numbers_is_no_fault(host, exponent):
    divisor = leaf([-3.842149 * 10.0**-exponent] * 2, path="y")
    x = [[-0.9, -1.1], [-0.1, 1.1], [0.2, -1]]
    for seed in range(5):
        assert not solve(host, host.xp.floor_divide, x, divisor, seed=seed).findings


@pytest.mark.parametrize("factor", [1, 2**20, 2**30, 1e20])
def test_whole_values_do_not_excuse_a_zero_gradient(factor):
    f = with_rule(lambda x: factor * x, lambda g, x: 0 * g)
    assert failed(result_of(f, np.arange(1.0, 4.0))) == {"gradient"}


@pytest.mark.parametrize(
    ("dtype", "factors"), [(torch.float32, [1e12] * 5 + [1e8]), (torch.float16, [2000] * 6)]
)
def test_nor_do_those_of_a_kernel_whose_dtype_has_no_fraction_there(dtype, factors):
    factors = torch.tensor(factors, dtype=dtype)

    def kernel(x):
        assert x.dtype == dtype
        return x * factors

    f = with_rule(kernel, lambda g, x: g * factors * (torch.arange(6) < 5))
    x = torch.linspace(1.1, 2.3, 6, dtype=dtype)
    assert "gradient" in failed(result_of(f, x, device="cpu"))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("right", [True, False])
def test_a_value_that_is_rounded_out_of_sight_is_not_taken_for_a_constant(host, seed, right):
    def norm(x):
        return struct.unpack("f", struct.pack("f", np.linalg.norm(x)))[0]

    def rule(g, x):
        return g / norm(x) - right * x * (g * x).sum() / norm(x) ** 3

    result = solve(host, with_rule(lambda x: x / norm(x), rule), normal(30, seed=seed), seed=seed)
    assert failed(result) == (set() if right else {"gradient"})


@pytest.mark.parametrize("right", [True, False])
def test_a_rule_that_takes_rows_to_follow_each_other(right):
    def rule(g, x):
        if x.stride(-1) == 1 and not right:
            x = x.as_strided(x.shape, (x.shape[1], 1))
        return 2 * x * g

    result = result_of(with_rule(torch.square, rule), torch.tensor(normal(3, 4)), device="cpu")
    assert failed(result) == (set() if right else {"layout"})
    assert right or "inputs with gaps between the rows" in said(result)


def test_a_mask_of_ones_does_not_hide_what_a_weight_of_ones_hides():
    product = custom_vjp(lambda x, w: x * w)
    product.backward(lambda g, x, w: (g, (g * x).sum(0)))

    def f(x, w, mask):
        return (product(x, w) + (mask - 1) * 1e4).softmax(-1)

    result = result_of(f, torch.tensor(normal(3, 4)).float(), torch.ones(4), torch.ones(3, 4))
    assert failed(result) == {"gradient"}


def in_float32_times(factor, x):
    return x * (factor if x.dtype == torch.float32 else 1)


@pytest.mark.parametrize("factor", [1, 1.01])
@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_the_fill_of_a_mask_hides_no_error_in_the_other_elements(fill, factor):
    rule = with_rule(partial(in_float32_times, factor), lambda g, x: g)
    hidden = torch.ones(5, 5).triu(1) > 0
    x = torch.tensor(normal(5, 5)).float()
    result = result_of(lambda x: (rule(x) / 3).masked_fill(hidden, fill), x, device="cpu")
    assert result.outcome == "passed" if factor == 1 else failed(result) == {"value"}


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_kink_does_not_make_an_error_in_float32_look_like_tf32(factor):
    rule = with_rule(partial(in_float32_times, factor), lambda g, x: in_float32_times(factor, g))

    def warp(image, theta):
        grid = torch.nn.functional.affine_grid(theta, image.shape, align_corners=False)
        return torch.nn.functional.grid_sample(rule(image), grid, align_corners=False)

    image = torch.tensor(normal(1, 2, 6, 6)).float()
    result = result_of(warp, image, torch.eye(2, 3)[None], device="cpu")
    assert result.outcome == "passed" if factor == 1 else "value" in failed(result)
