"""JAX's own containers, for `core.trees`: registered pytrees, random keys and refs."""

from contextlib import nullcontext
from typing import Any

import jax

from gradharness.backends.jax import _private
from gradharness.core.trees import Node


class Containers:
    def is_array(self, value: object) -> bool:
        return isinstance(value, jax.Array) and not is_key(value)

    def open(self, value: object) -> Node | None:
        if is_key(value):
            return _open_key(value)
        if type(value) is getattr(jax, "Ref", None):
            return _open_ref(value)
        if jax.tree_util.all_leaves([value]):
            return None
        pairs, structure = jax.tree_util.tree_flatten_with_path(
            value, is_leaf=lambda child: child is not value
        )
        children = {_readable(path[0]): child for path, child in pairs}
        if len(children) < len(pairs):
            children = {index: child for index, (_, child) in enumerate(pairs)}
        # Flax NNX ties each part of a module to the trace in which that part was rebuilt.
        return Node(children, structure.unflatten, always_rebuilt=True)


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _open_key(key: Any) -> Node:
    """Open a typed key as a container of its bits, which are an ordinary array of integers."""
    impl = jax.random.key_impl(key)
    return Node(
        {"key_data": jax.random.key_data(key)},
        lambda new: jax.random.wrap_key_data(new[0], impl=impl),
    )


def _open_ref(ref: Any) -> Node:
    """Open a ref as state, like a module's buffer: each evaluation writes to its own copy."""
    return Node({"value": ref[...]}, lambda new: _new_ref(*new), state=["value"])


def _new_ref(value: Any) -> Any:
    """Make a ref outside the differentiation, as the caller did. Inside, it would get a tangent."""
    with nullcontext() if isinstance(value, jax.core.Tracer) else _private.eval_context():
        return jax.new_ref(value)


def _readable(entry: Any) -> Any:
    """Return "bias" for `GetAttrKey("bias")`, and 0 for `SequenceKey(0)`."""
    return next((getattr(entry, n) for n in ("name", "key", "idx") if hasattr(entry, n)), entry)
