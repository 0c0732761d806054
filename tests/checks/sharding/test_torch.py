import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradharness import CheckFailed, NotVerified, check
from tests.checks.sharding.torch_layers import (
    LAYERS,
    Conjugate,
    column,
    enter,
    example,
    leave,
    row,
    sequence,
    summed,
)

X = torch.arange(1.0, 13).reshape(4, 3) / 8
W = torch.arange(12.0).reshape(3, 4).cos()
ROWS = {"ranks": 2, "placements": {"x": "shard(0)", "output": "shard(0)"}}


@pytest.fixture(params=["guarded", "cpu"])
def on(request, device):
    return device if request.param == "guarded" else "cpu"


def findings(*args, **options):
    with pytest.raises(CheckFailed) as failure:
        check(*args, **options)
    return failure.value.result.findings


def of_sharding(found):
    return next(one for one in found if one.check == "sharding")


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)
def test_a_correct_layer_passes(layer, ranks, on):
    f, args, placements = example(layer)
    result = check(f, *args, ranks=ranks, placements=placements, device=on)
    assert result.checks["sharding"] == "passed"
    assert not [remark for remark in result.remarks if remark.status == "note"]
    assert not result.events


# A second maximum changes nothing.
FAULTS = [
    pytest.param(layer, {name: times}, id=f"{layer.__name__}-{name}-{times}")
    for layer, (_, _, names) in LAYERS.items()
    for name in names
    for times in (0, 2)
    if (name, times) != ("max", 2)
]


@pytest.mark.parametrize(("layer", "calls"), FAULTS)
def test_a_missing_or_doubled_collective_is_caught(layer, calls):
    f, args, placements = example(layer, **calls)
    assert findings(f, *args, ranks=2, placements=placements, device="cpu")


@pytest.mark.parametrize(
    ("layer", "calls", "words"),
    [
        (column, {"dx": 0}, "its own share, where the sum over the ranks is due"),
        (sequence, {"dscale": 2}, "scale is 4 times the right one on every rank"),
        (row, {"y": 0}, "the value of output"),
        (row, {"y": 2}, "from a doubled collective"),
    ],
)
def test_a_finding_names_the_pattern(layer, calls, words):
    f, args, placements = example(layer, **calls)
    found = findings(f, *args, ranks=4, placements=placements, device="cpu")
    assert words in of_sharding(found).message


def test_a_fault_on_the_last_rank_alone_is_found():
    def f(x):
        return Conjugate.apply(x, torch.clone, lambda g: g * (1.01 if dist.get_rank() == 3 else 1))

    (found,) = findings(f, X, ranks=4)
    assert (found.check, found.leaf) == ("sharding", "x")
    assert found.message.startswith("on rank 3 the gradient of x")


@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_a_mesh_of_two_axes(axis):
    def f(x, w):
        group = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))[axis]

        def reduce(g):
            dist.all_reduce(g := g.clone(), group=group.get_group())
            return g

        return x * Conjugate.apply(w, torch.clone, reduce)

    both = ["shard(0)", "shard(1)"]
    placements = {"x": both, "w": {"tp": "shard(0)"}, "output": both}
    options = {"ranks": {"dp": 2, "tp": 2}, "placements": placements, "device": "cpu"}
    if axis == "dp":
        check(f, W, W[0].clone(), **options)
    else:
        found = of_sharding(findings(f, W, W[0].clone(), **options))
        assert "wrong axis: over 'tp', where that over 'dp' is due" in found.message


@pytest.mark.parametrize("ranks", [3, 5])
def test_shards_may_be_uneven_or_empty(ranks):
    f, _, placements = example(column)
    check(f, X, W, ranks=ranks, placements=placements, reference=lambda x, w: (x @ w).tanh())


def test_partial_inputs_outputs_and_gradients():
    sharded = {"x": "shard(1)", "w": "shard(0)"}
    check(lambda x, w: x @ w, X, W, ranks=3, placements=sharded | {"output": "partial"})
    check(lambda x: leave(x).sin(), X, ranks=2, placements={"x": "partial"}, reference=torch.sin)
    assert findings(lambda x: leave(x.sin()), X, ranks=2, placements={"x": "partial"})
    summed_later = ROWS["placements"] | {"w.grad": "partial"}
    check(lambda x, w: x @ w, X, W, ranks=2, placements=summed_later)
    assert findings(lambda x, w: x @ enter(w), X, W, ranks=2, placements=summed_later)

    # Each rank has a loss of its own, so the backward pass of a sum is a sum.
    def f(x, w, rule):
        return Conjugate.apply(x @ w, summed, rule)

    own_losses = {"ranks": 2, "placements": sharded | {"output.grad": "partial"}}
    check(f, X, W, summed, **own_losses)
    assert findings(f, X, W, lambda g: 2 * g, **own_losses)


