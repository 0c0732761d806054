"""The simulated device over torch's own operator samples.

Every twelfth operator by default, and all of them with GRADHARNESS_ALL_OPINFO=1.
"""

import functools
import itertools
import os

import hypothesis
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gradharness import accelerator, guard
from gradharness.backends import get_backend
from gradharness.core.names import GUARDS
from gradharness.run.arming import armed

EVERY = 1 if os.environ.get("GRADHARNESS_ALL_OPINFO") == "1" else 12
SHARDS, SAMPLES = 8, 6

UNDEFINED_VALUES = ("empty", "new_empty", "resize_", "resize_as_")
# A copy to another device drops the memory around a view, which these samples reach into.
REACH_OUTSIDE = ("as_strided.partial_views",)
CUDA_ONLY = "jiterator"
CUDA_LACKS = ("histogram", "histogramdd")
SPARSE = ("to_sparse", "sparse.sampled_addmm", "sparse.mm.reduce")

pytestmark = [
    pytest.mark.parametrize("shard", range(SHARDS)),
    pytest.mark.filterwarnings("ignore"),
]


@functools.cache
def operators():
    """Loaded late: it takes seconds, and the settings that it alters must be put back."""
    pytest.importorskip("expecttest", reason="torch's operator samples import expecttest")
    profile = hypothesis.settings.get_current_profile_name()
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    hypothesis.settings.load_profile(profile)

    left_out = REACH_OUTSIDE + CUDA_LACKS + SPARSE
    usable = [op for op in op_db if _dtype(op) and not op.name.startswith(CUDA_ONLY)]
    return [op for op in usable if op.full_name not in left_out][::EVERY]


def _dtype(op):
    if op.name.endswith("attention"):  # fused on the CPU and not on sim, so rounded differently
        return torch.float64
    preferred = (torch.float32, torch.int64, torch.complex64, torch.bool)
    return next((dtype for dtype in preferred if op.supports_dtype(dtype, "cpu")), None)


def samples(op):
    dtype = _dtype(op)
    differentiable = op.supports_autograd and dtype.is_floating_point
    drawn = list(itertools.islice(op.sample_inputs("cpu", dtype, differentiable), 200))
    calls = [(s.input, s.args, s.kwargs) for s in drawn]
    usable = [call for call in calls if _is_portable(call)]
    return usable[:: max(1, len(usable) // SAMPLES)]


def _is_portable(call):
    """Not sparse, not for the CPU's drivers alone, and not naming a GPU of its own."""
    _, args, kwargs = call
    devices = [t.device for t in tensors(call)] + [a for a in args if isinstance(a, torch.device)]
    return (
        kwargs.get("driver", "gels") == "gels"
        and not kwargs.get("sparse")
        and all(tensor.layout == torch.strided for tensor in tensors(call))
        and all(device.type == "cpu" for device in devices)
    )


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def placed(op, call, device):
    def copy(tensor):
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    first, args, kwargs = tree_map_only(torch.Tensor, copy, call)
    if op.name == "tensor_split":  # whose indices belong on the host
        args = call[1]
    if "device" in kwargs or op.is_factory_function:
        kwargs = kwargs | {"device": device}
    return first, args, kwargs


def forward_and_backward(op, call):
    first, args, kwargs = call
    torch.manual_seed(0)
    result = op.op(first, *args, **kwargs)
    inputs = [tensor for tensor in tensors(call) if tensor.requires_grad]
    outputs = [y for y in tensors(result) if y.requires_grad]
    if not inputs or not outputs:
        return result, ()
    # Of the modulus, since the phase of a complex eigenvector is arbitrary.
    loss = sum((y.abs() if y.is_complex() else y).sin().sum() for y in outputs)
    return result, torch.autograd.grad(loss, inputs, allow_unused=True)


def draws(op, call):
    """Whether it takes random numbers, of which each device has its own."""
    tags = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            tags.update(operator.tags)
            return operator(*args, **kwargs or {})

    first, args, kwargs = placed(op, call, "cpu")
    with Watch():
        op.op(first, *args, **kwargs)
    return torch.Tag.nondeterministic_seeded in tags


@pytest.fixture(autouse=True)
def _no_lazy_tensor_core(monkeypatch):
    """The samples take our device for the one that it is named after."""
    monkeypatch.setattr("torch._lazy.mark_step", lambda: None)


def test_values_and_gradients_are_the_cpus(shard):
    sim, wrong, compared = accelerator("torch", "sim"), {}, set()
    for op in operators()[shard::SHARDS]:
        for call in samples(op):
            expected = forward_and_backward(op, placed(op, call, "cpu"))
            try:
                found = forward_and_backward(op, placed(op, call, sim))
                if op.name.startswith(UNDEFINED_VALUES) or draws(op, call):
                    found, expected = tree_map_only(
                        torch.Tensor, torch.zeros_like, (found, expected)
                    )
                pairs = zip(tree_leaves(found), tree_leaves(expected), strict=True)
                for ours, theirs in pairs:
                    torch.testing.assert_close(ours, theirs, equal_nan=True, check_device=False)
                compared.add(op.full_name)
            except Exception as error:
                wrong[op.full_name] = f"{type(error).__name__}: {error}"[:300]
    print(f"{len(compared)} operators compared")
    assert compared
    assert wrong == {}


def failing_events(op, call, device):
    call = placed(op, call, accelerator("torch", device))
    with guard("torch", device=device, allow=dict.fromkeys(GUARDS, "any")) as seen:
        forward_and_backward(op, call)
    return {(event.check, event.phase) for event in seen.events if not event.note}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="compares sim with a real GPU")
def test_events_are_the_gpus(shard):
    """Under the driver's audit, so a read that the hooks miss on `cuda` shows as a difference."""
    different = {}
    with armed(get_backend("torch", "sim")), armed(get_backend("torch", "cuda")):  # once, for speed
        for op in operators()[shard::SHARDS]:
            for call in samples(op)[::2]:
                on_sim, on_gpu = (failing_events(op, call, device) for device in ("sim", "cuda"))
                if on_sim != on_gpu:
                    different[op.full_name] = on_sim, on_gpu
    assert different == {}
