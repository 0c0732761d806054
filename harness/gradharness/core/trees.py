"""Flattening nested containers to their arrays, and rebuilding them with other arrays.

optree knows the standard containers and each backend knows its own. Any other object is opened by
attribute, so that a struct never passes merely because its arrays went unchecked.
"""

import contextlib
import copy
import copyreg
import enum
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
import optree

Array: TypeAlias = Any  # of any backend

_OPAQUE = (
    *(str, bytes, int, float, complex, type, enum.Enum, np.ndarray, np.generic, np.dtype),
    *(types.NoneType, types.ModuleType, types.FunctionType, types.MethodType),
)


@dataclass(frozen=True, eq=False)
class Node:
    """One level of a container."""

    children: dict[Hashable, Any]
    rebuild: Callable[[Sequence[Any]], Any]  # from new children, in the same order
    state: Collection[Hashable] = ()  # keys that are not differentiated, and that f may update
    is_module: bool = False  # It may store state on itself, so every run needs its own copy.
    always_rebuilt: bool = False  # even with no array inside, as JAX does with its pytrees


class TreeAdapter(Protocol):
    """Recognises a framework's arrays, and opens its own kinds of container."""

    def is_array(self, value: object) -> bool: ...

    def open(self, value: object) -> Node | None: ...


@dataclass(frozen=True)
class Flat:
    """The arrays in a container, in a fixed order."""

    paths: list[str]
    arrays: list[Array]
    state: set[str]  # the paths that their container marks as state
    _build: Callable[[Iterator[Array]], Any] = field(repr=False)
    modules: Sequence[Node] = ()

    def rebuild(self, arrays: Sequence[Array]) -> Any:
        return self._build(iter(arrays))


_reused: ContextVar[dict[Node, Any] | None] = ContextVar("reused", default=None)
_built: ContextVar[set[Node] | None] = ContextVar("built", default=None)


@contextlib.contextmanager
def reusing_modules(built: dict[Node, Any] | None = None) -> Iterator[Collection[Node]]:
    """Rebuild each module only once inside the block. Yield the modules rebuilt so far."""
    built = {} if built is None else built
    token = _reused.set(built)
    try:
        yield built
    finally:
        _reused.reset(token)


@contextlib.contextmanager
def modules_built() -> Iterator[Collection[Node]]:
    """Yield the modules that are rebuilt inside the block."""
    token = _built.set(built := set[Node]())
    try:
        yield built
    finally:
        _built.reset(token)


def _rebuilt(node: Node, children: Sequence[Any]) -> Any:
    if node.is_module and (seen := _built.get()) is not None:
        seen.add(node)
    if not node.is_module or (built := _reused.get()) is None:
        return node.rebuild(children)
    if node not in built:
        built[node] = node.rebuild(children)
    return built[node]


def flatten(tree: Any, adapter: TreeAdapter, path: str = "") -> Flat:
    """Return the arrays in `tree` with their paths, each of which starts with `path`."""
    arrays: dict[str, Array] = {}
    state: set[str] = set()
    modules: list[Node] = []
    # Objects being walked or known to hold no array. They are kept alive, so no id is reused.
    skipped: dict[int, object] = {}

    def walk(value: Any, path: str, is_state: bool) -> Callable[[Iterator[Array]], Any]:
        if adapter.is_array(value):
            while path in arrays:  # as with the key "a.b" beside the key "a" that holds "b"
                path += "'"
            arrays[path] = value
            if is_state:
                state.add(path)
            return next
        node = None if id(value) in skipped else open_node(value, adapter)
        if node is not None:
            skipped[id(value)], before = value, len(arrays) + len(modules)
            modules.extend([node] if node.is_module else [])
            builders = [
                walk(child, child_path(path, key), is_state or key in node.state)
                for key, child in node.children.items()
            ]
            if len(arrays) + len(modules) > before or node.always_rebuilt:
                del skipped[id(value)]
                return lambda new: _rebuilt(node, [build(new) for build in builders])
        return lambda _: value

    build = walk(tree, path, False)
    return Flat(list(arrays), list(arrays.values()), state, build, modules)


def child_path(path: str, key: Hashable) -> str:
    if isinstance(key, str):
        return f"{path}.{key}" if path else key
    return f"{path}[{key!r}]"


def open_node(value: Any, adapter: TreeAdapter) -> Node | None:
    """Return a container's children, or None for anything that cannot hold an array."""
    if isinstance(value, _OPAQUE):
        return None
    if not optree.tree_is_leaf(value):
        return _open_standard(value)
    if (node := adapter.open(value)) is not None:
        return node
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return _open_copy(value, dict(items), type(value).__setitem__)
    if isinstance(value, tuple):
        return Node(dict(enumerate(value)), lambda new: tuple.__new__(type(value), new))
    return _open_copy(value, attributes(value), object.__setattr__)


def _open_standard(value: Any) -> Node:
    level = optree.tree_flatten_one_level(value)
    keys = getattr(value, "_fields", None) or getattr(value, "__match_args__", level.entries)
    return Node(
        dict(zip(keys, level.children, strict=True)),
        lambda new: level.unflatten_func(level.metadata, new),
    )


def _open_copy(value: Any, children: dict[Any, Any], assign: Callable[..., None]) -> Node:
    def rebuild(new: Sequence[Any]) -> Any:
        duplicate = copy.copy(value)
        for key, child in zip(children, new, strict=True):
            assign(duplicate, key, child)
        return duplicate

    return Node(children, rebuild)


def attributes(value: object) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found