def test_a_collective_on_one_rank_alone_is_no_hang():
    def f(x):
        if dist.get_rank() == 0:
            dist.all_reduce(x.detach().clone())
        return x * 2

    (found,) = findings(f, X, **ROWS)
    assert (found.check, found.text) == ("sharding", "dist.all_reduce(x.detach().clone())")
    assert f"rank 0 waits in all_reduce(sum) of float32[2, 3] at test_torch.py:{found.line}" in (
        found.message
    )
    assert "rank 1 has finished the pass" in found.message
    check(lambda x: x * 2, X, **ROWS)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda g: dist.broadcast(g, 0), "rank 1 calls broadcast(root 0) of float32[2, 3] at"),
        (lambda g: dist.all_reduce(g, dist.ReduceOp.MAX), "rank 1 calls all_reduce(max)"),
        (lambda g: dist.all_reduce(g.double()), "rank 1 calls all_reduce(sum) of float64"),
        (lambda g: dist.all_reduce(g[:1]), "sizes that do not fit"),
        (lambda g: 1 / 0, "rank 1 raises ZeroDivisionError: division by zero at test_torch.py"),
    ],
)
def test_ranks_that_disagree_are_each_named(other, words):
    def rule(g):
        (other if dist.get_rank() else dist.all_reduce)(g.clone())
        return g

    (found,) = findings(lambda x: Conjugate.apply(x, torch.clone, rule), X, **ROWS)
    assert (found.check, found.phase) == ("sharding", "backward")
    assert words in found.message
    assert "all_reduce(sum) of float32[2, 3] at test_torch.py" in found.message.split("\n")[1]


def test_an_error_on_every_rank_is_a_plain_error():
    (found,) = findings(lambda x: x @ x, X, **ROWS)
    assert (found.check, found.exception) == ("error", "RuntimeError")


def test_outputs_that_do_not_fit_their_placement():
    (found,) = findings(lambda x: x * 2, X, ranks=3, placements={"x": "shard(0)"})
    assert "rank 2 has float32[0, 3]" in found.message


def test_a_result_arrives_only_once_it_is_waited_for():
    def f(x, wait):
        def rule(g):
            work = dist.all_reduce(g := g.contiguous().clone(), async_op=True)
            if wait:
                work.wait()
            return g * 1

        return Conjugate.apply(x, torch.clone, rule) * (1 + dist.get_rank())

    check(f, X, True, ranks=2, placements={"output": "partial"})
    assert of_sharding(findings(f, X, False, ranks=2, placements={"output": "partial"}))


def test_a_ring_of_messages(on):
    def shift(x, by):
        rank, count = dist.get_rank(), dist.get_world_size()
        calls = [
            dist.P2POp(dist.isend, x.contiguous(), (rank + by) % count),
            dist.P2POp(dist.irecv, received := x.new_empty(x.shape), (rank - by) % count),
        ]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        return received

    def f(x, back):
        return Conjugate.apply(x, lambda x: shift(x, 1), lambda g: shift(g, back))

    options = ROWS | {"ranks": 4, "device": on, "reference": lambda x, _: x.roll(1, 0)}
    check(f, X, -1, **options)
    assert findings(f, X, 1, **options)


@pytest.mark.gpu
def test_the_guards_watch_every_rank(device):
    def f(x):
        return x * (x.detach().sum().item() * 0 + 2 if dist.get_rank() else 2)

    assert [one.check for one in findings(f, X, device=device, **ROWS)] == ["host_read"]
    check(lambda x: x + 0 * x.sum().item(), X, allow={"host_read": 1}, device=device, **ROWS)


def test_a_collective_that_writes_to_an_input_or_a_cotangent():
    def in_place(g):
        dist.all_reduce(g := g.contiguous())
        return g

    options = {"ranks": 2, "placements": {"output": "partial"}}
    found = findings(lambda x: Conjugate.apply(x, torch.clone, in_place) * 2, X, **options)
    assert [one.check for one in found] == ["mutation"]
    found = findings(lambda x: x + 0 * in_place(x.detach()), X, **ROWS)
    assert "writes to the input x" in next(one for one in found if one.check == "mutation").message


def test_a_strided_buffer_is_refused_as_nccl_would(device):
    def rule(g):
        dist.all_reduce(g := g.clone())  # which keeps the strides of a transposed cotangent
        return g

    options = {"ranks": 2, "placements": {"output": "partial"}}
    (found,) = findings(
        lambda x: Conjugate.apply(x, torch.clone, rule), X, device=device, **options
    )
    assert (found.check, "must be contiguous" in found.message) == ("layout", True)


def test_each_rank_has_its_own_random_state():
    check(lambda x: nn.functional.dropout(x, 0.5), X, ranks=2)

    def f(x):
        torch.manual_seed(dist.get_rank())
        return nn.functional.dropout(x, 0.5)

    assert "on rank 1 the value of output" in of_sharding(findings(f, X, ranks=2)).message


def test_a_group_may_be_kept_in_a_global_and_name_any_backend():
    groups = []

    def f(x):
        group = dist.new_group([0, 1], backend="gloo")
        groups[:] = groups or [group]
        assert dist.get_rank(groups[0]) == groups[0].rank() == dist.get_rank()
        dist.barrier(groups[0])
        return x * 2

    check(f, X, **ROWS)


def test_nothing_is_left_behind():
    hook, world = sys.excepthook, dist.distributed_c10d._world
    check(lambda x: x * 2, X, ranks=7)
    assert (sys.excepthook, dist.distributed_c10d._world) == (hook, world)
    assert not dist.is_initialized()


@pytest.mark.parametrize("name", ["forward_mode", "second_order", "batched", "compiled"])
def test_a_transform_that_cannot_run_on_ranks_is_not_verified(name):
    with pytest.raises(NotVerified, match="only plain forward and backward"):
        check(torch.sin, X, checks=name, ranks=2, device="cpu")


def test_inside_a_job_check_says_what_to_do():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=8, store=FakeStore())
    try:
        with pytest.raises(RuntimeError, match=r"job of 8 ranks.*one plain process.*ranks=8"):
            check(torch.sin, X)
    finally:
        dist.destroy_process_group()
