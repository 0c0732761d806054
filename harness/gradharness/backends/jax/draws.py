"""Keeping what a random key draws when the harness turns on 64-bit types.

JAX would draw other numbers for float64, so dropout would drop other elements in the reference.
Keys, and every distribution, are built on the functions here.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradharness.core.trees import Array
from gradharness.hooking.cpython import Interception
from gradharness.hooking.patching import SharedPatch, patched

_IN_32_BITS = jax.make_user_context(False)
_RANDOM = sys.modules[jax.random.uniform.__module__]


@contextmanager
def as_in_32_bits() -> Iterator[None]:
    """Applies to this thread alone."""
    with _patches, _IN_32_BITS(True):
        yield


def _uniform(original: Callable[..., Array]) -> Callable[..., Array]:
    def hook(
        key: Array, minval: Any, maxval: Any, shape: Any, dtype: Any, *more: Any, **named: Any
    ) -> Array:
        if not _IN_32_BITS.value or dtype != jnp.float64:
            return original(key, minval, maxval, shape, dtype, *more, **named)
        unit = original(key, 0.0, 1.0, shape, jnp.dtype("float32"), *more, **named).astype(dtype)
        low, high = jnp.asarray(minval, dtype), jnp.asarray(maxval, dtype)
        return jnp.maximum(low, low + unit * (high - low))

    return hook


def _randint(original: Callable[..., Array]) -> Callable[..., Array]:
    def hook(
        key: Array, minval: Any, maxval: Any, shape: Any, dtype: Any, *more: Any, **named: Any
    ) -> Array:
        drawn = jnp.dtype("int32") if _IN_32_BITS.value and dtype == jnp.int64 else dtype
        return original(key, minval, maxval, shape, drawn, *more, **named).astype(dtype)

    return hook


def _seeded(original: Callable[..., Array]) -> Callable[..., Array]:
    """In 32 bits a seed loses its upper half, which for a negative one is all ones."""

    def hook(seeds: Any, *args: Any, **kwargs: Any) -> Array:
        if _IN_32_BITS.value and jnp.result_type(seeds) in (jnp.int64, jnp.uint64):
            seeds = (np.int64(seeds) if isinstance(seeds, int) else seeds).astype(np.int32)
        return original(seeds, *args, **kwargs)

    return hook


def _bits(original: Callable[..., Array]) -> Callable[..., Array]:
    def hook(key: Array, shape: Any = (), dtype: Any = None, **kwargs: Any) -> Array:
        by_default = _IN_32_BITS.value and dtype is None
        return original(key, shape, jnp.uint32 if by_default else dtype, **kwargs)

    return hook


_BITS = Interception(jax.random.bits, _bits)
_patches = SharedPatch(
    lambda: [
        patched(_RANDOM, "_uniform", _uniform),
        patched(_RANDOM, "_randint", _randint),
        patched(_RANDOM.prng, "random_seed", _seeded),
        _BITS,
    ]
)
