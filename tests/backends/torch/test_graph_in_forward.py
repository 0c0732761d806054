"""Forward passes that reach for the graph, and so cannot run undifferentiated."""

import pytest
import torch

from gradharness.run.observe import RunFailed, evaluate
from gradharness.run.problem import Function
from tests.checks.numeric import failed, leaf, result_of, said

pytestmark = pytest.mark.gpu

X = torch.tensor([0.5, -1.0, 2.0])


def using(reach):
    def f(x):
        y = x.sin()
        reach(y)
        return 2 * y

    return f


def insisting(y):
    assert y.requires_grad


def penalty(x):
    return torch.autograd.grad((x**4).sum(), x, create_graph=True)[0]


def physics_informed(x):
    x.requires_grad = True
    return penalty(x)


CORRECT = {
    "hook": using(lambda y: y.register_hook(lambda g: g)),
    "hook on a node": using(lambda y: y.grad_fn.register_prehook(lambda g: g)),
    "retain_grad": using(torch.Tensor.retain_grad),
    "assertion": using(insisting),
    "penalty": penalty,
    "sets requires_grad": physics_informed,
}


@pytest.mark.parametrize("f", CORRECT.values(), ids=CORRECT)
def test_it_is_verified(f, device):
    result = result_of(f, X, device=device)
    assert (result.outcome, result.checks["gradient"]) == ("passed", "passed"), said(result)


@pytest.mark.parametrize("name", ["hook", "retain_grad", "penalty", "sets requires_grad"])
def test_a_transform_that_hides_the_graph_does_not_apply(name, device):
    result = result_of(CORRECT[name], X, device=device, checks=["batched", "second_order"])
    assert (result.outcome, result.checks["batched"]) == ("inconclusive", "not_applicable")
    assert result.checks["gradient"] == "passed", said(result)


def test_what_comes_before_the_call_for_a_leaf_happens_once(device):
    def f(x):
        noise = torch.randint_like(x, 1, 99) + 0 * x.sum().item()
        return physics_informed(x) * noise

    result = result_of(f, X, device=device, allow={"host_read": 1})
    assert (result.outcome, result.checks["value"]) == ("passed", "passed"), said(result)


def test_setting_requires_grad_on_a_result_is_still_an_error(device):
    assert failed(result_of(lambda x: physics_informed(2 * x), X, device=device)) == {"error"}


@pytest.mark.parametrize(
    "f",
    [
        using(lambda y: y.register_hook(torch.neg)),
        lambda x: x + torch.autograd.grad((x**4).sum(), x)[0],
    ],
    ids=["hook that flips", "no create_graph"],
)
def test_a_wrong_gradient_is_caught(f, device):
    assert failed(result_of(f, X, device=device)) == {"gradient"}


def test_any_other_error_without_gradients_stands(backend):
    function = Function(backend, lambda a: a[0].sin() if a[0].requires_grad else a[0].view(7))
    with pytest.raises(RunFailed, match="invalid for input of size"):
        evaluate(function, [leaf([1, 2])], 0)
