import inspect
import pickle
import unittest

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
import torch
from torch.autograd.gradcheck import GradcheckError

from gradharness import CheckFailed, check_grads, gradcheck, gradgradcheck
from gradharness.api import session

pytestmark = pytest.mark.gpu


class Recording:
    seed, strict = 0, False

    def __init__(self, device):
        self.device, self.results = device, []

    def accept(self, result):
        return result

    def record(self, result, site):
        self.results.append(result)


@pytest.fixture(autouse=True)
def recorded(monkeypatch, device):
    monkeypatch.setattr(session, "current", recording := Recording(device))
    return recording.results


def inputs(*shape, dtype=torch.float64):
    values = torch.rand(shape or (4,), generator=torch.Generator().manual_seed(0), dtype=dtype)
    return (values + 0.5).requires_grad_()


def square(rule=lambda g, x: 2 * x * g, jvp=lambda t, x: 2 * x * t):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            return rule(g, *ctx.saved_tensors)

        @staticmethod
        def jvp(ctx, t):
            return jvp(t, *ctx.saved_tensors)

    return Square.apply


def failed(call, *args, **options):
    with pytest.raises(CheckFailed) as failure:
        call(*args, **options)
    return {found.check for found in failure.value.result.findings}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (gradcheck, torch.autograd.gradcheck),
        (gradgradcheck, torch.autograd.gradgradcheck),
        (check_grads, jax.test_util.check_grads),
    ],
)
def test_the_signatures_are_the_originals(ours, theirs):
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert described(ours) == described(theirs)


def test_a_right_gradient_gives_the_originals_answer(recorded):
    assert gradcheck(square(), inputs(), check_forward_ad=True) is True
    assert gradgradcheck(square(), [inputs()]) is True
    assert check_grads(jnp.sin, (jnp.arange(3.0),), order=2) is None
    assert [result.outcome for result in recorded] == ["passed"] * 3
    assert recorded[0].leaves[0].input.dtype == "float32"


def test_a_failure_is_also_what_the_original_raises():
    wrong = square(lambda g, x: 3 * x * g)
    with pytest.raises(GradcheckError, match="Jacobian mismatch") as failure:
        gradcheck(wrong, inputs())
    assert pickle.loads(pickle.dumps(failure.value)).result == failure.value.result
    assert gradcheck(wrong, inputs(), raise_exception=False) is False
    with pytest.raises(ValueError, match="at least one input tensor to require gradient"):
        gradcheck(wrong, inputs().detach(), raise_exception=False)


@pytest.mark.parametrize(
    ("f", "check"),
    [
        (lambda x: x * x if x.sum() > 0 else x, "host_read"),
        (lambda x: x * torch.ones(4, dtype=x.dtype), "device"),
        (lambda x: (x * x, x.detach() * 2), "gradient"),
        (square(lambda g, x: (2 * x * g).double()), "dtype"),
    ],
)
def test_it_finds_what_the_original_passes(f, check):
    assert torch.autograd.gradcheck(f, inputs())
    assert failed(gradcheck, f, inputs()) == {check}


def test_a_device_fault_does_not_hide_a_wrong_gradient():
    def f(x):
        return square(lambda g, x: 3 * x * g)(x) * torch.ones(4, dtype=x.dtype)

    assert failed(gradcheck, f, inputs()) == {"device", "gradient"}


def test_what_only_the_original_tests_still_fails():
    def unbatchable(g, x):
        return torch.empty_like(x).copy_(2 * x * g)

    assert gradcheck(square(unbatchable), inputs())
    with pytest.raises(CheckFailed, match="batched gradients"):
        gradcheck(square(unbatchable), inputs(), check_batched_grad=True)


def test_sparse_inputs_are_checked_by_the_original(recorded):
    options = {"masked": True, "check_undefined_grad": False}
    sparse = torch.eye(2, dtype=torch.float64).to_sparse().requires_grad_()
    assert gradcheck(lambda s: square()(s.to_dense()), sparse, **options)
    assert recorded[0].outcome == "inconclusive"
    assert "only gradcheck verified it" in recorded[0].reason
    wrong = square(lambda g, x: g)
    assert failed(gradcheck, lambda s: wrong(s.to_dense()), sparse, **options) == {"gradient"}


def test_forward_mode_alone():
    options = {"check_forward_ad": True, "check_backward_ad": False, "check_undefined_grad": False}
    assert gradcheck(square(rule=None), inputs(), **options)
    assert not gradcheck(square(None, lambda t, x: t), inputs(), raise_exception=False, **options)


