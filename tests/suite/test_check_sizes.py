"""Shape fuzzing and `scaling` from Python."""

import numpy as np
import pytest

from gradharness import CheckFailed, check_sizes, custom_vjp


def inputs(b, n):
    return np.random.randn(b, n), np.random.randn(n)


def scaled(wrong_for_one_row):
    f = custom_vjp(lambda x, w: x * w)
    f.backward(lambda g, x, w: (g * w, (g * x).sum(0) * (len(x) > 1 or not wrong_for_one_row)))
    return f


def test_right_code_passes_at_every_size():
    result = check_sizes(scaled(False), inputs, dims={"b": 3, "n": 4}, draws=6)
    assert (result.outcome, result.checks["scaling"]) == ("passed", "passed")


def test_a_fault_at_an_edge_is_found_and_shrunk():
    with pytest.raises(CheckFailed, match="b=1, n=1"):
        check_sizes(scaled(True), inputs, dims={"b": 3, "n": 4})


def test_a_loop_over_rows_fails_unless_it_is_meant():
    def by_rows(x, w):
        return sum(row * w for row in x)

    with pytest.raises(CheckFailed, match="scaling"):
        check_sizes(by_rows, inputs, dims={"b": 3, "n": 4}, draws=0)
    assert (
        check_sizes(by_rows, inputs, dims={"b": 3, "n": 4}, draws=0, loops="b").outcome == "passed"
    )
