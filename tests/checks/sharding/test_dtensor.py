"""torch's own parallel layers, which nobody here wrote, and their well-known misuses."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from gradharness import CheckFailed, NotVerified, check

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::FutureWarning")]

X = torch.arange(1.0, 17).reshape(4, 4).sin()
W = torch.arange(24.0).reshape(4, 6).cos()


@pytest.fixture(params=["guarded", "cpu"])
def on(request, device):
    return device if request.param == "guarded" else "cpu"


def mesh_for(x):
    return init_device_mesh(x.device.type, (dist.get_world_size(),))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def plain(model, x):
    return model(x)


def test_a_module_that_is_parallelised_inside_f(on):
    def f(model, x):
        plan = {
            "0": SequenceParallel(sequence_dim=0),
            "1": ColwiseParallel(input_layouts=Shard(0)),
            "3": RowwiseParallel(output_layouts=Shard(0)),
        }
        return parallelize_module(model, mesh_for(x), plan)(x)

    model, placements = mlp(), {"x": Shard(0), "output": [Shard(0)]}
    check(f, model, X, ranks=2, placements=placements, reference=plain, device=on)
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())


def test_tensors_that_are_distributed_inside_f(on):
    def f(x, w):
        mesh = mesh_for(x)
        return (
            distribute_tensor(x, mesh, [Replicate()]) @ distribute_tensor(w, mesh, [Shard(1)])
        ).sin()

    check(f, X, W, ranks=4, reference=lambda x, w: (x @ w).sin(), device=on)


def test_the_placement_of_a_local_gradient(on):
    def f(x, w, gradient):
        whole = DTensor.from_local(w, mesh_for(x), [Replicate()])
        return x @ whole.to_local(grad_placements=[gradient])

    options = {"ranks": 2, "placements": {"x": Shard(0), "output": Shard(0)}, "device": on}
    check(f, X, W, Partial(), **options)
    with pytest.raises(CheckFailed, match="own share, where the sum over the ranks is due"):
        check(f, X, W, Replicate(), **options)


def test_a_parallel_loss():
    def f(logits, target):
        sharded = DTensor.from_local(logits, mesh_for(logits), [Shard(1)])
        return nn.functional.cross_entropy(sharded, target)

    with loss_parallel():
        check(
            f, W, torch.tensor([5, 0, 2, 3]), ranks=2, placements={"logits": Shard(1)}, device="cpu"
        )


@pytest.mark.parametrize(
    ("collective", "output"),
    [
        (lambda x: functional.all_gather_tensor_autograd(x, 0, dist.group.WORLD), "partial"),
        (
            lambda x: functional.reduce_scatter_tensor_autograd(x, "sum", 0, dist.group.WORLD),
            "shard(0)",
        ),
        (
            lambda x: functional.all_to_all_single_autograd(x, None, None, dist.group.WORLD),
            "shard(0)",
        ),
        (lambda x: torch.cat(differentiable.all_gather(x)), "partial"),
        (lambda x: differentiable.all_reduce(x), "shard(1)"),
        (lambda x: differentiable.broadcast(x, 1), "shard(1)"),
        (lambda x: differentiable.reduce(x, 1) * dist.get_rank(), "shard(1)"),
    ],
)
def test_differentiable_collectives(collective, output, on):
    def f(x):
        return collective(x.sin().contiguous()).contiguous().sin().contiguous() * (
            1 + dist.get_rank()
        )

    check(f, X, ranks=2, placements={"x": "shard(0)", "output": output}, device=on, skip="layout")


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_data_parallel_wrappers_average_the_ranks_losses(wrap, on):
    def f(model, x):
        if wrap == "ddp":
            return nn.parallel.DistributedDataParallel(model)(x).square().mean()
        return fully_shard(model, mesh=mesh_for(x))(x).square().mean()

    options = {"ranks": 2, "wrt": "model", "device": on, "allow": "any"}
    check(f, mlp(), X, placements={"x": "shard(0)", "output": "partial(avg)"}, **options)
    with pytest.raises(CheckFailed, match="is 1/2 of the right one"):
        check(f, mlp(), X, placements={"x": "shard(0)", "output": "partial"}, **options)


def test_a_parameter_that_is_cut_up_by_hand_is_not_verified():
    def f(model, x):
        model.weight = nn.Parameter(model.weight.chunk(2)[dist.get_rank()])
        return model(x)

    with pytest.raises(NotVerified, match="state in `placements`"):
        check(f, nn.Linear(4, 6, bias=False), X, ranks=2, placements={"output": "shard(1)"})
