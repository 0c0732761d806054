"""The simulated device answers the user's code as a GPU would."""

import jax
import jax.numpy as jnp
import pytest

from tests.checks.numeric import failed, result_of, with_rule

wrong = with_rule(jnp.square, lambda g, x: 3 * x * g)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "f",
    [
        lambda x: wrong(x) if jax.default_backend() == "gpu" else x * x,
        lambda x: wrong(x) if jax.devices()[0].platform == "gpu" else x * x,
        lambda x: wrong(x) if jax.devices("gpu") else x * x,
        jax.jit(lambda x: jax.lax.platform_dependent(x, cuda=wrong, default=jnp.square)),
    ],
)
def test_the_branch_for_a_gpu_is_checked(f, device):
    truth = jax.default_backend()
    assert failed(result_of(f, jnp.array([0.3, -1.2]), device=device)) == {"gradient"}
    assert jax.default_backend() == truth
