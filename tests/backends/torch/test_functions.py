"""Faults that only a native `torch.autograd.Function` can have."""

import pytest
import torch

from gradharness import CheckFailed, check
from tests.checks.numeric import failed, result_of, said

pytestmark = pytest.mark.gpu

X = torch.arange(8.0).reshape(4, 2)


def function(forward, backward, **more):
    methods = {"forward": forward, "backward": backward, **more}
    return type("Own", (torch.autograd.Function,), {k: staticmethod(v) for k, v in methods.items()})


def running_sum(vmap):
    return function(
        lambda x: x.cumsum(0),
        lambda ctx, g: g.flip(0).cumsum(0).flip(0),
        setup_context=lambda ctx, inputs, output: None,
        vmap=vmap,
    ).apply


@pytest.mark.parametrize(
    "vmap",
    [lambda info, dims, x: (x.cumsum(1), 0), lambda info, dims, x: (x.cumsum(0), dims[0])],
    ids=["takes the batch to be first", "takes it not to be"],
)
def test_a_vmap_rule_must_heed_the_axis(vmap, device):
    with pytest.raises(CheckFailed) as failure:
        check(running_sum(vmap), X, device=device, checks="batched")
    assert {found.check for found in failure.value.result.findings} == {"batched"}


def test_a_vmap_rule_that_heeds_the_axis_passes(device):
    f = running_sum(lambda info, dims, x: (x.movedim(dims[0], 0).cumsum(1), 0))
    assert check(f, X, device=device, checks="batched").checks["batched"] == "passed"


def test_a_rule_that_returns_nothing_is_blamed(device):
    def backward(ctx, g):
        return None

    with pytest.raises(CheckFailed) as failure:
        check(function(lambda ctx, x: x * x, backward).apply, X, device=device)
    assert {found.line for found in failure.value.result.findings} == {
        backward.__code__.co_firstlineno
    }


@pytest.mark.parametrize(("method", "notes"), [("mul_", 1), ("mul", 0)])
def test_a_write_to_what_ctx_holds_is_noted(method, notes, device):
    def forward(ctx, x):
        ctx.slope = 2 * x
        return x * x

    f = function(forward, lambda ctx, g: getattr(ctx.slope, method)(g)).apply
    result = result_of(f, X, device=device)
    assert sum("ctx.slope" in remark.message for remark in result.remarks) == notes
    assert len(failed(result) & {"repeatable"}) == notes


def test_one_leaf_alone_shows_a_misread_needs_input_grad(device):
    f = function(lambda ctx, x, w: x + w, lambda ctx, g: (g * ctx.needs_input_grad[1], g)).apply
    with pytest.raises(CheckFailed, match="gradient"):
        check(lambda x, w: f(x, w), X, X + 1, device=device, wrt="x")


def with_statistic(factor=2, *, marked):
    def forward(ctx, x):
        mean = x.mean()
        ctx.mark_non_differentiable(*[mean] * marked)
        return mean, 2 * x

    return function(forward, lambda ctx, _, g: factor * g).apply


def test_an_output_that_is_marked_non_differentiable_is_left_out(device):
    result = result_of(with_statistic(marked=True), X, device=device)
    assert (result.outcome, result.checks["gradient"]) == ("passed", "passed")
    assert "output[0] is marked non-differentiable" in said(result)


@pytest.mark.parametrize(
    "f",
    [
        with_statistic(marked=False),
        with_statistic(3, marked=True),
        lambda x: with_statistic(marked=True)(x)[0],
    ],
    ids=["not marked", "another output is wrong", "nothing else is returned"],
)
def test_a_mark_excuses_nothing_else(f, device):
    assert failed(result_of(f, X, device=device)) == {"gradient"}


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(f, backend="aot_eager")])
def test_a_detached_output_fails_and_is_named(wrap):
    f = wrap(lambda x: {"loss": x.sin().sum(), "mean": x.mean().detach()})
    with pytest.raises(CheckFailed, match=r"output\.mean is detached .* leave it out"):
        check(f, X, device="cpu")


def test_a_rule_with_a_backward_pass_of_its_own(device):
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x
        return layer(x)

    def backward(ctx, g):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.layer(x), g)
        return None, x.grad

    arguments = lambda m, x: function(forward, backward).apply(m, x), torch.nn.Linear(2, 2), X
    result = result_of(*arguments, device=device)
    assert [leaf.verdict for leaf in result.leaves] == ["right"] * 3
    assert result_of(*arguments, wrt="x", device=device).outcome == "passed"
