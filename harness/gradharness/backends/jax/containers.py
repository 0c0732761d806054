"""What JAX adds to the containers that `trees` knows: registered pytrees, random keys and refs."""

from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import jax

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
        return Node(children, structure.unflatten)


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _open_key(key: Any) -> Node:
    """A typed key is no number, but its bits travel like any array of integers."""
    impl = jax.random.key_impl(key)
    return Node(
        {"key_data": jax.random.key_data(key)},
        lambda new: jax.random.wrap_key_data(new[0], impl=impl),
    )


def _open_ref(ref: Any) -> Node:
    """State, as a module's buffer is: each evaluation gets a ref of its own to write to."""
    return Node({"value": ref[...]}, lambda new: _new_ref(*new), state=["value"])


def _new_ref(value: Any) -> Any:
    """Made outside the differentiation, like the caller's: one made inside would get a tangent."""
    from jax._src import core

    with nullcontext() if isinstance(value, core.Tracer) else core.eval_context():
        return jax.new_ref(value)


def _readable(entry: Any) -> Hashable:
    """`GetAttrKey("bias")` as "bias", `SequenceKey(0)` as 0."""
    names = (name for name in ("name", "key", "idx") if hasattr(entry, name))
    key: Hashable = getattr(entry, name) if (name := next(names, None)) else entry
    return key
