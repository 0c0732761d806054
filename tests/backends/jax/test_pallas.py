"""Pallas kernels with no accelerator."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas

from tests.checks.numeric import failed, result_of, said

BLOCK = 4


def in_blocks(given, result):
    result[...] = 2 * given[...]


def with_masks(given, result):
    gpu = pytest.importorskip("jax.experimental.pallas.triton", reason="JAX has removed it")
    block = pallas.ds(pallas.program_id(0) * BLOCK, BLOCK)
    mask = pallas.program_id(0) * BLOCK + jnp.arange(BLOCK) < len(given)
    gpu.store(result.at[block], 2 * gpu.load(given.at[block], mask=mask, other=0.0), mask=mask)


def past_the_end(given, result):
    block = pallas.ds(pallas.program_id(0) * BLOCK, BLOCK)
    result[block] = 2 * given[block]


def tripling(given, result):
    result[...] = 3 * given[...]


def launch(kernel, x):
    spec = pallas.BlockSpec((BLOCK,), lambda i: (i,))
    specs = {"in_specs": [spec], "out_specs": spec} if kernel in (in_blocks, tripling) else {}
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pallas.pallas_call(kernel, shape, grid=pallas.cdiv(len(x), BLOCK), **specs)(x)


def doubled(backward):
    f = jax.custom_vjp(lambda x: launch(in_blocks, x))
    f.defvjp(lambda x: (launch(in_blocks, x), None), lambda _, g: (launch(backward, g),))
    return result_of(f, jnp.linspace(-1, 2, 6), device="sim")


@pytest.mark.parametrize(
    ("kernel", "memory"), [(in_blocks, "passed"), (with_masks, "not_applicable")]
)
def test_a_right_kernel_passes(kernel, memory):
    result = doubled(kernel)
    assert (result.outcome, result.checks["memory"]) == ("passed", memory), said(result)


def test_a_wrong_kernel_fails():
    assert failed(doubled(tripling)) == {"gradient"}


def test_an_access_out_of_bounds_is_found_at_its_kernel():
    (found,) = [f for f in doubled(past_the_end).findings if f.check == "memory"]
    assert found.text == "def past_the_end(given, result):"
    assert "Out-of-bounds read" in found.message


def test_outside_a_check_nothing_changes():
    doubled(in_blocks)
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match="interpret"):
        launch(in_blocks, jnp.ones(4))
