from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradharness.core.dtypes import round_to
from gradharness.core.leaves import Leaf, nearest_layout
from gradharness.core.names import Layout


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 3), max_size=4), st.sampled_from(get_args(Layout)))
def test_a_layout_never_changes_the_values(shape, layout):
    value = np.random.default_rng(0).normal(size=shape)
    buffer, strides = Leaf("x", value, "float64", layout=layout).memory()
    seen = np.lib.stride_tricks.as_strided(buffer, shape, [8 * stride for stride in strides])
    np.testing.assert_array_equal(seen, value)


@pytest.mark.parametrize(
    ("layout", "strides"),
    [
        ("contiguous", (60, 20, 5, 1)),
        ("transposed", (60, 20, 1, 4)),
        ("strided", (120, 40, 10, 2)),
        ("channels_last", (60, 1, 15, 3)),
        ("broadcast", (0, 20, 5, 1)),
    ],
)
def test_strides(layout, strides):
    value = np.broadcast_to(np.arange(60.0).reshape(3, 4, 5), (2, 3, 4, 5)).copy()
    assert Leaf("x", value, "float64", layout=layout).memory()[1] == strides


def test_bfloat16_rounds_as_torch_does():
    import torch

    rng = np.random.default_rng(0)
    values = np.float32(
        [*(rng.normal(size=500) * 10.0 ** rng.integers(-9, 9, 500)), 0, np.inf, 257]
    )
    expected = torch.tensor(values).bfloat16().float().numpy()
    np.testing.assert_array_equal(round_to(values, "bfloat16"), expected)


@pytest.mark.parametrize(
    ("shape", "strides", "layout"),
    [
        ((), (), "contiguous"),
        ((0, 3), (0, 0), "contiguous"),
        ((1, 3), (0, 1), "contiguous"),
        ((2, 3), (0, 1), "broadcast"),
        ((2, 3, 4), (12, 1, 3), "transposed"),
        ((2, 3, 4, 5), (60, 1, 15, 3), "channels_last"),
        ((2, 3, 1), (1, 2, 6), "strided"),  # As "transposed" it would come back contiguous.
        ((3,), (-1,), "strided"),
    ],
)
def test_strides_are_named_by_the_layout_that_has_them(shape, strides, layout):
    assert nearest_layout(shape, strides) == layout


def test_a_frozen_leaf_reuses_only_memory_that_nothing_refers_to():
    leaf = Leaf("w", np.ones((512, 512)), "float64", grad=False)
    view = leaf.memory()[0][1:][::2]
    view[:] = 7
    address = view.ctypes.data - view.itemsize
    other = leaf.memory()[0]
    assert (view == 7).all()
    assert not np.shares_memory(other, view)
    del view
    again = leaf.memory()[0]
    assert again.ctypes.data == address
    assert (again == 1).all()


def test_a_broadcast_layout_keeps_the_sign_of_zero():
    value = np.array([[-0.0, 0.0]] * 3)
    buffer, strides = Leaf("x", value, "float64", layout="broadcast").memory()
    assert (np.signbit(buffer).tolist(), strides) == ([True, False], (0, 1))
