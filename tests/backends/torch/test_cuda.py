"""Code that names CUDA. What is marked `gpu` must hold on a real GPU just the same."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradharness import CheckFailed, guard
from gradharness.backends import get_backend
from gradharness.backends.torch import sim
from gradharness.core.errors import Unsupported
from tests.checks.numeric import failed, result_of, said, with_rule

gpu = pytest.mark.gpu
X = torch.tensor([0.3, -1.2, 0.8])


@pytest.fixture
def simulated():
    backend = get_backend("torch", "sim")
    if not sim.is_cuda():
        pytest.skip("the simulated device is `lazy` here")
    return backend


def answers():
    return (
        *(torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.is_initialized()),
        *(torch.accelerator.is_available(), torch.accelerator.device_count()),
        len(torch.cuda.default_generators),
    )


def test_torch_sees_gpus_only_inside(simulated):
    inside = []
    result_of(lambda x: inside.append(answers()) or x * x, X, device="sim")
    with guard("torch", device="sim"):
        inside.append(answers())
        torch.ones(1, device="cuda")
    assert set(inside) == {(True, 2, True, True, 2, 2)}
    assert answers() == (False, 0, False, False, 0, 0)
    with pytest.raises((AssertionError, RuntimeError)):
        torch.cuda.current_device()


@gpu
@pytest.mark.parametrize("wrong_on", ["cuda", "cpu"])
def test_each_branch_is_checked(wrong_on, cuda, device):
    square = with_rule(torch.square, lambda g, x: (3 if x.device.type == wrong_on else 2) * x * g)
    result = result_of(square, X, device=device)
    assert failed(result) == {"gradient"}
    assert ("on the host," in said(result)) == (wrong_on == "cpu")


@gpu
def test_code_that_cannot_run_on_the_host_gets_a_note(cuda, device):
    result = result_of(lambda x: x * torch.ones(3, device="cuda"), X, device=device)
    assert result.outcome == "passed"
    assert "on the host, f raises" in said(result)


@gpu
def test_beside_a_gpu_no_pointer_is_taken_on_the_host(real_gpu):
    seen = set()
    result = result_of(lambda x: seen.add((x.data_ptr() > 0, x.is_cuda)) or x * x, X, device="cuda")
    assert (result.outcome, seen) == ("passed", {(True, True)})
    assert result_of(lambda m: torch.linalg.svd(m).U, torch.rand(3, 3)).outcome == "passed"


def test_a_hard_coded_device_fails_on_the_second(simulated):
    def on(where):
        def f(x):
            return x * torch.ones(3, device=where or x.device)

        return result_of(f, X, device="sim", checks="second_device")

    assert on(None).checks["second_device"] == "passed"
    assert failed(on("cuda")) == failed(on("cuda:0")) == {"second_device"}
    moved = result_of(lambda x: x.cuda().sum(), X, device="sim", checks="second_device")
    assert "still on the current device" in said(moved)
    assert result_of(torch.sin, X, device="cpu", checks="second_device").outcome == "inconclusive"


def product(decorate):
    class Product(torch.autograd.Function):
        @staticmethod
        @decorate(torch.amp.custom_fwd)
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        @decorate(torch.amp.custom_bwd)
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return g @ w.T, x.T @ g

    return Product.apply


@gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("f", "complaint"),
    [
        (product(lambda amp: amp(device_type="cuda")), None),
        (lambda x, w: F.layer_norm(x @ w, (4,)).relu().softmax(0), None),
        (product(lambda amp: lambda f: f), "the backward pass raises"),
        (lambda x, w: (x * 1e3) @ (w * 1e3), "not finite"),
        (lambda x, w: x @ w * (2 if torch.is_autocast_enabled("cuda") else 1), "off by 100%"),
    ],
)
def test_autocast(f, complaint, dtype, cuda, device):
    x, w = torch.randn(2, 4, 4, dtype=dtype)
    result = result_of(f, x, w, device=device, checks="autocast")
    assert failed(result) == ({"autocast"} if complaint else set()), said(result)
    assert complaint in said(result) if complaint else result.checks["autocast"] == "passed"


@gpu
@pytest.mark.parametrize("f", [torch.igamma, torch.igammac])
def test_a_kernel_that_only_the_cpu_has_in_16_bits_is_refused(f, cuda):
    x = torch.ones(2, device=cuda)
    assert f(x.half(), x).dtype == torch.float32
    with pytest.raises(NotImplementedError, match="not implemented for"):
        f(x.half(), x.half())


@gpu
@pytest.mark.parametrize(
    ("source", "waits"),
    [
        ("torch.tensor(2.0, device=x.device)", True),
        ("x.sum().item()", True),
        ("torch.cuda.synchronize()", True),
        ("torch.cuda.current_stream().record_event().synchronize()", True),
        ("torch.linalg.inv(x.diag())", True),
        ("torch.full((), 2.0, device=x.device)", False),
        ("torch.ones(2).pin_memory().to(x.device, non_blocking=True)", False),
    ],
)
def test_sync(source, waits, cuda, device):
    code, options = compile(source, __file__, "eval"), {"allow": {"host_read": "any"}}

    def f(x):
        eval(code, {"torch": torch, "x": x.detach(), "__name__": __name__})
        return x * x

    assert failed(result_of(f, X, device=device, **options)) == (
        {"transfer"} if "pin" in source else set()
    )
    assert failed(result_of(f, X, device=device, checks="sync", **options)) == (
        {"sync"} if waits else set()
    )
    x = X.cuda()
    try:
        with guard("torch", device=device, checks=["sync"], **options) as seen:
            f(x)
    except CheckFailed:
        pass
    assert seen.result.checks["sync"] == ("failed" if waits else "passed")


def test_guard_refuses_a_check_that_it_cannot_make():
    with pytest.raises(ValueError, match="only the check"):
        guard("torch", checks=["autocast"])


@gpu
def test_the_device_and_the_host_draw_apart(cuda):
    torch.manual_seed(1)
    host, first = torch.get_rng_state(), F.dropout(torch.rand(64, device=cuda))
    assert torch.equal(torch.get_rng_state(), host)
    assert not torch.equal(F.dropout(torch.rand(64)), first.cpu())
    torch.cuda.manual_seed(1)
    assert torch.equal(F.dropout(torch.rand(64, device=cuda)), first)


@gpu
def test_memory_is_counted_until_it_is_freed(cuda):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    x = torch.empty(1024, dtype=torch.float32, device=cuda)
    view = x[1:]
    del x
    assert torch.cuda.memory_allocated() - before == 4096
    del view
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (
        before,
        before + 4096,
    )


def outputs_and_gradients(module, x):
    x = x.clone().requires_grad_()
    y = module(x)
    y = y[0] if isinstance(y, tuple) else y
    return y, torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])


@gpu
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell])
def test_recurrent_layers_agree_with_the_host(layer, bias, cuda):
    module, x = layer(3, 4, bias=bias).double(), torch.randn(5, 3).double()
    found = outputs_and_gradients(copy.deepcopy(module).cuda(), x.cuda())
    torch.testing.assert_close(found, outputs_and_gradients(module, x), check_device=False)


@gpu
@pytest.mark.parametrize("how", ["plain", "causal", "biased", "grouped", "dropout"])
def test_fused_attention_has_the_right_gradient(how, cuda, device):
    def attend(q, k, v, bias):
        options = {
            "causal": {"is_causal": True, "scale": 0.5},
            "biased": {"attn_mask": bias},
            "grouped": {"enable_gqa": True},
            "dropout": {"dropout_p": 0.3},
        }
        y = F.scaled_dot_product_attention(q, k, v, **options.get(how, {}))
        fused.append("Scaled" in str(y.grad_fn))
        return y

    fused, heads = [], 1 if how == "grouped" else 2
    dtype = torch.bfloat16 if how == "grouped" else torch.float32
    shapes = [(1, 2, 3, 8), (1, heads, 3, 8), (1, heads, 3, 8), (3, 3)]
    result = result_of(attend, *(torch.randn(s).to(dtype) for s in shapes), device=device)
    assert (result.outcome, fused[0]) == ("passed", True), said(result)


@gpu
def test_sparse_gradients_train_as_on_the_host(cuda):
    def trained(embedding, device):
        optimiser = torch.optim.SparseAdam(embedding.to(device).parameters(), lr=0.1)
        mix = torch.eye(3).flip(0).to_sparse_csr().to(device)
        for _ in range(2):
            (mix @ embedding(torch.tensor([1, 3, 1], device=device))).square().sum().backward()
            optimiser.step()
        return embedding.weight, embedding.weight.grad.to_dense()

    embedding = nn.Embedding(5, 2, sparse=True)
    found = trained(copy.deepcopy(embedding), cuda)
    torch.testing.assert_close(found, trained(embedding, "cpu"), check_device=False)


def test_data_parallel_uses_both_devices(simulated):
    module, x = nn.Linear(2, 2), torch.randn(4, 2)
    with sim.simulating():
        found = outputs_and_gradients(nn.DataParallel(copy.deepcopy(module).cuda()), x.cuda())
    torch.testing.assert_close(found, outputs_and_gradients(module, x), check_device=False)


@pytest.mark.parametrize(
    "source",
    [
        "torch.cuda.CUDAGraph()",
        "torch.cuda.set_sync_debug_mode('error')",
        "torch.cuda.current_blas_handle()",
        "torch._fused_dropout(x, 0.5)",
        "torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_simulated_is_unsupported(source, simulated):
    with pytest.raises(Unsupported, match="simulated device"), simulated.evaluating(0, wide=False):
        simulated.vjp(lambda xs: eval(source, {"torch": torch, "x": xs[0]}), [X.cuda()])


@pytest.mark.filterwarnings("ignore")
def test_torchscript_runs_past_the_calls_after_which_it_would_fuse(simulated):
    unit = torch.jit.CompilationUnit("def f(x):\n    return (x * x + 1).sin() * x\n")
    with simulated.evaluating(0, wide=False):
        outputs = [unit.f(X.cuda()).cpu() for _ in range(4)]
    torch.testing.assert_close(outputs, [(X * X + 1).sin() * X] * 4)


SUITE = """
import pytest, torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

