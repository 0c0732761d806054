import jax.numpy as jnp
import numpy as np
import pytest
import torch

from gradharness.hooking.scalar_index import selects_one_element


@pytest.mark.parametrize("asarray", [np.asarray, torch.asarray, jnp.asarray])
def test_only_an_integer_for_each_axis_selects_one_element(asarray):
    one = [(0, 1), (0, ..., -1), (asarray(0), np.uint8(1))]
    more = [0, (0, slice(1)), (0, 1, None), (0, True), (0, asarray(True)), (0, asarray([1]))]
    assert [selects_one_element(index, 2) for index in one + more] == [True] * 3 + [False] * 6
    assert not selects_one_element(..., 0)


def test_uint8_is_a_mask_in_torch():
    assert not selects_one_element(torch.tensor(1, dtype=torch.uint8), 1)
