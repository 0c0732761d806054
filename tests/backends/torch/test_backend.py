import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
import torch

from gradharness.core.dtypes import round_to
from gradharness.core.leaves import Leaf
from gradharness.core.names import DType, Layout

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", get_args(DType))
@pytest.mark.parametrize("layout", get_args(Layout))
def test_a_leaf_comes_back_as_it_went(backend, dtype, layout):
    values = round_to(np.broadcast_to(np.arange(12).reshape(3, 2, 2) % 5, (2, 3, 2, 2)), dtype)
    tensor = backend.put(Leaf("x", values, dtype, layout=layout))
    assert (backend.layout_of(tensor), backend.describe(tensor).dtype) == (layout, dtype)
    assert tensor.device == backend.accelerator
    np.testing.assert_array_equal(backend.fetch(tensor), values, strict=True)


def test_each_evaluation_draws_alike_and_leaves_the_stream_alone(backend, dev):
    def draw():
        return torch.rand(2).tolist() + torch.rand(2, device=dev).tolist()

    def evaluate(seed):
        with backend.evaluating(seed, wide=False):
            return draw()

    with backend.evaluating(7, wide=False):
        assert evaluate(1) == evaluate(1) != evaluate(2)
        assert draw() == evaluate(7)


def settings():
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_float32_matmul_precision(),
        torch.backends.cuda.matmul.allow_tf32,
        torch.backends.cudnn.allow_tf32,
        torch.backends.cudnn.conv.fp32_precision,
        torch.backends.cudnn.benchmark,
        torch.backends.fp32_precision,
    )


@pytest.mark.parametrize(
    "change",
    [
        "torch.set_default_dtype(torch.float64)",
        "torch.set_default_device('meta')",
        "torch.set_grad_enabled(False)",
        "torch.autograd.set_detect_anomaly(True)",
        "torch._C._set_deterministic_algorithms(True)",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.backends.cudnn.benchmark = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_a_changed_setting_is_put_back(backend, change):
    before = settings()
    with backend.evaluating(0, wide=False):
        exec(change)
    assert settings() == before


def test_float32_is_float32_and_gradients_are_on_whatever_the_caller_chose(backend, dev):
    image = torch.randn(8, 64, 16, 16, device=dev)
    with backend.evaluating(0, wide=False):  # to undo the next line
        torch.set_float32_matmul_precision("medium")
        with torch.inference_mode(), backend.evaluating(0, wide=False):
            assert torch.is_grad_enabled()
            for f in (lambda a: torch.conv2d(a, a[..., :3, :3]), lambda a: a @ a):
                assert (f(image) - f(image.double())).abs().max() < 1e-3
        assert torch.get_float32_matmul_precision() == "medium"


def test_the_default_path_imports_neither_sympy_nor_the_compiler(device):
    script = f"""
import sys, torch, gradharness
from gradharness.backends import get_backend
gradharness.check(torch.nn.Linear(2, 2), torch.ones(2), device={device!r})
get_backend("torch", {device!r}).count_operations(lambda xs: [xs[0] * 2], [torch.ones(2)])
print(sorted({{"sympy", "torch._dynamo"}} & set(sys.modules)))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout == "[]\n"


def test_compiling_does_not_leave_distributions_unvalidated(project):
    finished = project.python(
        "-c",
        "import torch, gradharness\n"
        "f = lambda x: torch.compile(lambda y: y * y, backend='eager')(x)\n"
        "gradharness.check(f, torch.ones(2), device='cpu')\n"
        "assert torch.distributions.Distribution._validate_args",
    )
    assert finished.code == 0, finished.output


def test_settings_that_would_change_a_later_verdict_are_put_back(backend):
    def state():
        return (
            torch._dynamo.eval_frame._stance.stance,
            (torch.tensor(1e-38) / 8).item() == 0,
            torch.is_warn_always_enabled(),
            torch.sparse.check_sparse_tensor_invariants.is_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
            torch.__future__.get_swap_module_params_on_conversion(),
        )

    before = state()
    with backend.evaluating(0, wide=False):
        torch.compiler.set_stance("force_eager")
        torch.set_flush_denormal(True)
        torch.set_warn_always(not before[2])
        torch.sparse.check_sparse_tensor_invariants.enable()
        torch.utils.deterministic.fill_uninitialized_memory = False
        torch.__future__.set_swap_module_params_on_conversion(True)
        assert all(now != was for now, was in zip(state(), before, strict=True))
    assert state() == before
