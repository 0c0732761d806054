"""Faults that show only when a rule or a module is used as training uses it."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradharness import accelerator, check, custom_vjp, guard, namespace, to_host
from gradharness.backends import get_backend
from gradharness.run.problem import Expectation
from tests.checks.numeric import failed, normal, result_of, said, solve, with_rule

pytestmark = pytest.mark.gpu
X = torch.tensor(normal(4, 8)).float()

NOT_LINEAR = {
    "clips": lambda xp, g: xp.clip(g, -3, 3),
    "flushes": lambda xp, g: xp.where(xp.abs(g) < 1e-3, 0 * g, g),
    "drops what is small beside the rest": lambda xp, g: xp.where(
        xp.abs(g) < 1e-3 * xp.max(xp.abs(g)), 0 * g, g
    ),
}


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("fault", NOT_LINEAR)
def test_a_rule_must_be_linear_in_its_cotangent(library, fault):
    backend, xp = get_backend(library, "sim"), namespace(library)
    f = with_rule(lambda x: x * x, lambda g, x: 2 * x * NOT_LINEAR[fault](xp, g))
    assert failed(solve(backend, f, normal(4, 8))) == {"linearity"}
    assert solve(backend, f, normal(4, 8), skip={"linearity": "meant"}).outcome == "passed"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-2, 1, 30])
def test_a_cotangent_stays_within_what_the_dtype_holds(dtype, size, device):
    f = with_rule(lambda x: x * x, lambda g, x: 2 * x * g)
    assert check(f, (size * X).to(dtype), device=device).checks["linearity"] == "passed"


@pytest.mark.parametrize(
    ("forward", "faults"), [(lambda x: x[::-1], {"gradient"}), (lambda x: np.round(x), set())]
)
def test_an_expected_gradient_still_meets_a_random_cotangent(forward, faults):
    f, expect = with_rule(forward, lambda g, x: g), Expectation(grad={"x": np.ones(3)})
    assert failed(solve(get_backend("numpy", "cpu"), f, [1.2, 2.1, 3.3], expect=expect)) == faults


class Cached(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.rate, self.make, self.table = nn.Parameter(torch.linspace(1, 2, 8)), make, None

    def forward(self, x):
        if self.table is None:
            self.table = self.make(self.rate)
        return x * self.rate * self.table


@pytest.mark.parametrize(
    ("make", "when"),
    [
        (torch.cos, "in a second training step"),
        (torch.ones_like, "after an evaluation under inference_mode"),
    ],
)
def test_a_cache_that_training_outlives(make, when, device):
    result = result_of(Cached(make), X, device=device)
    assert (failed(result), when in said(result)) == ({"training"}, True), said(result)


def test_a_copy_of_a_weight_that_goes_stale(device):
    product = custom_vjp(lambda x, weight, copy: x * copy)
    product.backward(lambda g, x, weight, copy: (g * copy, (g * x).sum(0), None))

    class Quantised(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.copy = nn.Parameter(X[0].clone()), None

        def forward(self, x):
            if self.copy is None:
                self.copy = self.weight.detach().clone()
            return product(x, self.weight, self.copy)

    result = result_of(Quantised(), X, device=device)
    assert any(f.check == "training" and "after an update" in f.message for f in result.findings)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    ],
)
def test_a_module_may_have_state_and_draw_numbers(make, device):
    torch.manual_seed(0)
    assert check(make(), X, device=device).checks["training"] == "passed"


def sine(backward):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

    Sine.backward = staticmethod(backward)
    return Sine.apply


def test_saved_tensors_that_are_read_twice(device):
    f = sine(lambda ctx, g: g * (ctx.saved_tensors[0].cos() + 0 * ctx.saved_tensors[0]))
    result = result_of(f, X, device=device)
    assert (failed(result), "under activation checkpointing" in said(result)) == (
        {"training"},
        True,
    )


def test_a_gradient_in_a_buffer_that_the_next_step_overwrites(device):
    buffers = {}

    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        buffer = buffers.setdefault((x.dtype, x.device, x.shape), torch.zeros_like(x).contiguous())
        return torch.mul(g, x.cos(), out=buffer)[:]

    result = result_of(sine(backward), X, device=device, skip={"gradient": "it fails too"})
    assert any("an earlier step" in f.message for f in result.findings), said(result)


@pytest.mark.parametrize(("factor", "faults"), [(1, set()), (1.01, {"gradient"})])
def test_a_reentrant_checkpoint_is_checked(factor, faults, device):
    f = sine(lambda ctx, g: factor * g * ctx.saved_tensors[0].cos())

    def model(layer, x):
        return checkpoint(lambda h: f(layer(h)), x, use_reentrant=True)

    layer = nn.Linear(8, 2)
    result = result_of(model, layer, X, device=device)
    assert (failed(result), result.checks["gradient"] != "inconclusive") == (faults, True), said(
        result
    )
    assert layer.weight.grad is None


def test_an_index_or_a_size_that_is_kept_outside_the_graph(device):
    kept = {}
    take = custom_vjp(lambda x, i: x.index_select(0, kept.update(i=i) or i))
    take.backward(lambda g, x, i: (torch.zeros_like(x).index_add(0, kept["i"], g), None))
    mean = with_rule(
        lambda x: kept.update(n=len(x)) or x.mean(0), lambda g, x: (g / kept["n"]).expand_as(x)
    )
    assert "called twice" in said(result_of(take, X, torch.tensor([0, 2, 3]), device=device))
    assert "at two sizes" in said(result_of(mean, X, device="sim"))


def test_a_rule_for_few_rows_is_not_blamed_for_what_it_leaves_unwritten_in_more():
    class Double(torch.autograd.Function):
        pending = 0  # forward passes since the last backward pass

        @staticmethod
        def forward(ctx, x):
            ctx.stale, Double.pending = float(Double.pending), Double.pending + 1
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            # New memory often holds the same twice, and something else after other work.
            new, Double.pending = torch.empty_like(g), 0
            return torch.cat([2 * g[:4], torch.where(new.isnan(), new, ctx.stale)[4:]])

    result = result_of(Double.apply, X[:, 0], device="sim")
    assert result.outcome == "passed", said(result)


def test_an_output_must_stay_on_the_device_unless_it_is_sent(device):
    assert failed(result_of(lambda x: (x.sin(), torch.zeros(0)), X, device=device)) == {"device"}
    assert check(lambda x: to_host(x.sin()), X, device=device).outcome == "passed"


def test_a_guard_says_that_some_work_stayed_on_the_host(device):
    there = torch.ones(2, device=accelerator("torch", device))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with guard("torch", device=device):
            _ = there + 1, X[0, 1].item()
    assert any("never reached the device" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("jvp", "fault"),
    [
        (lambda x, t: torch.stack([2 * x[i] * t[i] for i in range(len(x))]), "scalar_index"),
        (lambda x, t: t.mul_(2 * x).clone(), "mutation"),
    ],
)
def test_the_guards_watch_forward_mode(jvp, fault, device):
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda x: x * x)
        backward = staticmethod(lambda ctx, g: 2 * ctx.saved_tensors[0] * g)

        @staticmethod
        def setup_context(ctx, inputs, _):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

    Square.jvp = staticmethod(lambda ctx, t: jvp(*ctx.saved_tensors, t))
    assert fault in failed(result_of(Square.apply, X[0], checks="forward_mode", device=device))


def test_a_write_is_allowed_for_one_argument_alone(device):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, g):
            a, b = (x.data for x in ctx.saved_tensors)
            return b.mul_(g), a.mul_(g)

    def f(a, b):
        return Product.apply(a, b)

    found = result_of(f, X, X + 1, writes="a", device=device).findings
    assert [(one.check, one.leaf) for one in found] == [("mutation", "b")]
    assert check(f, X, X + 1, writes=["a", "b"], device=device).outcome == "passed"
    with pytest.raises(ValueError, match="writes names 'c'"):
        check(f, X, X, writes="c")


def only_in_16_bits(forward, rule):
    def narrow(*args):
        assert args[0].element_size() == 2
        return forward(*args)

    f = custom_vjp(narrow)
    f.backward(rule)
    return f


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("error", [0, 0.05])
def test_five_percent_in_a_few_elements_shows_in_16_bits(seed, error, device):
    rng = torch.Generator().manual_seed(seed)
    x, w = (torch.randn(shape, generator=rng).bfloat16() for shape in ((50, 40), (40, 24)))
    factors = 1 + error * (torch.rand(x.shape, generator=rng) < 0.02)
    f = only_in_16_bits(
        lambda x, w, _: x @ w,
        lambda g, x, w, factors: ((g @ w.T * factors).bfloat16(), x.T @ g, None),
    )
    options = {"reference": lambda x, w, _: x @ w, "wrt": [0, 1], "seed": seed, "device": device}
    assert failed(result_of(f, x, w, factors, **options)) == ({"gradient"} if error else set())


@pytest.mark.parametrize(
    ("dtype", "faults"), [(torch.float32, set()), (torch.bfloat16, {"gradient"})]
)
def test_a_sum_that_is_kept_in_16_bits(dtype, faults, device):
    def backward(g, x, w):
        total = torch.zeros_like(w, dtype=dtype)
        for rows, cotangents in zip(x.chunk(64), g.chunk(64), strict=True):
            total += rows.T.to(dtype) @ cotangents.to(dtype)
        return g @ w.T, total.bfloat16()

    x, w = (torch.tensor(normal(*shape)).bfloat16() for shape in ((128, 8), (8, 8)))
    f = only_in_16_bits(torch.matmul, backward)
    assert failed(result_of(f, x, w, reference=lambda x, w: x @ w, device=device)) == faults


def gelu_rule(g, x):
    inner = torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3))
    slope = 0.7978845608028654 * (1 + 3 * 0.044715 * x * x)
    return g * (0.5 * (1 + inner) + 0.5 * x * (1 - inner * inner) * slope)


def norm_rule(g, x):
    centred = x - x.mean(-1, keepdim=True)
    scale = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    y = centred * scale
    return scale * (g - g.mean(-1, keepdim=True) - y * (g * y).mean(-1, keepdim=True))


LONG_FORMULAS = {
    "gelu": (lambda x: nn.functional.gelu(x, approximate="tanh"), gelu_rule),
    "norm": (lambda x: nn.functional.layer_norm(x, x.shape[-1:]), norm_rule),
    "tanh": (torch.tanh, lambda g, x: g * (1 - x.tanh() ** 2)),
    "softmax": (
        lambda x: x.softmax(-1),
        lambda g, x: (y := x.softmax(-1)) * (g - (g * y).sum(-1, True)),
    ),
}


@pytest.mark.parametrize("name", LONG_FORMULAS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("size", "shift"), [(1, 0), (3, 0), (1, 2)])
def test_a_long_formula_in_16_bits_is_no_fault(name, dtype, size, shift, device):
    x = torch.tensor(size * normal(16, 48) + shift).to(dtype)
    result = result_of(with_rule(*LONG_FORMULAS[name]), x, device=device)
    assert not result.findings, said(result)
    f, reference = only_in_16_bits(*LONG_FORMULAS[name]), LONG_FORMULAS[name][0]
    result = result_of(f, x, reference=reference, device=device)
    assert not result.findings, said(result)


def test_a_right_rule_is_checkpointed_without_importing_the_compiler(project):
    script = """
import sys, torch
from gradharness import check, custom_vjp

sine = custom_vjp(lambda x: x.sin())
sine.backward(lambda g, x: g * x.cos())
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout())
result = check(lambda m, x: sine(m(x)), model, torch.randn(4, 3), device="cpu")
assert result.checks["training"] == "passed"
assert not {"torch._dynamo", "sympy"} & sys.modules.keys()
"""
    finished = project.python("-c", script)
    assert finished.code == 0, finished.output
