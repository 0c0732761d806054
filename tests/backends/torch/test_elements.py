import functools
import gc
import pickle

import pytest
import torch
from array_api_compat.torch import unstack
from torch import select, take, unbind
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._script import script
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:nothing ran on the device")]

EARLY = {
    "__name__": "user",
    "torch": torch,
    **{function.__name__: function for function in (select, take, unbind, unstack)},
    "first": functools.partial(select, dim=0, index=0),
    "packet": torch.ops.aten.select,
    "overload": torch.ops.aten.unbind.int,
}


@pytest.fixture
def x(dev):
    return torch.tensor([1.0, -2.0, 3.0], device=dev)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("select(x, 0, 1), torch.select(x, 0, 1), first(x)", ["select()"] * 3),
        ("unbind(x), unstack(x)", ["unbind()", "unstack()"]),
        ("packet(x, 0, 1), overload(x)", ["select()", "unbind()"]),
        ("torch.select_copy(x, 0, 1), torch.unbind_copy(x)", ["select_copy()", "unbind_copy()"]),
        ("take(x, i), x.take(index=i)", ["take()"] * 2),
        ("x.select_scatter(s, 0, 1), torch.select_scatter(x, s, 0, 1)", ["select_scatter()"] * 2),
        ("x.index_put((i,), s), torch.index_put(x, indices=[i], values=s)", ["index_put()"] * 2),
        ("m.index_put_((i, i), s), x.put(i, s)", ["index_put_()", "put()"]),
        ("select(m, 0, 1), unbind(m), unstack(m), packet(m, 0, 1), take(x, i[None])", []),
        ("m.select_scatter(x, 0, 1), m.index_put((i,), x), x.index_put((i[None],), s)", []),
        ("x.index_put((x > 0,), s), x.put(i[None], s[None]), unbind(x[:0])", []),
        ("select(torch.ones(2), 0, 1), torch.vmap(lambda row: select(row, 0, 1))(m)", []),
        ("torch.stack([s.requires_grad_(), s]).sum().backward(), torch.gradient(x)", []),
    ],
)
def test_indexing_by_another_name(source, expected, x, watch):
    names = {"x": x, "m": x.outer(x), "s": x.sum(), "i": x.argmin()}
    with watch as seen:
        eval(source, EARLY | names)
    events = [event for event in seen.events if event.check == "scalar_index"]
    assert [event.operation for event in events] == expected
    assert all(event.file == "<string>" for event in events)


def test_a_hooked_function_is_still_itself(x, watch):
    def traits():
        return type(select).__name__, hash(select), select.__module__, pickle.dumps(select)

    before = traits()
    with watch:
        gc.collect()
        assert torch.select is select
        assert traits() == before
        with pytest.raises(IndexError):
            select(x, 0, 3)
    assert type(select) is type(len)


def test_replaying_torchs_own_operators_is_no_event(x, watch):
    class Replay(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    graph = make_fx(lambda a: a[0])(torch.ones(3))
    y = torch.stack([x.requires_grad_().sum(), x.mean()]).sum()
    with watch as seen:
        graph(x)
        with Replay():
            y.backward()
    assert seen.events == []


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_compilers_know_the_hooked_functions(watch):
    def rows(a):
        return unbind(a)[0] + select(a, 0, 0) + torch.ops.aten.select(a, 0, 0)

    with watch:
        for twin in (script(rows), torch.compile(rows, backend="eager", fullgraph=True)):
            assert twin(torch.ones(1, 2)).tolist() == [3, 3]


def test_a_hooked_operator_is_still_found_in_a_table(watch):
    aten = torch.ops.aten
    table = {aten.select.int: 1, aten.index_put: 2, aten.select_scatter.default: 3}
    with watch:
        assert [table.get(operator) for operator in table] == [1, 2, 3]
