import pytest
import torch
from torch import nn

from tests.checks.numeric import failed, normal, result_of, said, solve, with_rule

pytestmark = pytest.mark.gpu

X = torch.linspace(0.1, 2, 6).reshape(2, 3)


def function(forward, backward):
    """`backward` takes the cotangent, the input and the output."""

    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x, y = x, forward(x)
            ctx.y = y.data
            return y

        @staticmethod
        def backward(ctx, g):
            return backward(g, ctx.x, ctx.y)

    return Own.apply


def written(result):
    return [finding.message for finding in result.findings if finding.check == "mutation"]


@pytest.mark.parametrize(
    ("wrong", "right", "message"),
    [
        (lambda x: x.unsqueeze_(0).sin(), lambda x: x.unsqueeze(0).sin(), "to the input x"),
        (lambda x: x.t_().sin(), lambda x: x.t().sin(), "forward pass writes to the input x"),
        (
            function(lambda x: x.sum(1), lambda g, x, y: g.unsqueeze_(1).expand_as(x)),
            function(lambda x: x.sum(1), lambda g, x, y: g.unsqueeze(1).expand_as(x)),
            "backward pass writes to the cotangent of output",
        ),
        (
            function(torch.sin, lambda g, x, y: g * x.t_().t().cos()),
            function(torch.sin, lambda g, x, y: g * x.cos()),
            "backward pass writes to the input x",
        ),
        (
            function(torch.exp, lambda g, x, y: y.mul_(g)),
            function(torch.exp, lambda g, x, y: y.mul(g)),
            "backward pass writes to output, which the forward pass returned",
        ),
    ],
)
def test_a_write_and_its_twin(wrong, right, message, device):
    (found,) = written(result_of(lambda x: wrong(x), X, device=device))
    assert message in found
    assert result_of(right, X, device=device).outcome == "passed"


def test_a_new_shape_for_an_integer_input(device):
    result = result_of(lambda x, i: x[i.squeeze_(1)], X, torch.tensor([[1], [0]]), device=device)
    assert written(result) == ["the forward pass writes to the input i"]


@pytest.mark.parametrize(("factor", "outcome"), [(0.5, "failed"), (1, "passed")])
def test_new_data_for_a_parameter(factor, outcome, device):
    def f(m, x):
        y = m(x)
        m.bias.data = m.bias.data * factor
        return y

    result = result_of(f, nn.Linear(3, 2), X, device=device)
    assert (result.outcome, len(written(result))) == (outcome, outcome == "failed"), said(result)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(lambda t: nn.Parameter(t, requires_grad=False), {"mutation"}), (nn.Buffer, set())],
)
def test_only_a_buffer_may_be_updated(kind, expected, device):
    module = nn.Module()
    module.scale = kind(torch.ones(3))
    assert failed(result_of(lambda m, x: m.scale.mul_(2) * x, module, X, device=device)) == expected


def doubling_in_place(g, *_):
    g *= 2
    return g


def test_a_rule_deep_in_the_graph_writes_to_its_cotangent(backend):
    def composed(rule):
        return lambda x: backend.xp.sin(with_rule(lambda x: 2 * x, rule)(x)).sum()

    result = solve(backend, composed(doubling_in_place), normal(3))
    lines = [(found.check, found.line) for found in result.findings]
    assert lines == [("mutation", doubling_in_place.__code__.co_firstlineno)] * backend.mutable
    assert not result.events
    assert solve(backend, composed(lambda g, x: 2 * g), normal(3)).outcome == "passed"


@pytest.mark.parametrize("on", ["the device", "cpu"])
@pytest.mark.parametrize(
    ("rule", "count"),
    [(doubling_in_place, 1), (lambda g, *_: g.data.mul_(2), 1), (lambda g, *_: 2 * g, 0)],
)
def test_a_function_deep_in_the_graph_writes_to_its_cotangent(rule, count, on, device):
    double = function(lambda x: 2 * x, rule)
    result = result_of(lambda x: double(x).sin(), X, device="cpu" if on == "cpu" else device)
    message = "Own.backward writes to its cotangent, which other operations may share"
    assert [found.message for found in result.findings] == [message] * count
    assert not result.events
    assert not any(counts.device_to_host for counts in (result.audit or {}).values())


def test_a_rule_under_vmap_is_let_be(device):
    double = with_rule(lambda x: 2 * x, lambda g, x: 2 * g)
    assert result_of(lambda x: torch.vmap(double)(x).sin(), X, device=device).outcome == "passed"


def test_a_nan_in_bfloat16_is_no_write():
    x = torch.tensor([1, float("nan")]).bfloat16()
    assert result_of(torch.nansum, x).checks["mutation"] == "passed"