@pytest.mark.filterwarnings("ignore:Input #0")
def test_float32_needs_no_tolerance_but_is_not_excused():
    x = inputs(dtype=torch.float32)
    assert gradcheck(square(), x)
    assert failed(gradcheck, square(lambda g, x: 2.02 * x * g), x) == {"gradient"}


@pytest.mark.filterwarnings("ignore:Input #0")
def test_an_input_that_f_reaches_by_another_way_is_left_to_the_original():
    x, wrong = inputs(dtype=torch.float32), square(lambda g, x: 3 * x * g)
    hidden = iter(lambda: x, None)
    with pytest.raises(CheckFailed):
        gradcheck(lambda _: wrong(next(hidden)), x)


def test_an_error_within_the_calls_tolerance_fails_nothing_and_is_not_green(recorded):
    close = square(lambda g, x: 2.0002 * x * g)
    assert gradcheck(close, inputs())
    assert gradcheck(close, inputs(), rtol=1e-2)
    assert [result.outcome for result in recorded] == ["inconclusive", "passed"]
    assert "within the call's tolerance" in recorded[0].reason
    assert failed(gradcheck, close, inputs(), rtol=1e-6, atol=0) == {"gradient"}


def test_a_solve_whose_error_follows_the_largest_entry_is_within_the_tolerance(recorded):
    def solved(g, x):
        gradient = 2 * x * g
        return torch.where(gradient.abs() < 1e-4 * gradient.abs().max(), 0, gradient)

    assert gradcheck(square(solved), inputs())
    assert recorded[0].checks["linearity"] == "inconclusive"
    assert failed(gradcheck, square(lambda g, x: 2 * x * g.clamp(-9, 9)), inputs()) == {"linearity"}


@pytest.mark.parametrize(("size", "dtype"), [(1, "32"), (0, "32"), (1e-50, "64"), (1e50, "64")])
def test_float32_is_tried_only_if_it_holds_the_inputs(recorded, size, dtype):
    constant = torch.full((4,), size, dtype=torch.float64)
    assert gradcheck(lambda x, c: x * c.sign(), (inputs(), constant))
    assert recorded[0].leaves[0].input.dtype == f"float{dtype}"


def test_a_finding_beyond_the_tolerance_names_its_rule():
    right, wrong = square(), square(lambda g, x: 3 * x * g)
    with pytest.raises(CheckFailed, match="is wrong by itself"):
        gradcheck(lambda x: right(wrong(x)), inputs())


def test_what_the_test_closes_over_goes_to_the_device(recorded):
    weight, layer, device = inputs().detach(), torch.nn.Linear(4, 2).double(), torch.device("cpu")

    def scaled(x):
        return x * weight + torch.ones(4, device=device)

    class Old(unittest.TestCase):
        def runTest(self):
            self.bias = inputs().detach()
            gradcheck(lambda x: x + self.bias, inputs())

    assert gradcheck(lambda x: layer(scaled(x)), inputs())
    assert gradcheck(lambda *_: layer(weight), tuple(layer.parameters()))
    Old().runTest()
    assert [result.outcome for result in recorded] == ["passed"] * 3
    assert weight.device == layer.weight.device == device


def test_lengths_may_stay_on_the_host(recorded):
    def f(x, lengths):
        return torch.nn.utils.rnn.pack_padded_sequence(x, lengths).data

    assert gradcheck(f, (inputs(3, 2), torch.tensor([3, 2])))
    assert recorded[0].outcome == "passed"


def test_a_wrong_second_derivative():
    assert failed(gradgradcheck, square(lambda g, x: 2 * x.detach() * g), inputs()) == {
        "second_order"
    }


@pytest.mark.parametrize("number", [2.0, np.float32(2)])
def test_jax_differentiates_numbers(number):
    f = jax.custom_vjp(lambda x, a: x * a)
    f.defvjp(lambda x, a: (x * a, a), lambda a, g: (g * a, None))
    with pytest.raises(CheckFailed, match="leaf a"):
        check_grads(f, (np.ones(3, np.float32), number), 1, modes=["rev"])


def test_any_order():
    @jax.custom_jvp
    def curvature(x):
        return -jnp.sin(x)

    @jax.custom_jvp
    def slope(x):
        return jnp.cos(x)

    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvps(lambda t, _, x: t * slope(x))
    slope.defjvps(lambda t, _, x: t * curvature(x))
    curvature.defjvps(lambda t, _, x: t)
    check_grads(f, (0.7,), 2)
    assert failed(check_grads, f, (0.7,), 3) == {"gradient"}
