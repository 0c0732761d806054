import copy
import functools
import pickle
import random
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradharness import CheckFailed, NotVerified, check, to_device
from gradharness.core.errors import Unsupported
from tests.checks.numeric import failed, leaf, normal, result_of, said, with_rule

doubled = with_rule(lambda x: x * 1, lambda g, x: 2 * g)


@dataclass
class Layer:
    weight: object
    scale: float = 2.0


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def paths(result):
    return [report.path for report in result.leaves if report.gradient]


@pytest.mark.gpu
def test_containers_of_each_backend(backend):
    x, weight = (backend.put(leaf(values)) for values in (normal(2), normal(2, 3)))

    def f(x, params, *, wrap):
        return backend.xp.tanh(x @ wrap(params["layer"].weight)) * params["layer"].scale

    arguments = f, x, {"layer": Layer(weight)}
    result = check(*arguments, kwargs={"wrap": lambda w: w}, device=backend.device)
    assert (result.outcome, paths(result)) == ("passed", ["x", "params.layer.weight"])
    with pytest.raises(CheckFailed, match=r"leaf params\.layer\.weight") as caught:
        check(*arguments, kwargs={"wrap": doubled}, device=backend.device)
    assert failed(caught.value.result) == {"gradient"}


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: (nn.functional.conv1d, torch.randn(2, 3, 9), torch.randn(4, 3, 3)),
        lambda: (torch.max, torch.tensor([1.0, 1.0])),
        lambda: (torch.max, torch.tensor([1e13, 1.0])),
        lambda: (jnp.tanh, jnp.float16(0.8)),
        lambda: (lambda x: x * x, jnp.float32(3000)),
        lambda: (torch.linalg.cholesky, torch.tensor([[3.0, 1], [1, 2]])),
        lambda: (jnp.linalg.cholesky, jnp.array([[3.0, 1], [1, 2]])),
        lambda: (lambda z: abs(z) ** 2, torch.tensor(1 + 2j)),
        lambda: (lambda z: abs(z) ** 2, jnp.complex64(1 + 2j)),
        lambda: (nn.TransformerEncoderLayer(8, 2), torch.randn(3, 2, 8)),
        lambda: (lambda x: x * x, np.arange(3.0)),
    ],
)
def test_correct_code_that_other_checkers_reject(arguments):
    assert check(*arguments()).outcome == "passed"


@pytest.mark.parametrize(
    "form",
    [
        lambda model, x: (model, x),
        lambda model, x: (model.forward, x),
        lambda model, x: (lambda m, x: m(x), model, x),
        lambda model, x: (functools.partial(lambda m, x: m(x), model), x),
    ],
)
def test_a_module_is_checked_and_left_as_it_was(form):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU())
    x = torch.randn(5, 3)

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        tensors = {name: t.tolist() for name, t in {**model.state_dict(), "x": x}.items()}
        return generators, random.getstate(), tensors, torch.get_default_dtype()

    before = copy.deepcopy(state())
    result = check(*form(model, x))
    assert (result.outcome, len(paths(result))) == ("passed", 5)
    assert state() == before
    assert not x.requires_grad
    assert all(p.grad is None and p.device.type == "cpu" for p in model.parameters())


def test_jax_keeps_its_precision():
    assert check(jax.jit(jnp.sin), jnp.ones(2)).outcome == "passed"
    assert not jax.config.jax_enable_x64


def test_an_array_given_twice_is_one_leaf():
    x = torch.randn(3)
    assert paths(check(lambda a, b: a * b if a is b else None, x, x)) == ["a"]


def test_which_arrays_are_differentiated():
    def f(a, b, index):
        return (a * doubled(b))[index]

    a, b, index = torch.randn(3), torch.randn(3), torch.tensor([0, 2])
    assert failed(result_of(f, a, b, index)) == {"gradient"}
    assert paths(check(f, a, b, index, wrt="a")) == ["a"]
    result = check(f, a.requires_grad_(), b, index)
    assert "no requires_grad, so their gradients were not checked: b" in said(result)


