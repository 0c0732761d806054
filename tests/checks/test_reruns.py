"""`mutation`, `layout` and `repeatable`."""

import itertools

import numpy as np
import pytest

from gradharness.backends import get_backend
from tests.checks.numeric import failed, leaf, normal, said, solve, with_rule


@pytest.fixture
def host():
    return get_backend("numpy", "cpu")


def as_if_contiguous(array):
    """What a kernel that ignores strides would read, without leaving the buffer."""
    if 0 in array.strides:
        return np.r_[array.flat[0], np.zeros(array.size - 1, array.dtype)].reshape(array.shape)
    return np.lib.stride_tricks.as_strided(array, strides=np.empty_like(array, order="C").strides)


def test_a_write_to_the_cotangent(host):
    f = with_rule(np.sin, lambda g, x: np.multiply(g, np.cos(x), out=g))
    assert [(f.check, f.message) for f in solve(host, f, normal(3)).findings] == [
        ("mutation", "the backward pass writes to the cotangent of output")
    ]


def test_a_write_to_an_input():
    result = solve(get_backend("torch", "cpu"), lambda x: x.mul_(2).sin(), normal(3))
    assert [(f.check, f.phase, f.leaf) for f in result.findings] == [("mutation", "forward", "x")]


@pytest.mark.parametrize(
    ("rule", "how"),
    [
        (lambda g, x: as_if_contiguous(g) * np.cos(x), "with a transposed cotangent"),
        (lambda g, x: g * np.cos(as_if_contiguous(x)), "with transposed inputs"),
        (
            lambda g, x: (as_if_contiguous(g) if 0 in g.strides else g) * np.cos(x),
            "with a broadcast",
        ),
        (
            lambda g, x: g.reshape(-1, copy=False).reshape(g.shape) * np.cos(x),
            "with a transposed c",
        ),
    ],
)
def test_a_rule_that_ignores_strides(host, rule, how):
    result = solve(host, with_rule(np.sin, rule), normal(3, 4))
    assert failed(result) == {"layout"}
    assert result.findings[0].message.startswith(how)


def test_channels_last_is_tried(host):
    f = with_rule(np.sin, lambda g, x: g * np.cos(x) * (1 + (x.strides[1] == x.itemsize)))
    assert "with channels_last inputs" in said(solve(host, f, normal(2, 3, 2, 2)))


def test_refusing_a_layout_of_the_input_is_a_note():
    result = solve(get_backend("torch", "cpu"), lambda x: x.view(-1) * 2, normal(3, 4))
    assert result.outcome == "passed"
    assert "with transposed inputs, f raises RuntimeError" in said(result)


def test_dropout_may_follow_the_layout():
    import torch

    result = solve(get_backend("torch", "cpu"), lambda x: torch.dropout(x, 0.5, True), normal(6, 7))
    assert result.outcome == "passed", said(result)


def test_checks_that_cannot_fail_do_not_apply(host):
    backend = get_backend("jax", "cpu")
    checks = solve(backend, backend.xp.sin, normal(3)).checks
    assert (checks["mutation"], checks["layout"]) == ("not_applicable",) * 2
    checks = solve(host, host.xp.sin, leaf(1.0, "float64")).checks
    assert (checks["value"], checks["layout"]) == ("not_applicable",) * 2


@pytest.mark.parametrize("size", [1e-4, 1])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_state_that_survives_a_call(host, phase, size):
    calls = itertools.count()

    def drift(when):
        return 1 + size * next(calls) * (when == phase)

    f = with_rule(lambda x: x * drift("forward"), lambda g, x: g * drift("backward"))
    result = solve(host, f, normal(4))
    assert [f.phase for f in result.findings if f.check == "repeatable"] == [phase]
    assert "layout" not in failed(result)


def test_sums_in_any_order_are_rounding(host):
    order = np.random.default_rng(0)

    def total(values):
        return np.cumsum(order.permutation(values))[-1:]

    f = with_rule(lambda x: x * np.ones(20_000, x.dtype), lambda g, x: 3 * total(g / 3))
    result = solve(host, f, [1.0])
    assert result.outcome == "passed", said(result)


def test_a_compiler_may_round_otherwise_than_the_first_run():
    backend = get_backend("jax", "cpu")
    for seed in range(3):
        result = solve(
            backend, lambda x: (x * x).mean() - x.mean() ** 2, 300 + normal(40, seed=seed)
        )
        assert not result.findings, said(result)
        assert result.checks["repeatable"] == "passed"
