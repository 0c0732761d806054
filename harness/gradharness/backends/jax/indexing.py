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
from jax._src.state.types import AbstractRef

from gradharness.backends.jax.callers import in_a_kernel, jax_frames, module_of
from gradharness.backends.jax.marks import Sighting, mark
from gradharness.core.source_lines import Site, user_site
from gradharness.core.trees import Array
from gradharness.hooking.cpython import Interception
from gradharness.hooking.patching import patched

# These only pass the user's index on. Any other frame of JAX's means that the index is its own.
_PLUMBING = frozenset(
    {"jax._src.array", "jax._src.core", "jax._src.numpy.array_methods", indexing.__name__}
)
# With no site at all, the recorder would take a mark for JAX's own doing, as JAX is what runs it.
_NO_LINE = Site("", 0)


def patches() -> Iterator[AbstractContextManager[None]]:
    yield patched(indexing, "rewriting_take", functools.partial(_indexed, "x[i]"))
    yield patched(scatter, "_scatter_update", functools.partial(_indexed, "x.at[i]"))
    for name in vars(ArrayImpl).keys() & {"__iter__", "__reversed__"}:
        yield patched(ArrayImpl, name, _iterated)
    yield patched(jax.core.Tracer, "__iter__", _iterated)
    yield patched(indexing, "_take", functools.partial(_taken, "take"))
    yield Interception(jax.numpy.unstack, functools.partial(_taken_directly, "unstack"))
    for name in vars(jax.lax).keys() & {"index_in_dim", "dynamic_index_in_dim", "unstack"}:
        yield Interception(
            getattr(jax.lax, name), functools.partial(_taken_directly, f"lax.{name}")
        )
    yield patched(AbstractRef, "_getitem", _read_from_ref)
    yield patched(AbstractRef, "_setitem", _written_to_ref)


def _indexed(operation: str, original: Callable[..., Array]) -> Callable[..., Array]:
    def hook(array: Array, index: Any, *args: Any, **kwargs: Any) -> Array:
        result = original(array, index, *args, **kwargs)
        return _marker(operation)(result) if _picks_one_element(array, index) else result

    return hook


def _iterated(original: Callable[[Array], Iterator[Array]]) -> Callable[[Array], Iterator[Array]]:
    def hook(array: Array) -> Iterator[Array]:
        items = original(array)
        return map(_marker("iteration"), items) if _picks_one_element(array, 0) else items

    return hook


def _taken(operation: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that is indexing by another name, when it gives single elements."""

    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        marked = _marker(operation)
        return jax.tree.map(
            lambda item: item if item.ndim or not _is_number(item) else marked(item),
            original(*args, **kwargs),
        )

    return hook


def _taken_directly(operation: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """JAX builds `x[i]` and iteration from these functions, and those are marked already."""
    taken = _taken(operation, original)
    return lambda *args, **kwargs: (original if any(jax_frames()) else taken)(*args, **kwargs)


def _read_from_ref(original: Callable[..., Array]) -> Callable[..., Array]:
    def hook(aval: Any, ref: Any, index: Any) -> Array:
        value = original(aval, ref, index)
        return _marker("ref[i]")(value) if _picks_one_element(ref, index) else value

    return hook


def _written_to_ref(original: Callable[..., None]) -> Callable[..., None]:
    def hook(aval: Any, ref: Any, index: Any, value: Any) -> None:
        if _picks_one_element(ref, index):
            value = _marker("ref[i] = value")(jax.numpy.asarray(value))
        original(aval, ref, index, value)

    return hook


def _picks_one_element(array: Array, index: Any) -> bool:
    entries = [e for e in (index if isinstance(index, tuple) else (index,)) if e is not Ellipsis]
    return (
        len(entries) == getattr(array, "ndim", None) != 0
        and all(map(_is_integer, entries))
        and _is_number(array)
    )


def _is_number(array: Array) -> bool:
    """As against a random key: `a, b = split(key)` is how they are meant to be used."""
    return not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)


def _is_integer(entry: Any) -> bool:
    if hasattr(entry, "dtype"):
        return bool(entry.ndim == 0 and np.issubdtype(entry.dtype, np.integer))
    return hasattr(entry, "__index__") and not isinstance(entry, bool)


def _marker(operation: str) -> Callable[[Array], Array]:
    """What marks an element, unless JAX indexes for its own ends, or a kernel, as it must."""
    if any(module_of(frame) not in _PLUMBING for frame in jax_frames()) or in_a_kernel():
        return lambda element: element
    sighting = Sighting("scalar_index", operation, user_site() or _NO_LINE)
    return lambda element: mark(element, sighting)