def test_a_reference_beside_a_module_must_see_its_parameters():
    model, x = nn.Linear(2, 2), torch.randn(2)
    assert check(model, x, reference=copy.deepcopy(model)).outcome == "passed"
    with pytest.raises(ValueError, match="pass the module as an argument"):
        check(model, x, reference=lambda x: x)


def test_a_domain():
    f, factor = lambda a: torch.cholesky_inverse(a), torch.tensor([[2.0, 0], [0.5, 1]])
    assert check(f, factor, domain={"a": "lower"}, device="cpu").outcome == "passed"


def test_a_host_tensor_in_another_files_closure_is_told_what_to_do():
    scope = {"weight": torch.randn(3), "__name__": "library"}
    f = eval(compile("lambda x: x * weight", "library.py", "eval"), scope)
    with pytest.raises(CheckFailed, match=r"f closes over weight.*Pass weight as an argument"):
        check(f, torch.randn(3))
    assert check(f, torch.randn(3), device="cpu").outcome == "passed"
    scope["weight"] = to_device(scope["weight"])
    assert check(f, torch.randn(3)).outcome == "passed"


def test_guards_and_their_allowance():
    def f(x):
        return x * 2 if x.sum() > -100 else x

    assert failed(result_of(f, torch.randn(3))) == {"host_read"}
    assert check(f, torch.randn(3), allow={"host_read": 1}).outcome == "passed"
    assert check(doubled, torch.randn(3), skip=["gradient"]).checks["gradient"] == "skipped"


def unsupported(x):
    raise Unsupported("not on this device")


@pytest.mark.parametrize(
    ("f", "keywords", "message"),
    [
        (unsupported, {}, "skipped.*not on this device"),
        (lambda x: x / 0, {}, "inconclusive"),
        (lambda x: x * x, {"checks": ["compiled"]}, "compiled was not checked"),
        (lambda x: x * x, {"checks": "host_read", "device": "cpu"}, "host_read was not checked"),
        (lambda x: x[:0], {}, "the outputs have no elements"),
    ],
)
def test_what_was_not_verified_never_looks_like_a_pass(f, keywords, message):
    with pytest.raises(NotVerified, match=message) as raised:
        check(f, np.ones(2), **keywords)
    result = pickle.loads(pickle.dumps(raised.value)).result
    assert result.outcome in ("inconclusive", "skipped")
    assert result.reason


def _in_autocast(x):
    with torch.autocast(x.device.type):
        return doubled(x)


@pytest.mark.parametrize(
    "f",
    [
        _in_autocast,
        lambda x: doubled(x.cuda()),
        lambda x: checkpoint(doubled, x, use_reentrant=True),
        lambda x: doubled(x.log()).sum(),
        lambda x: doubled(x).masked_fill(x > 0, torch.finfo(x.dtype).min),
        lambda x: doubled(x[:0]),
    ],
)
def test_a_wrong_rule_never_returns(f):
    with pytest.raises((CheckFailed, NotVerified)):
        check(f, torch.tensor([-1.0, 1, 2, -3]))


def test_empty_inputs_verify_nothing():
    with pytest.raises(NotVerified, match="the inputs have no elements"):
        check(doubled, torch.randn(0, 8))


