"""The JAX backend, on a GPU, on a simulated device or on the host."""

from gradharness.backends.jax.backend import JaxBackend as create
from gradharness.backends.jax.containers import Containers
from gradharness.backends.jax.devices import has_gpu

TREE_ADAPTER = Containers()

__all__ = ["TREE_ADAPTER", "create", "has_gpu"]
