"""Real work on the device. What is marked `gpu` must hold on a real one just the same."""

import copy
import io
import pickle
import subprocess
import sys

import array_api_extra as xpx
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gradharness import accelerator
from gradharness.backends import get_backend
from gradharness.core.errors import Unsupported
from tests.backends.torch.networks import NETWORKS, Transformer, training

gpu = pytest.mark.gpu


@pytest.mark.parametrize("network", NETWORKS)
def test_training_follows_the_cpu(network):
    def losses(device):
        model, step = training(network, device)
        for module in model.modules():  # Each device has random numbers of its own.
            vars(module).update((name, 0.0) for name in ("p", "dropout") if name in vars(module))
        return [step().item() for _ in range(3)]

    assert losses(accelerator("torch", "sim")) == pytest.approx(losses("cpu"), rel=1e-3)


@gpu
def test_moving_a_module_keeps_its_parameters_and_their_ties(dev):
    model = Transformer(nn.Identity())
    weight = model.embed.weight
    assert model.to(dev).head.weight is model.embed.weight is weight
    assert weight.device == dev


@gpu
def test_a_view_shares_memory_even_after_a_resize(dev):
    base = torch.zeros(4, device=dev)
    view = base.view(2, 2).T[0]
    view.add_(1)
    assert base.tolist() == [1, 0, 1, 0]
    base.resize_(1000).fill_(2)
    assert view.tolist() == [2, 2]


@gpu
def test_a_copy_across_shares_nothing_and_keeps_strides(dev):
    host = torch.zeros(2, 3).T
    moved = host.to(dev)
    moved.cpu().add_(1)
    host.add_(1)
    assert (moved.sum().item(), moved.stride(), moved.cpu().stride()) == (0, (1, 3), (1, 3))
    assert torch.zeros_like(moved, device="cpu").is_cpu


@gpu
@pytest.mark.parametrize("location", [None, "cpu"])
def test_a_state_dict_is_saved_and_loaded(dev, location):
    model, file = Transformer(nn.Identity()).to(dev), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = torch.load(file, map_location=location)
    assert {tensor.device for tensor in loaded.values()} == {torch.device(location or dev)}
    assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()
    other = Transformer(nn.Identity()).to(dev)
    other.load_state_dict(loaded)
    torch.testing.assert_close(other.state_dict(), model.state_dict())


@gpu
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_tensors_and_generators_are_copied(dev, duplicate):
    generator = torch.Generator(dev).manual_seed(3)
    twin = duplicate(generator)
    drawn = torch.randn(3, device=dev, generator=generator)
    torch.testing.assert_close(duplicate(drawn), torch.randn(3, device=dev, generator=twin))
    assert twin.device.type == dev.type


def test_a_check_leaves_torch_as_it_was_but_for_the_device(project):
    script = """
import pickle, sys, torch, gradharness
from torch import Generator

class Early(Generator):
    def extra(self):
        return 1

def attributes():
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    owners = [*modules, torch.Tensor, torch.autocast, torch.autograd.function.FunctionCtx]
    return {(owner.__name__, name): v for owner in owners for name, v in vars(owner).items()}

before = attributes()
gradharness.check(torch.sin, torch.randn(3), device="sim")
after = attributes()
changed = {name for (owner, name), value in before.items() if after[owner, name] is not value}
device = gradharness.accelerator("torch", "sim")
of_a_cuda_build = {"_cuda_init", "_cuda_hasPrimaryContext"} & {name for _, name in before}
assert changed == {
    "lazy": {"__init__", "_get_fused_kernels_supported_devices"},
    "cuda": {
        *("__init__", "_engine_run_backward", "_accelerator_getAccelerator"),
        *("_initialized", "is_initialized", "_exchange_device", "_maybe_exchange_device"),
        *("default_generators", "_lazy_init", "_lazy_call", "current_device", "device_count"),
        *of_a_cuda_build,
    },
}[device.type], changed

class Late(torch.Generator):
    def __new__(cls, seed):
        return super().__new__(cls).manual_seed(seed)

assert type(torch.Generator()) is type(torch.default_generator) is torch.Generator is Generator
assert (Early().extra(), type(Late(7)), Late(7).initial_seed()) == (1, Late, 7)
assert not isinstance(Generator(), Early | Late) and isinstance(Late(7), Generator)
assert (Late.__module__, Generator.__module__) == ("__main__", "torch._C")
assert b"gradharness" not in pickle.dumps([Generator(), Generator, Generator(device=device)])
assert Generator(device=device).device == device
"""
    finished = project.python("-c", script)
    assert finished.code == 0, finished.output


@gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_its_dropout(dev, reentrant):
    x = torch.ones(64, device=dev, requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.tolist() == y.tolist()
    assert set(y.tolist()) == {0, 2}


@gpu
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_each_kind_of_adam_steps(dev, options):
    weight = nn.Parameter(torch.ones(2, device=dev))
    weight.sum().backward()
    torch.optim.Adam([weight], lr=0.25, **options).step()
    assert weight.tolist() == pytest.approx([0.75, 0.75])


@gpu
def test_torch_func_and_double_backward(dev):
    x = torch.tensor([1.0, 2.0], device=dev)
    assert torch.func.hessian(lambda a: (a**3).sum())(x).tolist() == [[6, 0], [0, 12]]
    image = torch.randn(1, 1, 2, 2, dtype=torch.float64, device=dev, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda a: F.conv2d(a, a).sin(), image)


@gpu
def test_inference_mode(dev):
    model, tokens = Transformer(nn.Identity()).eval(), Transformer.batch()
    expected = model(tokens)
    model.to(dev)
    with torch.inference_mode():
        torch.testing.assert_close(model(tokens.to(dev)).cpu(), expected, atol=1e-3, rtol=1e-3)


@gpu
def test_the_array_api(backend, dev):
    x = backend.xp.arange(3.0, device=dev)
    assert xpx.pad(xpx.at(x)[1:].add(1, copy=True), 1).tolist() == [0, 0, 2, 3, 0]


@gpu
@pytest.mark.parametrize(
    "source",
    [
        "x + torch.ones(1)",
        "torch.tensor(1.0).add_(x.sum())",
        "x.clamp(min=torch.tensor(0.0))",
        "x.sum().gather(0, torch.tensor(0))",
        "torch.ones(3)[x.long()]",
        "torch.add(x, x, out=torch.ones(3))",
        "torch.conv1d(x[None], torch.ones(1, 1, 2))",
        "x.normal_(generator=torch.Generator())",
        "torch.nn.LSTM(3, 3)(x[None])",
    ],
)
def test_mixed_devices_are_refused(source, backend, dev):
    with pytest.raises(RuntimeError) as refusal:
        eval(source, {"torch": torch, "x": torch.ones(3, device=dev)})
    assert backend.classify(refusal.value) == "device"


@gpu
def test_an_integer_matrix_product_is_refused(backend, dev):
    ones = torch.ones(2, 2, dtype=torch.int64, device=dev)
    with pytest.raises(NotImplementedError) as refusal:
        _ = ones @ ones
    assert not isinstance(refusal.value, Unsupported)
    assert backend.classify(refusal.value) is None


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("x.to_sparse()", "dense"),
        ("x.clone().untyped_storage().resize_(0)", "resize a storage"),
        ("torch.ones(2).to_sparse().to(x.device)", "dense"),
        ("torch.ones(2, 2).to_sparse_csr().to(x.device)", "dense"),
        ("torch.nested.nested_tensor([x, x])", "dense"),
        ("torch.autocast(x.device.type)", "autocast"),
        ("torch._fused_dropout(x, 0.5)", "no CPU kernel"),
        ("x.type(x.type())", "legacy"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_limit_of_lazy_is_named(source, reason, on_lazy):
    sim = get_backend("torch", "sim")
    with pytest.raises(Unsupported, match=f"simulated device.*{reason}"):
        sim.vjp(
            lambda xs: eval(source, {"torch": torch, "x": xs[0]}),
            [torch.ones(2).to(sim.accelerator)],
        )


def test_the_random_state_of_the_device_can_be_saved_for_a_recomputation(dev):
    x = torch.ones(64, device=dev)
    states = torch.utils.checkpoint.get_device_states(x)
    first = torch.rand_like(x)
    torch.utils.checkpoint.set_device_states(*states, device_type=dev.type)
    assert torch.equal(torch.rand_like(x), first)


def test_the_compiler_can_be_reset_in_a_process_that_has_not_used_it():
    code = (
        "import torch, gradharness\n"
        "with gradharness.guard('torch', device='sim'):\n"
        "    torch.compiler.reset()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
