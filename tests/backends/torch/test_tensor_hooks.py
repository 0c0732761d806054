import pytest
import torch
from torch import nn

from gradharness import CheckFailed, check, to_device, to_host
from gradharness.backends.torch import TREE_ADAPTER
from gradharness.core.trees import flatten

pytestmark = pytest.mark.gpu


def on_parameter(hook):
    model = nn.Linear(3, 2)
    model.weight.register_hook(hook)
    return model, torch.ones(4, 3)


def on_argument(hook):
    x = torch.ones(3, requires_grad=True)
    x.register_hook(hook)
    return torch.sin, x


def on_nested_result(hook):
    x = torch.ones(3, requires_grad=True) * 2
    x.register_hook(hook)
    return lambda d: d["x"].sin(), {"x": x}


@pytest.mark.parametrize("call", [on_parameter, on_argument, on_nested_result])
@pytest.mark.parametrize(
    ("hook", "expected"),
    [(lambda g: g * 2, "gradient"), (lambda g: g + 0 * g.sum().item(), "host_read")],
)
def test_what_a_hook_does_is_checked(call, hook, expected, device):
    with pytest.raises(CheckFailed) as failure:
        check(*call(hook), device=device)
    assert {found.check for found in failure.value.result.findings} == {expected}


@pytest.mark.parametrize("call", [on_parameter, on_argument])
def test_a_harmless_hook_passes_every_transform(call, device):
    checks = ["forward_mode", "second_order", "batched"]
    assert check(*call(lambda g: g + 0), device=device, checks=checks).outcome == "passed"


@pytest.mark.parametrize("move", [lambda m: m, to_device, to_host])
def test_a_hook_runs_once_however_its_tensor_is_reached(move, device):
    def halving(m, weight):
        doubled = move(m).weight.sum() + move(weight).sum()
        return (doubled + doubled.detach()) / 2

    model, _ = on_parameter(lambda g: g * 2)
    assert check(halving, model, model.weight, device=device).outcome == "passed"
    assert len(model.weight._backward_hooks) == 1


def test_a_hook_sees_the_twins_buffers():
    model = nn.Linear(1, 1, bias=False)
    model.register_buffer("mask", torch.ones(1, 1))
    model.weight.register_hook(lambda g: g * model.mask)
    weight = torch.ones(1, 1, requires_grad=True)
    flatten(model, TREE_ADAPTER).rebuild([weight, torch.full((1, 1), 5.0)]).weight.sum().backward()
    assert weight.grad == 5


def test_a_hook_after_accumulation_is_not_run_and_a_note_says_so(device):
    model = nn.Linear(3, 2)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: pytest.fail("it ran"))
    remarks = check(model, torch.ones(3), device=device).remarks
    assert sum("post_accumulate" in remark.message for remark in remarks) == 1