def test_checks_from_several_threads_are_right_and_leave_the_settings_alone():
    x, functions = torch.randn(4, 8), [torch.sin, nn.Dropout(), nn.Linear(8, 8), doubled] * 4
    before = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda f: result_of(f, x).outcome, functions))
    assert outcomes == ["passed", "passed", "passed", "failed"] * 4
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.is_anomaly_enabled()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"checks": ["second"]}, "checks names 'second': expected one of forward_mode"),
        ({"checks": 2}, "checks takes a name or a list"),
        ({"skip": {"grad": "why"}}, "skip names 'grad'"),
        ({"skip": "error"}, "code that raises cannot be checked"),
        ({"allow": {"host_read": -1}}, "allow gives host_read -1"),
        ({"tolerance": 1e-3}, "tolerance is a mapping"),
        ({"tolerance": {"eps": 1}}, "tolerance names 'eps'"),
        ({"tolerance": {"rtol": float("nan")}}, "tolerance gives rtol nan"),
        ({"seed": -1}, "seed must be"),
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"reference": 3}, "reference must be a function"),
        ({"wrt": "y"}, "wrt names 'y', but the arrays are x"),
        ({"domain": {"x": "spd"}}, "domain calls x spd, which it is not"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(lambda x: x, np.ones(2), **keywords)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (1.0, "a Python number is not differentiated"),
        (np.arange(2), r"among x \(int64\)"),
        (torch.eye(2).to_sparse(), "x is sparse"),
    ],
)
def test_bad_arguments(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(lambda x: x, x)


def test_it_needs_no_pytest():
    code = (
        "import sys, numpy, gradharness;"
        "print(gradharness.check(lambda x: x * x, numpy.ones(2)).outcome,"
        "{'pytest', 'hypothesis', 'torch', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "passed set()\n"


@pytest.mark.parametrize(
    ("held", "path"),
    [
        (0.3, "p.b"),
        (np.float32(0.3), "p.b"),
        (np.ones(2), "p.b"),
        (Layer(torch.ones(2)), "p.b.scale"),
        (types.MappingProxyType({"c": torch.ones(2)}), "p.b.c"),
        (np.array([None, {"c": torch.ones(2)}], object), "p.b[1].c"),
        ([3, "text", True, np.arange(2), nn.LayerNorm(2)], None),
    ],
)
def test_numbers_that_are_no_leaves_are_named(held, path):
    result = check(lambda p: p["w"].sin(), {"w": torch.ones(2), "b": held}, device="cpu")
    notes = [r.message for r in result.remarks if "were not checked" in r.message]
    assert [note.rpartition(": ")[2] for note in notes] == ([path] if path else [])


def test_a_frozen_parameter_is_held_fixed_unless_it_is_named():
    arguments = torch.mul, torch.randn(3, requires_grad=True), nn.Parameter(torch.ones(3), False)
    assert paths(check(*arguments)) == ["args[0]"]
    assert paths(check(*arguments, wrt="args[1]")) == ["args[1]"]


@pytest.mark.gpu
def test_an_argument_may_stay_on_the_host(device):
    def f(x, lengths):
        return nn.utils.rnn.pack_padded_sequence(x, lengths).data

    arguments = f, torch.randn(3, 2, 2), torch.tensor([3, 2])
    assert "host=[...]" in said(result_of(*arguments, device=device))
    result = check(*arguments, host="lengths", device=device)
    assert (result.outcome, result.leaves[1].input.device) == ("passed", "cpu")
    with pytest.raises(ValueError, match="host names 'length', but the arrays are x, lengths"):
        check(*arguments, host="length")


def test_a_device_may_be_a_handle():
    assert check(torch.sin, torch.ones(2), device=torch.device("cpu")).device == "cpu"
    with pytest.raises(ValueError, match="unknown device 'cuda:1'"):
        check(torch.sin, torch.ones(2), device=torch.device("cuda", 1))


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ((lambda x, y: x * y, (torch.ones(2), torch.ones(2))), "one by one"),
        ((lambda x: x.sin(), (torch.ones(2),)), "one by one"),
        ((jnp.sin, np.ones(2)), 'backend="jax"'),
        ((torch.sin, np.ones(2)), "needs tensors"),
    ],
)
def test_a_call_that_was_meant_otherwise_gets_a_hint(arguments, hint):
    with pytest.raises(CheckFailed, match=hint):
        check(*arguments)
