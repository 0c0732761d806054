"""A result that depends on memory that nobody wrote fails every time, at the allocating line."""

import numpy as np
import pytest
import torch

from gradharness import CheckFailed, check, custom_vjp

pytestmark = pytest.mark.gpu


def head(allocate, finish=lambda buffer: buffer):
    class Head(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x[:-1])

        @staticmethod
        def backward(ctx, g):
            harmless = torch.empty_like(g).copy_(g)
            buffer = allocate(g)
            buffer[:-1] = 2 * harmless
            return finish(buffer).to(g.dtype)

    return Head.apply


def memory_findings(*args, **options):
    try:
        result = check(*args, **options)
    except CheckFailed as failure:
        result = failure.result
    assert result.checks["memory"] in ("passed", "failed")
    return [found for found in result.findings if found.check == "memory"]


@pytest.fixture(params=["device", "cpu"])
def place(request, device):
    return device if request.param == "device" else "cpu"


ALLOCATIONS = {
    "new_empty": lambda g: g.new_empty(4),
    "bfloat16": lambda g: torch.empty(4, dtype=torch.bfloat16, device=g.device),
    "integers": lambda g: torch.empty(4, dtype=torch.int32, device=g.device),
    "strided": lambda g: torch.empty_strided([4], [2], dtype=g.dtype, device=g.device),
}


@pytest.mark.parametrize("kind", ALLOCATIONS)
def test_a_gradient_that_is_not_written_in_full(place, kind):
    (found,) = memory_findings(head(ALLOCATIONS[kind]), torch.ones(4), device=place)
    assert found.text.startswith(f'"{kind}": lambda')
    assert found.phase == "backward"
    assert found.message.startswith("the gradient of")


def test_unwritten_memory_that_is_masked_is_harmless(place):
    def masked(buffer):
        return buffer.where(torch.arange(4, device=buffer.device) < 3, 0)

    assert not memory_findings(head(lambda g: g.new_empty(4), masked), torch.ones(4), device=place)


def test_a_forward_pass_with_no_rule(place):
    def f(x):
        return x + 0 * torch.empty_like(x)

    (found,) = memory_findings(f, torch.ones(3), device=place)
    assert (found.phase, found.text) == ("forward", "return x + 0 * torch.empty_like(x)")


@pytest.mark.parametrize("name", ["numpy", "cupy"])
def test_the_array_api(backend_on, name, device):
    xp = backend_on(name).xp

    @custom_vjp
    def f(x):
        return 2 * x[:-1]

    @f.backward
    def _(g, x):
        buffer = xp.empty_like(x)
        buffer[:-1] = 2 * g
        return buffer

    (found,) = memory_findings(f, np.ones(4), backend=name, device=device)
    assert found.text == "buffer = xp.empty_like(x)"