def test_right():
    assert torch.ones(2).cuda().sum() == 2

def test_wrong():
    torch.ones(2).cuda() + torch.ones(2)

def test_beyond_the_simulation():
    torch._fused_dropout(torch.ones(2).cuda(), 0.5)
"""


def test_a_projects_own_cuda_tests_run(simulated, project):
    project.write("conftest.py", "import torch\nassert torch.cuda.is_available()")
    project.write("test_own.py", SUITE)
    output = project.pytest("--grad-simulate-cuda", "-rs").output
    assert "1 failed, 1 passed, 1 skipped" in output, output
    assert "CUDA was simulated" in output
    assert "the simulated device cannot run" in output


def test_workers_that_start_together_compile_once(simulated, project, tmp_path):
    """The compiler is a script that counts its calls and copies the library already built."""
    from gradharness.backends.torch.sim.cuda.library import library

    compiler, calls = tmp_path / "compiler", tmp_path / "calls"
    script = f'echo >> "{calls}"; sleep 2; for last; do :; done; cp "{library()._name}" "$last"'
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o700)
    project.env |= {"CXX": str(compiler), "GRADHARNESS_CACHE": str(tmp_path / "cache")}
    program = "import gradharness, torch; gradharness.simulate_cuda(); print(torch.ones(1).cuda())"
    workers = [project.start("-c", program) for _ in range(2)]
    assert {worker.communicate()[0] for worker in workers} == {"tensor([1.], device='cuda:0')\n"}
    assert calls.read_text() == "\n"


@pytest.mark.parametrize(
    "source",
    [
        "x * x if x.is_cuda else x",
        "x * x if x.device.type == 'cuda' else x",
        "x * x if x.device.type in {'cuda', 'xpu'} else x",
        "{True: x * x}[x.is_cuda]",
        "torch.cuda.device(x.device) and x",
    ],
)
def test_code_that_asks_for_cuda_is_not_verified_on_lazy(source, on_lazy):
    result = result_of(eval(f"lambda x: {source}"), X, device="sim")
    assert result.outcome in ("inconclusive", "skipped"), said(result)


def test_code_that_only_rules_out_the_host_is_verified_on_lazy(on_lazy):
    result = result_of(lambda x: x * x if x.device.type != "cpu" else x**2, X, device="sim")
    assert result.outcome == "passed"
