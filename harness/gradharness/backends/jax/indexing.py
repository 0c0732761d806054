"""Hooks for `scalar_index`: reading, writing and iterating one element at a time."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl
from jax._src.numpy import indexing
from jax._src.ops import scatter

from gradharness.backends.jax.callers import jax_frames, module_of
from gradharness.backends.jax.marks import Sighting, mark
from gradharness.guards.patching import patched
from gradharness.sites import Site, user_site
from gradharness.trees import Array

# These only pass the user's index on. Any other frame of JAX's means that the index is its own.
_PLUMBING = frozenset({"jax._src.array", "jax._src.core", "jax._src.numpy.array_methods"})
# With no site at all, the recorder would take a mark for JAX's own doing, as JAX is what runs it.
_NO_LINE = Site("", 0)


def patches() -> Iterator[AbstractContextManager[None]]:
    yield patched(indexing, "rewriting_take", functools.partial(_indexed, "x[i]"))
    yield patched(scatter, "_scatter_update", functools.partial(_indexed, "x.at[i]"))
    yield patched(ArrayImpl, "__iter__", _iterated)
    yield patched(jax.core.Tracer, "__iter__", _iterated)


def _indexed(operation: str, original: Callable[..., Array]) -> Callable[..., Array]:
    def hook(array: Array, index: Any, *args: Any, **kwargs: Any) -> Array:
        result = original(array, index, *args, **kwargs)
        if _picks_one_element(array, index) and _is_the_users():
            return mark(result, Sighting("scalar_index", operation, user_site() or _NO_LINE))
        return result

    return hook


def _iterated(original: Callable[[Array], Iterator[Array]]) -> Callable[[Array], Iterator[Array]]:
    def hook(array: Array) -> Iterator[Array]:
        items = original(array)
        if not (_picks_one_element(array, 0) and _is_the_users()):
            return items
        sighting = Sighting("scalar_index", "iteration", user_site() or _NO_LINE)
        return (mark(item, sighting) for item in items)

    return hook


def _picks_one_element(array: Array, index: Any) -> bool:
    entries = [e for e in (index if isinstance(index, tuple) else (index,)) if e is not Ellipsis]
    return (
        len(entries) == getattr(array, "ndim", None) != 0
        and all(map(_is_integer, entries))
        and not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)  # `a, b = split(key)`
    )


def _is_integer(entry: Any) -> bool:
    if hasattr(entry, "dtype"):
        return bool(entry.ndim == 0 and np.issubdtype(entry.dtype, np.integer))
    return hasattr(entry, "__index__") and not isinstance(entry, bool)


def _is_the_users() -> bool:
    """Whether JAX was called just to index, rather than indexing for some end of its own."""
    return all(module_of(frame) in _PLUMBING for frame in jax_frames())
