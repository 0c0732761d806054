"""Hooks for `scalar_index`: reading, writing and iterating one element at a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax

from gradharness.backends.jax import _private
from gradharness.backends.jax._private import Call, hooked, wrapped
from gradharness.backends.jax.hooks.event_primitive import PendingEvent, mark
from gradharness.backends.jax.hooks.fused_reads import origin_in_trace
from gradharness.backends.jax.stack_frames import in_pallas_kernel, jax_frames, module_of
from gradharness.core.source_lines import Site, user_site
from gradharness.core.trees import Array
from gradharness.hooking.cpython import Interception
from gradharness.hooking.patching import required
from gradharness.hooking.scalar_index import COMPUTED, selects_one_element

# The recorder drops an index with no site if JAX is the caller, as it is for every mark.
_NO_LINE = Site("", 0)


def patches() -> Iterator[AbstractContextManager[None]]:
    ref = _private.AbstractRef
    yield hooked(_private.indexing, "rewriting_take", partial(_indexed, "x[i]"), "arr", "idx")
    yield hooked(_private.scatter, "_scatter_update", partial(_indexed, "x.at[i]"), "x", "idx")
    yield hooked(ref, "_getitem", partial(_indexed, "ref[i]"), "tracer", "idx")
    yield hooked(ref, "_setitem", _written_to_ref, "tracer", "idx", "value")
    yield hooked(jax.core.Tracer, "__iter__", _iterated, "self")
    yield hooked(_private.ArrayImpl, "__iter__", _iterated, "self")
    if "__reversed__" in vars(_private.ArrayImpl):  # Otherwise Python's `reversed` uses `x[i]`.
        yield hooked(_private.ArrayImpl, "__reversed__", _iterated, "self")
    yield hooked(_private.indexing, "_take", partial(_taken, "take"))
    lax_names = ("index_in_dim", "dynamic_index_in_dim", "unstack")
    functions = {f"lax.{name}": required(jax.lax, name) for name in lax_names}
    for name, function in (functions | {"unstack": jax.numpy.unstack}).items():
        yield Interception(function, partial(wrapped, hook=partial(_taken_directly, name)))


def _indexed(operation: str, call: Call, array: Array, index: Any) -> Array:
    result = call()
    if any(isinstance(part, jax.core.Tracer) for part in jax.tree.leaves(index)):
        operation += COMPUTED
    return _marker(operation)(result) if _picks_one_element(array, index) else result


def _written_to_ref(call: Call, ref: Any, index: Any, value: Any) -> Any:
    if not _picks_one_element(ref, index):
        return call()
    return call(value=_marker("ref[i] = value")(jax.numpy.asarray(value)))


def _iterated(call: Call, array: Array) -> Any:
    items = call()
    return map(_marker("iteration"), items) if _picks_one_element(array, 0) else items


def _taken(operation: str, call: Call) -> Any:
    """Mark each result that is a single element, for a function such as `take` or `unstack`."""
    marked = _marker(operation)
    return jax.tree.map(lambda x: x if x.ndim or not _holds_numbers(x) else marked(x), call())


def _taken_directly(operation: str, call: Call) -> Any:
    """As `_taken`, unless JAX is the caller: it builds `x[i]`, marked already, from these."""
    return call() if any(jax_frames()) else _taken(operation, call)


def _picks_one_element(array: Array, index: Any) -> bool:
    return selects_one_element(index, getattr(array, "ndim", 0)) and _holds_numbers(array)


def _holds_numbers(array: Array) -> bool:
    """Return False for random keys, which are meant to be unpacked: `a, b = split(key)`."""
    return not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)


def _marker(operation: str) -> Callable[[Array], Array]:
    """Return a function that marks an element, unless the index is JAX's own or a kernel's."""
    jaxs_own = any(module_of(frame) not in _private.INDEXING_MODULES for frame in jax_frames())
    if jaxs_own or in_pallas_kernel():
        return lambda element: element
    site = user_site() or _NO_LINE
    return partial(
        mark, pending=PendingEvent("scalar_index", operation, site, origin=origin_in_trace())
    )
