"""`check` on modules that keep state, or look at themselves."""

from typing import ClassVar

import pytest
import torch
from torch import nn

from tests.checks.numeric import failed, result_of, said

pytestmark = pytest.mark.gpu
X = torch.tensor([[0.5, -1], [2, 0.25]])


def test_a_module_with_no_parameters_is_left_as_it_was(device):
    class Warming(nn.Module):
        table, step = None, 0

        def forward(self, x):
            self.step += 1
            if self.table is None:
                self.table = torch.ones_like(x)
            return x * self.table * self.step

    module = Warming()
    for f, args in [(module, [X]), (lambda m, x: m[0](x), [[module], X])]:
        assert result_of(f, *args, device=device).outcome == "passed"
    assert result_of(torch.clone, X, reference=module, device=device).outcome == "passed"
    assert (module.table, module.step) == (None, 0)


@pytest.mark.parametrize("weight", [1.0, nn.Parameter(torch.ones(2))], ids=["none", "parameter"])
@pytest.mark.parametrize("on_module", [False, True])
def test_a_rule_that_keeps_its_input_on_its_module(device, weight, on_module):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, module):
            ctx.keeper = module if on_module else type("Keeper", (), {})
            ctx.keeper.x = x.detach()
            return x * x

        @staticmethod
        def backward(ctx, g):
            return 2 * g * ctx.keeper.x, None

    class Layer(nn.Module):
        def forward(self, x):
            return Square.apply(x * self.weight, self)

    layer = Layer()
    layer.weight = weight
    result = result_of(layer, X, device=device)
    assert failed(result) == ({"gradient"} if on_module else set()), said(result)


@pytest.mark.parametrize("wrt", [None, "x", "m.bias"])
def test_code_that_picks_parameters_by_requires_grad(device, wrt):
    def penalised(m, x):
        return m(x).sum() + sum(p.square().sum() for p in m.parameters() if p.requires_grad)

    result = result_of(penalised, nn.Linear(2, 2), X, wrt=wrt, device=device)
    assert result.outcome == "passed", said(result)


@pytest.mark.parametrize("factor", [1, 2])
def test_the_path_that_is_taken_without_gradients(device, factor):
    result = result_of(lambda x: x * (1 if torch.is_grad_enabled() else factor), X, device=device)
    assert failed(result) == (set() if factor == 1 else {"value"})


def test_inference_may_return_more(device):
    def f(x):
        return {"y": x * x} | ({} if torch.is_grad_enabled() else {"cache": x + 1})

    assert result_of(f, X, device=device).outcome == "passed"


def test_a_buffer_that_a_registry_rebinds(device):
    class Neuron(nn.Module):
        instances: ClassVar = []

        def __init__(self):
            super().__init__()
            self.register_buffer("charge", torch.zeros(2))
            self.instances.append(self)

        def forward(self, x):
            for neuron in self.instances:
                neuron.charge = torch.zeros_like(neuron.charge)
            return self.charge + x

    assert result_of(Neuron(), X, device=device).outcome == "passed"


@pytest.mark.parametrize("holds_module", [False, True])
def test_a_lazy_result_is_not_a_pass(device, holds_module):
    class Lazy:
        def __init__(self, *parts):
            self.parts = parts

    def f(m, x):
        return Lazy(m, 2 * x) if holds_module else Lazy(m.weight, x)

    result = result_of(f, nn.Linear(2, 2), X, device=device)
    assert (result.outcome, "returns a Lazy" in result.reason) == ("skipped", True)
    assert result_of(lambda x: Lazy(x, 2 * x), X, device=device).outcome == "passed"
