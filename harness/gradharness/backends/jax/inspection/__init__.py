"""Looking inside a JAX function, through its trace and through hooks that run during tracing."""

from gradharness.backends.inspection import Inspector
from gradharness.backends.jax import _private
from gradharness.backends.protocol import Backend


def create(backend: Backend) -> Inspector:
    if not _private.IS_SUPPORTED:
        return Inspector(backend)
    from gradharness.backends.jax.inspection.inspector import JaxInspector

    return JaxInspector(backend)
