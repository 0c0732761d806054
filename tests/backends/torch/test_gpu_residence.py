"""Checks whose leaves stay on the GPU. Without one, the host's tensors stand in for its memory."""

import gc

import pytest
import torch

from gradharness import CheckFailed, check, custom_vjp
from gradharness.backends.torch import TorchBackend, gpu_residence
from gradharness.backends.torch.tensor_array import TensorArray

pytestmark = pytest.mark.gpu

WIDTH = 192


@pytest.fixture
def kept(monkeypatch, device):
    """Keep small models too. Gives the paths of the leaves that have been kept."""
    paths, keep = [], gpu_residence._kept

    def recording(leaf, device):
        leaf = keep(leaf, device)
        paths.extend([leaf.path] if isinstance(leaf.value, TensorArray) else [])
        return leaf

    def on_host(_, work, leaves):
        return gpu_residence.with_leaves_on_gpu(work, leaves, torch.device("cpu"))

    monkeypatch.setattr(gpu_residence, "_kept", recording)
    monkeypatch.setattr(gpu_residence, "_LARGE_PROBLEM", 1)
    if device != "cuda":
        monkeypatch.setattr(TorchBackend, "with_leaves_at_hand", on_host)
        monkeypatch.setattr(gpu_residence, "_free_bytes", lambda _: 2**40)
        monkeypatch.setattr(gpu_residence, "_failed_allocations", lambda _: 0)
        monkeypatch.setattr(gpu_residence, "_release", lambda: None)
    return paths


def call(weight=lambda w: w, dtype=torch.float32):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(2)]

    def loss(model, x):
        hidden = model[0](x).tanh()
        return (hidden @ weight(model[1].weight) + model[1].bias).float().square().mean()

    return loss, torch.nn.ModuleList(layers).to(dtype), torch.randn(8, WIDTH, dtype=dtype)


def rule(backward):
    identity = custom_vjp(lambda w: w * 1)
    identity.backward(lambda g, w: backward(g))
    return identity


def one_element_doubled(g):
    factors = torch.ones_like(g)
    factors[17:18, 101:102] += 1
    return g * factors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_model_passes_with_no_parameter_copied_to_the_host(
    dtype, kept, device, monkeypatch
):
    copied, copy = [0], TensorArray.__array__

    def counting(array, *args, **kwargs):
        copied.append(array.size)
        return copy(array, *args, **kwargs)

    monkeypatch.setattr(TensorArray, "__array__", counting)
    result = check(*call(dtype=dtype), device=device)
    assert {leaf.verdict for leaf in result.leaves} == {"right"}
    assert kept == ["model.0.weight", "model.1.weight"]
    assert max(copied) < WIDTH**2


@pytest.mark.parametrize(
    ("backward", "name", "said"),
    [
        (lambda g: g * 1.01, "gradient", "1.01 times the right value"),
        (one_element_doubled, "gradient", "model.1.weight[17, 101]"),
        (lambda g: g * 1.01 if g.dtype == torch.float32 else g, "gradient", "verified float64"),
        (lambda g: g / 0, "finite", "not finite: 36,864 of 36,864"),
    ],
)
def test_a_fault_is_found_at_its_leaf(backward, name, said, kept, device):
    with pytest.raises(CheckFailed) as failure:
        check(*call(rule(backward)), device=device)
    found = [one for one in failure.value.result.findings if one.leaf == "model.1.weight"]
    assert kept
    assert any(one.check == name and said in one.message for one in found), found


def test_a_write_to_a_kept_input_is_found(kept, device):
    def f(x):
        x.data[:1, :1] += 1
        return x.sum()

    with pytest.raises(CheckFailed, match="writes to the input x"):
        check(f, torch.randn(WIDTH, WIDTH), device=device)
    assert kept == ["x"]


@pytest.mark.parametrize("shortage", ["at once", "in the check", "in f"])
def test_without_room_the_check_is_made_on_the_host(shortage, kept, device, monkeypatch):
    failures = []

    def out_of_memory(*_):
        failures.append(shortage)
        raise torch.OutOfMemoryError("CUDA out of memory")

    def weight(w):
        return out_of_memory() if shortage == "in f" and not failures else w

    monkeypatch.setattr(gpu_residence, "_failed_allocations", lambda _: len(failures))
    if shortage == "at once":
        monkeypatch.setattr(gpu_residence, "_free_bytes", lambda _: WIDTH**2 * 100)
    if shortage == "in the check":
        monkeypatch.setattr(TensorArray, "rounded", out_of_memory)
    assert check(*call(weight), device=device).outcome == "passed"
    assert bool(kept) == bool(failures) == (shortage != "at once")


def test_the_second_attempt_believes_nothing_that_the_first_found(kept, device, monkeypatch):
    calls = []

    def f(x):
        calls.append(x.dtype)
        if len(calls) == 2:  # the search for casts
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x.bfloat16().sin().to(x.dtype).sum()

    monkeypatch.setattr(gpu_residence, "_failed_allocations", lambda _: len(calls) >= 2)
    assert check(f, torch.randn(WIDTH, WIDTH), device=device).outcome == "passed"
    assert calls[:2] == [torch.float32, torch.float64]


def test_the_gpu_gets_its_memory_back(real_gpu, kept):
    check(*call(), device="cuda")  # cuBLAS keeps a workspace.
    gc.collect()
    before = torch.cuda.memory_allocated()
    gc.disable()
    try:
        check(*call(), device="cuda")
        assert kept
        assert torch.cuda.memory_allocated() <= before
    finally:
        gc.enable()


def test_a_gpu_that_really_runs_out_of_memory(real_gpu, monkeypatch):
    x, attempts, release = torch.randn(2048, 2048), [], gpu_residence._release
    monkeypatch.setattr(gpu_residence, "_release", lambda: attempts.append(release()))
    check(lambda x: x.sin().sum(), x[:4], device="cuda")
    release()
    room = torch.cuda.memory_reserved() + 72 * x.numel()
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert check(lambda x: x.sin().sum(), x, device="cuda").outcome == "passed"
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(attempts) == 1
