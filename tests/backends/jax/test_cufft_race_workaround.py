"""cuFFT's planner relies on a blocking copy to be over before XLA launches the plan's kernel."""

import jax.numpy as jnp
import numpy as np
import pytest

from gradharness import check

cupy = pytest.importorskip("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]


def test_a_blocking_copy_has_arrived_when_it_returns(device):
    """The kernel seldom wins the race, but left alone nearly every copy is still on its way."""
    check(jnp.fft.ifft, jnp.arange(4, dtype="complex64"), device=device)
    # The planner's target is a module's global, and it comes after other libraries have started.
    module = cupy.RawModule(code="__device__ unsigned long long table;")
    table, pointer = module.get_global("table"), np.ones(1, np.uint64)
    arrived = []
    for _ in range(100):
        table.copy_from_host(pointer.ctypes.data, pointer.nbytes)
        arrived.append(cupy.cuda.Stream.null.done)
    assert arrived.count(False) == 0
