import itertools
from typing import get_args

import numpy as np
import pytest

from gradharness.cases.build.input_values import leaf_of
from gradharness.cases.schema.inputs import ArraySpec
from gradharness.cases.schema.sections import Pattern
from gradharness.suite.fuzz.space import patterned


def test_draws_are_standard_normal_and_depend_on_the_seed_and_the_path():
    spec = ArraySpec(shape=[5000])
    x, again, y, other = (
        leaf_of(path, spec, {}, seed).value
        for path, seed in [("x", 0), ("x", 0), ("y", 0), ("x", 1)]
    )
    assert (x == again).all()
    assert abs(np.corrcoef([x, y, other])[0, 1:]).max() < 0.1
    assert (x.mean(), x.std()) == pytest.approx((0, 1), abs=0.05)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex64", "int32"])
@pytest.mark.parametrize("bounds", [[0.999, 1.01], [-3, "n"], [0, 1]])
def test_every_pattern_keeps_to_the_range_after_rounding(dtype, bounds):
    spec = ArraySpec(shape=[300], dtype=dtype, range=bounds)
    low, high = spec.bounds({"n": 2})
    for pattern in get_args(Pattern):
        values = patterned("x", spec, {"n": 2}, pattern, 0).real.astype(float)
        assert low <= values.min() <= values.max() < high


@pytest.mark.parametrize("domain", ["symmetric", "spd", "lower", "upper"])
@pytest.mark.parametrize("dtype", ["float16", "complex64"])
@pytest.mark.parametrize("bounds", [None, [0.5, 2], [-1, 1]])
def test_every_pattern_keeps_to_the_domain(domain, dtype, bounds):
    for pattern, layout in itertools.product(get_args(Pattern), ["contiguous", "broadcast"]):
        spec = ArraySpec(shape=[2, 6, 6], dtype=dtype, domain=domain, range=bounds, layout=layout)
        x = patterned("x", spec, {}, pattern, 1).astype(complex)
        kept = {"lower": np.tril(x), "upper": np.triu(x)}.get(domain, x.mT.conj())
        assert (x == kept).all()
        assert domain != "spd" or np.linalg.eigvalsh(x).min() > 0


def test_a_broadcast_array_shares_memory():
    _, strides = leaf_of("x", ArraySpec(shape=[1, 3, 4], layout="broadcast"), {}, 0).memory()
    assert strides[1:] == (0, 1)


@pytest.mark.parametrize("size", [2, 3, 50])
def test_zeros_and_ties_are_there_at_every_size(size):
    spec = ArraySpec(shape=[size])
    for seed in range(20):
        assert (patterned("x", spec, {}, "zeros", seed) == 0).any()
        x, y = (patterned(path, spec, {}, "ties", seed) for path in "xy")
        assert (x == x.max()).sum() >= 2
        assert set(x) & set(y)
