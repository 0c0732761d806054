import inspect
import threading
import warnings

import numpy as np
import pytest
import torch
from torch.autograd.function import BackwardCFunction
from torch.jit._script import script

import gradharness
from gradharness import CheckFailed, allow_scalar, guard, to_device, to_host
from gradharness.backends.torch.hooks import kernels

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:nothing ran on the device")]


@pytest.fixture
def x(dev):
    return torch.tensor([1.0, -2.0, 3.0], device=dev)


def here():
    return inspect.currentframe().f_back.f_lineno


def checks(seen):
    return [event.check for event in seen.events]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x[0]", ["scalar_index"]),
        ("x[..., np.int64(0)]", ["scalar_index"]),
        ("x.select(0, 1)", ["scalar_index"]),
        ("x.__setitem__(0, 5.0)", ["scalar_index"]),
        ("torch.unbind(x), x.unbind(), x[None].unbind()", ["scalar_index"] * 2),
        ("torch.func.grad(lambda a: a[0])(x)", ["scalar_index"]),
        ("torch.vmap(torch.func.grad(lambda a: a[0]))(x[None])", []),
        ("list(x)", ["scalar_index"] * 3),
        ("next(iter(x))", ["scalar_index"]),
        ("repr(x)", ["host_read"]),
        ("x.tolist()", ["host_read"]),
        ("f'{x.sum():.2f}'", ["host_read"]),
        ("x[x > 0]", ["host_read"]),
        ("torch.bincount(x.abs().long())", ["host_read"]),
        ("x.cpu()", ["transfer"]),
        ("x.sum().cpu()", ["transfer"]),
        ("x[[0, 1]]", ["transfer"]),
        ("x[:1], x[None][0], x[True], x.sum()[()]", []),
        ("x.__setitem__(x > 0, 0.0)", []),
        ("torch.tensor(2.0, device=x.device), x * torch.tensor(2.0)", []),
        ("torch.ones(3)[0].item()", []),
    ],
)
def test_one_event_for_each_operation(source, expected, x, watch):
    with watch as seen:
        eval(source, {"__name__": "user", "x": x, "np": np, "torch": torch})
    assert checks(seen) == expected


def test_a_status_check_is_a_note(dev, device):
    with guard("torch", device=device) as seen:
        torch.linalg.inv(torch.eye(3, device=dev))
    assert {event.note for event in seen.events} == {True}


@pytest.mark.parametrize(
    "formula",
    [torch.prod, lambda a: a.cumprod(0), lambda a: a.diag().trace(), lambda a: (a * 0).prod()],
)
def test_a_read_in_a_formula_is_one_event_at_the_forward_line(formula, x, watch):
    x.requires_grad_()
    with watch as seen:
        y, line = formula(x), here()
        y.sum().backward()
    (event,) = seen.events
    line = formula.__code__.co_firstlineno if inspect.isfunction(formula) else line
    assert (event.check, event.phase, event.line) == ("host_read", "backward", line)


def test_a_second_derivative_names_the_first_forward_line(x, watch):
    x.requires_grad_()
    with watch as seen:
        y, line = x[x > 0].square().sum(), here()
        (g,) = torch.autograd.grad(y, x, create_graph=True)
        g.sum().backward()
    assert len(seen.events) > 2
    assert {event.line for event in seen.events} == {line}


def test_a_read_in_a_tensor_hook_is_at_its_own_line(x, watch):
    y = x.requires_grad_() * 2
    _, line = y.register_hook(lambda g: g * g.sum().item()), here()
    with watch as seen:
        y.sum().backward()
    assert [(event.phase, event.line) for event in seen.events] == [("backward", line)]


def test_a_permit_reaches_the_backward_pass(x, watch):
    with watch as seen, allow_scalar():
        x.requires_grad_().prod().backward()
    assert seen.events == []


def test_a_move_is_no_transfer_in_any_derivative(x, watch):
    x.requires_grad_()
    with watch as seen:
        (g,) = torch.autograd.grad(to_device(to_host(x) ** 3).sum(), x, create_graph=True)
        g.sum().backward()
    assert seen.events == []
    assert x.grad.tolist() == [6, -12, 18]


def test_another_thread_is_watched(x, watch):
    with watch as seen:
        worker = threading.Thread(target=lambda: x[0].item())
        worker.start()
        worker.join()
    assert checks(seen) == ["scalar_index", "host_read"]


