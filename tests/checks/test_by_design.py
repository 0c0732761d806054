"""Gradients that differ from the forward pass's derivative on purpose, and ordinary models."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from gradharness import check, custom_vjp
from gradharness.backends import get_backend
from tests.checks.numeric import failed, normal, result_of, said, solve, with_rule

X = torch.tensor(normal(4, 3)).float()


def stopped(library):
    return (lambda x: x.detach()) if library == "torch" else jax.lax.stop_gradient


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_stop_fails_at_its_line_until_it_is_allowed(library):
    backend, stop = get_backend(library, "sim"), stopped(library)

    def straight_through(x):
        return backend.xp.sin(x + stop(backend.xp.round(x) - x))

    assert "stops a part of the gradient" in said(solve(backend, straight_through, normal(5)))
    assert solve(backend, straight_through, normal(5), stop_gradients=1).outcome == "passed"


def test_a_transform_inside_f_is_no_stop():
    def f(x):
        scaled = torch.vmap(lambda row: row * x[0])(X)
        return scaled + torch.func.jvp(torch.sin, (x,), (X,))[1] + x.detach()

    backend = get_backend("torch", "cpu")
    stops = backend.inspector.stops(lambda arrays: [f(*arrays)], [X.clone()])
    assert [stop.operation for stop in stops] == ["detach()"]


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_an_allowed_stop_hides_no_other_fault(library):
    double, stop = custom_vjp(lambda x: 2 * x), stopped(library)
    double.backward(lambda g, x: 2.01 * g)
    result = solve(
        get_backend(library, "sim"), lambda x: double(x) * stop(x), normal(5), stop_gradients=1
    )
    assert (failed(result), result.findings[0].culprit) == ({"gradient"}, "the rule of <lambda>")


def test_a_padding_row_passes_with_a_note():
    result = check(nn.Embedding(4, 3, padding_idx=0), torch.tensor([0, 2, 0]))
    assert "what padding_idx stops" in said(result)


@pytest.mark.parametrize(("factor", "faults"), [(-1, set()), (-1.01, {"gradient"})])
def test_a_reversed_gradient_is_held_to_the_stated_function(factor, faults):
    reverse = custom_vjp(lambda x: x * 1)
    reverse.backward(lambda g, x: factor * g)
    assert (
        failed(result_of(lambda x: reverse(x.sin()), X, derivative_of=lambda x: -x.sin())) == faults
    )


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, loss):
        ctx.save_for_backward(loss)
        return value.clone()

    @staticmethod
    def backward(ctx, g):
        return g, torch.ones_like(ctx.saved_tensors[0])


@pytest.mark.parametrize(("dropped", "faults"), [(False, set()), (True, {"gradient"})])
def test_an_attached_loss_must_reach_the_gradient(dropped, faults):
    def balance(x):
        return 0.01 * x.softmax(-1).mean(0).square().sum()

    def route(x):
        tied = Attach.apply(x.softmax(-1), balance(x))
        return x.softmax(-1) if dropped else tied

    result = result_of(route, X, added_loss=balance)
    assert (failed(result), result.outcome) == (faults, "failed" if faults else "passed"), said(
        result
    )


def test_what_f_closes_over_follows_it_and_is_left_as_it_was():
    layer, shift = nn.BatchNorm1d(3), torch.ones(3)
    result = check(lambda x: layer(x + shift), X)
    assert {leaf.path for leaf in result.leaves if leaf.gradient} == {
        "x",
        "layer.weight",
        "layer.bias",
    }
    assert (layer.weight.grad, layer.num_batches_tracked.item(), shift.is_cpu) == (None, 0, True)


def test_a_reference_may_close_over_other_tensors():
    ours, theirs = torch.ones(3, requires_grad=True), torch.ones(3)
    assert check(lambda x: x * ours, X, reference=lambda x: x * theirs).outcome == "passed"


def test_a_broadcast_gradient_that_torch_sums_is_a_note():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, s):
            ctx.save_for_backward(x, s)
            return x * s

        @staticmethod
        def backward(ctx, g):
            x, s = ctx.saved_tensors
            return g * s, g * x

    assert "which torch sums" in said(check(Scale.apply, X, X[0].clone()))


def test_rounding_in_another_layout_is_no_fault():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    assert (
        check(nn.Sequential(*layers), torch.randn(4, 3, 32, 32), device="cpu").outcome == "passed"
    )


def test_a_function_that_is_smooth_only_at_a_tiny_scale():
    result = result_of(lambda x: 1e-9 * x / (x.abs() + 1e-12), torch.zeros(1))
    assert not result.findings, said(result)


def test_noise_in_16_bits_is_no_fault():
    def noisy(x):
        return x * jax.random.normal(jax.random.key(0), x.shape, x.dtype)

    assert check(noisy, jnp.arange(1, 9, dtype=jnp.bfloat16)).outcome == "passed"


def test_a_sampler_with_an_implicit_gradient_is_not_verified():
    result = result_of(lambda a: jax.random.gamma(jax.random.key(0), a), jnp.arange(1.0, 4))
    assert (result.outcome, "right only on average" in result.reason) == ("inconclusive", True)


def test_attention_that_allows_only_a_fused_kernel_gets_a_float64_reference():
    def f(x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION):
            return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = torch.randn(1, 2, 4, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert check(f, x, device="sim").outcome == "passed"


@pytest.mark.skipif(not hasattr(nn.functional, "grouped_mm"), reason="this torch has none")
def test_a_grouped_product_gets_a_float64_reference():
    a, b, ends = torch.randn(8, 8), torch.randn(2, 8, 8), torch.tensor([4, 8], dtype=torch.int32)
    result = result_of(
        lambda a, b, e: nn.functional.grouped_mm(a, b, offs=e), a, b, ends, device="cpu"
    )
    assert (result.checks["gradient"], result.checks["value"]) == ("passed", "passed"), said(result)
    assert "does not run in float64" not in said(result)


@pytest.mark.parametrize(("factor", "faults"), [(1, set()), (1.01, {"gradient"})])
def test_a_function_may_seed_itself(factor, faults):
    double = custom_vjp(lambda x: 2 * x)
    double.backward(lambda g, x: 2 * factor * g)

    def f(x):
        torch.manual_seed(1)
        return double(x) * torch.rand(x.shape, dtype=x.dtype, device=x.device)

    result = result_of(f, X)
    assert (failed(result), result.outcome == "passed") == (faults, not faults), said(result)


def test_a_complex_leaf_may_follow_an_odd_number_of_real_ones():
    real, z = torch.tensor(0.5, dtype=torch.float64), torch.tensor(1 + 2j)
    assert check(lambda x, z: (x - z).abs(), real, z).outcome == "passed"


@pytest.mark.parametrize(("factor", "faults"), [(1, set()), (1.01, {"gradient"})])
def test_leaves_behind_a_tiny_layer_scale_are_resolved(factor, faults):
    rule = custom_vjp(lambda w: w * 1)
    rule.backward(lambda g, w: g * factor)

    def loss(x, first, second):
        return (x + 1e-10 * (x @ rule(first)) + 1e-10 * (x @ second)).logsumexp(1).mean()

    weights = (torch.tensor(normal(3, 3, seed=seed)).float() for seed in (1, 2))
    result = result_of(loss, X, *weights, device="cpu")
    assert failed(result) == faults, said(result)
    assert result.outcome != "inconclusive", said(result)


def sine(x):
    return with_rule(torch.sin, lambda g, x: g * x.cos())(x)


@pytest.mark.parametrize("gate", [0, 1e-6])
@pytest.mark.parametrize("activation", [torch.sin, sine])
def test_autocast_in_a_branch_that_the_value_hardly_shows(gate, activation):
    def f(layer, gate, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return x + gate * activation(layer(x))

    torch.manual_seed(0)
    assert check(f, nn.Linear(3, 3), torch.full((3,), float(gate)), X, device="cpu")


@pytest.mark.parametrize("seed", range(8))
def test_a_norm_after_spectral_norm_hides_its_state_from_the_value_alone(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.LayerNorm(4))
    assert check(lambda m, x: sine(m(x)), model, torch.randn(3, 4), device="cpu")


def test_a_hard_gumbel_softmax_has_the_soft_gradient():
    result = check(lambda x: nn.functional.gumbel_softmax(x, hard=True), X, device="cpu")
    assert "what gumbel_softmax stops" in said(result)


def test_stochastic_rounding_with_a_straight_through_gradient():
    def f(x, w):
        y = sine(x * w)
        return y + ((y + torch.rand_like(y)).floor() - y).detach()

    assert check(f, X, torch.ones(3), allow={"stop_gradient": 1})
