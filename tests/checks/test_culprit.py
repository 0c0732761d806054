"""A wrong gradient is traced to the rule, the module or the operation that causes it."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from gradharness import custom_vjp, namespace
from gradharness.backends import get_backend
from tests.checks.numeric import failed, normal, result_of, said, solve


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


class Power(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, k):
        ctx.save_for_backward(x)
        ctx.k = k
        return x**k

    @staticmethod
    def backward(context, g):  # right only for squares
        return 2 * g * context.saved_tensors[0] ** (context.k - 1), None


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), activation

    def forward(self, x):
        return x + self.activation(self.linear(x))


def model(*activations):
    torch.manual_seed(0)
    return nn.Sequential(*map(Block, activations)), torch.randn(2, 4)


def test_the_wrong_call_of_a_rule_is_named_with_its_place():
    result = result_of(
        *model(Sine.apply, lambda x: Power.apply(x, 2), lambda x: Power.apply(x, 3), Sine.apply)
    )
    first = result.findings[0]
    assert (first.culprit, first.text.split("  #")[0]) == (
        "Power.backward",
        "def backward(context, g):",
    )
    assert "on the arguments that it met in 2 (Block)" in first.message
    assert "Sine" not in said(result)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("order", [1, -1])
def test_an_innocent_rule_is_not_blamed(backend, order):
    xp = namespace(backend)
    good, bad = custom_vjp(lambda x: xp.sin(x)), custom_vjp(lambda x: xp.tanh(x))
    good.backward(lambda g, x: g * xp.cos(x))
    bad.backward(lambda g, x: 1.01 * g / xp.cosh(x) ** 2)
    inner, outer = (good, bad)[::order]
    result = solve(get_backend(backend, "sim"), lambda x: outer(inner(x)), normal(3))
    assert ["1.01" in found.text for found in result.findings] == [True]


def test_where_every_rule_is_right_the_module_is_named():
    network, x = model(Sine.apply, torch.tanh, Sine.apply)
    network[1].linear.register_full_backward_hook(lambda _, inputs, __: (-inputs[0],))
    first = result_of(network, x).findings[0]
    assert first.culprit == "Linear"
    assert "in 1.linear" in first.message
    assert "each hand-written rule is right by itself" in first.message


def test_a_built_in_operation_is_named_at_its_line():
    def f(x):
        rows = Sine.apply(x)
        picked = nn.functional.embedding(
            torch.zeros(3, dtype=torch.long), rows, scale_grad_by_freq=True
        )
        return picked.tanh()

    first = result_of(f, torch.randn(2, 3), device="cpu").findings[0]
    assert (first.culprit, first.text.startswith("picked =")) == (
        "torch.nn.functional.embedding",
        True,
    )


def test_an_importable_rule_gets_a_case_that_fails_by_itself(project):
    project.env["GRADHARNESS_CACHE"] = str(project.root / "cache")
    project.write(
        "rules.py",
        """
from gradharness import custom_vjp
@custom_vjp
def power(x, k): return x**k
@power.backward
def _(g, x, k): return g * x ** (k - 1), None
""",
    )
    code = "import numpy, gradharness, rules; "
    code += "gradharness.check(lambda x: rules.power(rules.power(x, 1), 3), numpy.arange(1.0, 4))"
    file = re.search(r"as a case of its own: (\S+)", project.python("-c", code).output)[1]
    project.write("cases/alone.yaml", (project.root / file).read_text())
    assert project.gradharness("run", "cases").outcomes == {"power_alone[numpy]": "failed"}


def test_each_leaf_has_its_own_verdict():
    f = custom_vjp(lambda a, b: a * b)
    f.backward(lambda g, a, b: (g * b, -g * a))
    result = result_of(f, normal(3), normal(3, seed=1))
    assert {leaf.path: leaf.verdict for leaf in result.leaves} == {"a": "right", "b": "wrong"}


@pytest.mark.parametrize("scale", [1e-3, 1e-6])
def test_a_small_leaf_behind_a_cast_is_judged_by_itself(scale):
    flip = custom_vjp(lambda x: x * 1)
    flip.backward(lambda g, x: -g)
    a, b = torch.tensor(normal(8)).float(), torch.tensor(normal(8, seed=1)).float()
    result = result_of(lambda a, b: (a + scale * flip(b)).float().logsumexp(0), a, b)
    assert (failed(result), result.findings[0].leaf) == ({"gradient"}, "b")
    assert np.array_equal([leaf.verdict for leaf in result.leaves], ["right", "wrong"])