def test_nothing_is_left_behind(x, watch):
    def state():
        owners = (torch.Tensor, BackwardCFunction, torch.autograd, torch.fx.traceback)
        return (
            [dict(vars(owner)) for owner in owners],
            torch._C._dispatch_dump("aten::copy_"),
            (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            list(warnings.filters),
        )

    with watch:
        pass
    before = state()
    with pytest.raises(ZeroDivisionError), watch:
        _ = 1 / 0
    assert state() == before


def test_a_tensor_never_becomes_a_sequence(watch):
    def listed():
        return torch.tensor([torch.tensor(1), torch.nn.Parameter(torch.tensor(2.0), False)])

    with watch:
        assert listed().tolist() == [1, 2]
    assert listed().tolist() == [1, 2]


def test_a_failing_backward_pass_adds_no_warning(x, watch):
    y = x.requires_grad_().exp()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(RuntimeError, match="inplace"), watch:
            (y.sum() + x.exp().add_(1).sum()).backward()
    assert [str(warning.message) for warning in caught] == []


def test_the_users_own_anomaly_mode_still_gives_traces(x, watch):
    with watch, torch.autograd.set_detect_anomaly(True):
        y = x.requires_grad_().sqrt()
    assert "requires_grad_().sqrt()" in "".join(y.grad_fn.metadata["traceback_"])


def test_overriding_real_kernels_keeps_their_results_and_is_undone(monkeypatch):
    """The mechanism that `cuda` uses, on the CPU's kernels."""
    reported = []
    monkeypatch.setattr(kernels, "_report", reported.append)
    values = torch.tensor([3, 1, 3])
    with kernels.overriding("CPU"):
        counts = torch.bincount(values)
    assert ("host_read", "bincount()", False) in reported
    reported.clear()
    assert counts.tolist() == torch.bincount(values).tolist() == [0, 1, 0, 2]
    assert reported == []


def scaled(backward):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, factor, a):
            return a * factor

    Scale.backward = staticmethod(backward)
    return Scale.apply


@pytest.mark.parametrize(
    ("backward", "expected"),
    [
        (lambda ctx, g: (None, 2 * g.double()), {"dtype"}),
        (lambda ctx, g: (None, 2 * g[1:]), {"shape"}),
        (lambda ctx, g: (None, torch.ones(3)), {"device"}),
        (lambda ctx, g: (None, np.ones(3, "float32")), {"device", "structure"}),
        (lambda ctx, g: 2 * g, {"structure"}),
    ],
)
def test_what_a_native_backward_returns_is_seen_untidied(backward, expected, x, device):
    apply = scaled(backward)  # bound before any hook is in place
    with pytest.raises(CheckFailed) as failure:
        gradharness.check(lambda a: apply(2, a), x, device=device)
    findings = failure.value.result.findings
    assert {found.check for found in findings} == expected
    assert {found.line for found in findings} == {backward.__code__.co_firstlineno}


def test_a_native_backward_is_inspected_on_the_host_too():
    apply = scaled(lambda ctx, g: (None, 2 * g[1:]))
    with pytest.raises(CheckFailed, match=r"Scale.backward returns for a is float32\[2\]"):
        gradharness.check(lambda a: apply(2, a), torch.ones(3), device="cpu")


def test_mixed_precision_may_leave_the_cast_to_the_engine(watch):
    apply = scaled(lambda ctx, g: (None, 2 * g.bfloat16()))
    with watch as seen:
        with torch.autocast("cpu"):
            y = apply(2, torch.ones(3, requires_grad=True))
        y.sum().backward()
    assert seen.result.findings == []


def test_the_backward_of_a_custom_operator_is_inspected(x, device):
    @torch.library.custom_op("gradharness_tests::double", mutates_args=())
    def double(a: torch.Tensor) -> torch.Tensor:
        return a * 2

    @double.register_autograd
    def backward(ctx, g):
        return 2 * g.double()

    with pytest.raises(CheckFailed) as failure, guard("torch", device=device):
        double(x.requires_grad_()).sum().backward()
    (found,) = failure.value.result.findings
    assert (found.check, found.leaf, found.text) == ("dtype", "a", "def backward(ctx, g):")


def test_the_derivatives_of_max_read_nothing(x, watch):
    x.requires_grad_()
    with watch as seen:
        (g,) = torch.autograd.grad(x.max().sin(), x, create_graph=True)
        g.sum().backward()
    assert seen.events == []


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_torchscript_compiles_under_a_guard(x, watch):
    def rows(a):
        return torch.unbind(a)[0] + torch.select(a, 0, 0)

    with watch:
        doubled = script(rows)(x[None])
    assert doubled.tolist() == [2, -4, 6]
