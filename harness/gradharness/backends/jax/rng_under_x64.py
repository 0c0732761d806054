"""Making a random key draw the same numbers after we turn on 64-bit types.

JAX draws other numbers in float64, so dropout would drop other elements in the reference. Every
key and distribution is built on the four functions hooked here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradharness.backends.jax import _private
from gradharness.backends.jax._private import Call, hooked
from gradharness.core.trees import Array
from gradharness.hooking.cpython import Interception
from gradharness.hooking.patching import SharedPatch

_IN_32_BITS = jax.make_user_context(False)


@contextmanager
def as_in_32_bits() -> Iterator[None]:
    """Draw as in 32 bits inside, in this thread alone."""
    with _hooks, _IN_32_BITS(True):
        yield


def _uniform(call: Call, minval: Any, maxval: Any, dtype: Any) -> Array:
    if not _IN_32_BITS.value or dtype != jnp.float64:
        return call()
    unit = call(minval=0.0, maxval=1.0, dtype=jnp.dtype("float32")).astype(dtype)
    low, high = jnp.asarray(minval, dtype), jnp.asarray(maxval, dtype)
    return jnp.maximum(low, low + unit * (high - low))


def _randint(call: Call, dtype: Any) -> Array:
    narrow = _IN_32_BITS.value and dtype == jnp.int64
    return call(dtype=jnp.dtype("int32")).astype(dtype) if narrow else call()


def _seeded(call: Call, seeds: Any) -> Array:
    """Drop the upper half of a 64-bit seed, as JAX does in 32 bits. A negative one's is not 0."""
    if not _IN_32_BITS.value or jnp.result_type(seeds) not in (jnp.int64, jnp.uint64):
        return call()
    return call(seeds=(np.int64(seeds) if isinstance(seeds, int) else seeds).astype(np.int32))


def _bits(original: Call) -> Call:
    def hook(key: Array, shape: Any = (), dtype: Any = None, **kwargs: Any) -> Array:
        by_default = _IN_32_BITS.value and dtype is None
        return original(key, shape, jnp.uint32 if by_default else dtype, **kwargs)

    return hook


_hooks = SharedPatch(
    lambda: [
        hooked(_private.random, "_uniform", _uniform, "minval", "maxval", "dtype"),
        hooked(_private.random, "_randint", _randint, "dtype"),
        hooked(_private.prng, "random_seed", _seeded, "seeds"),
        Interception(jax.random.bits, _bits),
    ]
)
