import collections
import functools
import types

import pytest
import torch
from torch import nn
from torch.jit._script import script

from gradharness.backends.torch import TREE_ADAPTER
from gradharness.core.trees import flatten
from gradharness.run.capture import capture
from tests.checks.numeric import failed, result_of


def zeroed(module):
    flat = flatten(module, TREE_ADAPTER)
    return flat.rebuild([torch.zeros_like(tensor) for tensor in flat.arrays])


def test_buffers_are_state_and_frozen_parameters_are_only_held_fixed(backend):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False))
    model[0].bias.requires_grad_(False)
    leaves = capture(flatten(model, TREE_ADAPTER, "model"), backend)
    assert [leaf.path for leaf in leaves if leaf.grad] == ["model.0.weight"]
    assert [leaf.path for leaf in leaves if not leaf.state] == ["model.0.weight", "model.0.bias"]


def test_a_tied_weight_is_one_leaf_and_stays_tied():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    twin = zeroed(model)
    assert flatten(model, TREE_ADAPTER).paths == ["0.weight"]
    assert twin[0].weight is twin[1].weight is not model[0].weight


def test_running_the_twin_leaves_the_module_alone():
    model = nn.BatchNorm1d(2)
    model.log = []
    twin = zeroed(model)
    twin(torch.ones(3, 2))
    twin.log.append("ran")
    twin.eval().register_forward_hook(print)
    assert twin.num_batches_tracked == 1
    assert (model.num_batches_tracked, model.log, model.training) == (0, [], True)
    assert not model._forward_hooks


Parts = collections.namedtuple("Parts", "weight")


class Helper:
    def __init__(self, part):
        self.part, self.itself = part, self

    def __call__(self, x):
        return self.part(x) if callable(self.part) else x @ getattr(self.part, "weight", self.part)


class Indirect(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.run = route(self)

    def forward(self, x):
        return self.run(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Indirect(lambda self: self.layer.forward),
        lambda: Indirect(lambda self: lambda x: self.layer(x)),
        lambda: Indirect(lambda self: functools.partial(torch.matmul, other=self.layer.weight)),
        lambda: Indirect(lambda self: Helper(self.layer.weight)),
        lambda: Indirect(lambda self: Helper(Helper(self.layer)).__call__),
        lambda: Indirect(lambda self: Helper(Parts(self.layer.weight))),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda: nn.RNN(2, 2),
        lambda: script(nn.Sequential(nn.Linear(2, 2))),
        lambda: torch.compile(nn.Linear(2, 2), backend="eager"),
    ],
    ids=[
        "method",
        "closure",
        "partial",
        "helper",
        "nested",
        "named",
        "parametrized",
        "rnn",
        "script",
        "compiled",
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_route_to_a_parameter_leads_to_the_new_tensor(make):
    model = make()
    flat = flatten(model, TREE_ADAPTER)
    new = [tensor.detach().clone().requires_grad_() for tensor in flat.arrays]
    flat.rebuild(new)(torch.ones(1, 2))[0].sum().backward()
    assert new[0].grad is not None
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_lazy_module_says_what_to_do():
    with pytest.raises(ValueError, match="call the module once"):
        flatten(nn.LazyLinear(2), TREE_ADAPTER)


class OwnState(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.tables, self.forgotten = {"scale": torch.arange(3.0)}, torch.ones(3)

    def _apply(self, fn):
        self.tables = {name: fn(table) for name, table in self.tables.items()}
        return super()._apply(fn)

    def forward(self, x, forgets):
        return super().forward(x) * (self.forgotten if forgets else self.tables["scale"])


@pytest.mark.parametrize("forgets", [False, True])
def test_what_a_modules_own_apply_moves_follows_it_and_nothing_else(forgets):
    model = nn.ModuleList([OwnState()])
    result = result_of(lambda m, x: m[0](x, forgets), model, torch.ones(3), device="sim")
    assert failed(result) == ({"device"} if forgets else set())
    assert "m.0.tables.scale" in [leaf.path for leaf in result.leaves]
    assert model[0].tables["scale"].is_cpu


def test_finding_what_a_module_moves_changes_nothing_of_it_and_never_raises():
    class Fussy(OwnState):
        def _apply(self, fn):
            self.helper.cache.clear()
            raise NotImplementedError

    model = Fussy()
    model.helper = types.SimpleNamespace(cache=[1])
    assert flatten(model, TREE_ADAPTER).paths == ["weight", "bias"]
    assert model.helper.cache == [1]
