"""`custom_vjp` and the placement functions mean the same on every backend."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

from gradharness import allow_scalar, custom_vjp, device_of, to_device, to_host
from gradharness.checks.runner import run
from gradharness.core.dtypes import round_to
from gradharness.core.leaves import Leaf
from gradharness.run.problem import Function, Problem

pytestmark = pytest.mark.gpu


@dataclasses.dataclass
class Pair:
    a: object
    b: object
    label: str = "static"


def result_of(backend, f, dtype="float32", place="device"):
    values = np.array([0.5, -1.5, 2.0]) + (1j if "complex" in dtype else 0)
    leaf = Leaf("x", round_to(values, dtype), dtype, place)
    function = Function(backend, lambda arrays: f(*arrays))
    return run(Problem(function, function, [leaf]))


def failed(result):
    return {finding.check for finding in result.findings}


def doubling(rule):
    double = custom_vjp(lambda x: 2 * x)
    double.backward(rule)
    return double


@pytest.mark.parametrize(
    ("rule", "checks"),
    [
        (lambda xp, g: 2 * g, set()),
        (lambda xp, g: 3 * g, {"gradient"}),
        (lambda xp, g: None, {"gradient"}),
        (lambda xp, g: to_host(2 * g), {"device"}),
        (lambda xp, g: xp.astype(2 * g, xp.complex64), {"dtype"}),
        (lambda xp, g: 2 * g[None, :], {"shape"}),
        (lambda xp, g: (2 * g,), {"structure"}),
        (lambda xp, g: 2.0, {"structure"}),
        (lambda xp, g: xp.stack([2 * g[i] for i in range(3)]), {"scalar_index"}),
        (lambda xp, g: 2 * g + 0 * float(xp.sum(g)), {"host_read"}),
        (lambda xp, g: 1 / 0, {"error"}),
    ],
)
def test_each_fault_of_a_rule_fails_its_own_check_and_no_other(backend, rule, checks):
    result = result_of(backend, doubling(lambda g, x: rule(backend.xp, g)))
    assert failed(result) == checks, result.findings
    assert result.outcome == ("failed" if checks else "passed")
    assert {finding.phase for finding in result.findings} <= {"backward"}


@pytest.mark.parametrize(
    ("rule", "checks"),
    [
        (lambda g, p: (Pair(g["y"] * p.b, g["y"] * p.a), None), set()),
        (lambda g, p: (Pair(2 * g["y"] * p.a, None), None), set()),  # a and b are both x
        (lambda g, p: ({"a": g["y"] * p.b, "b": g["y"] * p.a}, None), {"structure"}),
        (lambda g, p: Pair(g["y"] * p.b, g["y"] * p.a), {"structure"}),
        (lambda g, p: (Pair(g["y"] * p.b, to_host(g["y"] * p.a)), None), {"device"}),
    ],
)
def test_containers_go_in_and_come_out(backend, rule, checks):
    @custom_vjp
    def product(pair, power=1):
        return {"y": (pair.a * pair.b) ** power, "unused": pair.a + 1}

    product.backward(lambda g, pair, power: rule(g, pair))
    result = result_of(backend, lambda x: product(Pair(x, x))["y"])
    assert failed(result) == checks, result.findings


@pytest.mark.parametrize(("factor", "checks"), [(2 - 1j, set()), (2 + 1j, {"gradient"})])
def test_complex_rules_use_one_convention(backend, factor, checks):
    rotate = custom_vjp(lambda z: (2 + 1j) * z)
    rotate.backward(lambda g, z: factor * g)
    assert failed(result_of(backend, rotate, "complex64")) == checks


@pytest.mark.parametrize("place", ["device", "host"])
def test_a_gradient_crosses_back_to_where_its_input_was(backend, place):
    def f(x):
        beside = backend.xp.ones(3, dtype=x.dtype, device=device_of(x))
        there = to_device(Pair(x * beside, x))
        return to_host([there.a * there.b])[0][1]

    result = result_of(backend, f, place=place)
    assert result.outcome == "passed", result.findings
    (leaf,) = result.leaves
    assert leaf.gradient.device == leaf.input.device
    assert (leaf.input.device == "cpu") == (place == "host")


def test_allow_scalar_permits_what_is_inside_it_and_no_more(backend):
    def f(x):
        with allow_scalar():
            first = x[0]
        return first * x[1]

    (finding,) = result_of(backend, f).findings
    assert (finding.check, finding.count, finding.text) == (
        "scalar_index",
        1,
        "return first * x[1]",
    )


def test_a_graph_that_is_dropped_is_freed():
    import torch

    double = custom_vjp(lambda x: 2 * x)
    double.backward(lambda g, x: 2 * g)
    y = double(torch.ones(2, requires_grad=True))
    output, loss = weakref.ref(y), y.sin().sum()
    gc.disable()
    try:
        del y, loss
        assert output() is None
    finally:
        gc.enable()


def test_a_function_with_no_signature_is_refused_clearly():
    with pytest.raises(TypeError, match="call it from a function"):
        custom_vjp(max)
