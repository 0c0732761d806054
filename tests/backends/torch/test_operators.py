"""Operators made with `torch.library`."""

import itertools

import pytest
import torch

from tests.checks.numeric import failed, result_of, said

X = torch.linspace(0.1, 1, 3)
_serials = itertools.count()


def operator(function, backward, **keywords):
    name = f"gradharness_tests::op{next(_serials)}"
    op = torch.library.custom_op(name, function, mutates_args=(), **keywords)
    op.register_autograd(backward)
    return op


def scale_each(factor: float, xs: list[torch.Tensor], bias: torch.Tensor) -> list[torch.Tensor]:
    return [factor * x + bias for x in xs]


def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spoil", "expected"),
    [(torch.Tensor.double, ["dtype"]), (lambda g: g[1:], ["shape"]), (torch.clone, [])],
)
def test_the_gradients_of_a_list(spoil, expected, device):
    op = operator(scale_each, lambda ctx, gs: (None, [2 * gs[0], spoil(2 * gs[1])], sum(gs)))
    result = result_of(lambda a, b, c: op(2.0, [a, b], c), X, X + 1, X + 2, device=device)
    assert [(f.check, f.leaf) for f in result.findings] == [(name, "xs[1]") for name in expected]


@pytest.mark.parametrize(
    ("device_types", "for_cuda", "note"),
    [
        (None, False, None),
        ("cpu", False, "has no CUDA kernel here"),
        ("cpu", True, "has a CUDA kernel of its own"),
        (None, True, "has a CUDA kernel of its own"),
    ],
)
def test_a_note_says_when_lazy_runs_another_kernel(device_types, for_cuda, note, on_lazy):
    op = operator(double, lambda ctx, g: 2 * g, device_types=device_types)
    if for_cuda:
        op.register_kernel("cuda")(double)
    result = result_of(op, X, device="sim")
    notes = [remark.message for remark in result.remarks if remark.check == "device"]
    assert not failed(result)
    assert [note in message for message in notes] == [True] * bool(note), said(result)
    assert "CUDA kernel" not in said(result_of(op, X, device="cpu"))


@pytest.mark.gpu
def test_cuda_runs_the_kernel_that_is_written_for_it(cuda, device):
    def outcome(*kernels):
        op = operator(double, lambda ctx, g: 2 * g, device_types=kernels[0])
        if kernels[1:]:
            op.register_kernel("cuda")(kernels[1])
        return failed(result_of(op, X, device=device))

    assert outcome("cuda") == outcome("cpu", double) == set()
    assert outcome("cpu") == {"error"}
    assert "gradient" in outcome("cpu", lambda x: 3 * x)
