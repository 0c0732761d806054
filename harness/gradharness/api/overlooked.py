"""Numbers in a call's arguments that are no leaves, though their owner may well think so."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gradharness.core.trees import Dialect, child_path, open_node


def overlooked(tree: Any, dialect: Dialect) -> Iterator[str]:
    """The paths of Python floats, of NumPy's where they are foreign, and of sealed-in arrays."""
    seen: dict[int, object] = {}  # kept alive, so that their ids stay theirs

    def walk(value: Any, path: str, sealed: bool) -> Iterator[str]:
        if dialect.is_array(value) and not _holds_objects(value):
            if sealed:
                yield path
        elif _is_inexact(value):
            yield path
        elif id(value) not in seen and not callable(value):  # A module's floats are its settings.
            seen[id(value)] = value
            node = open_node(value, dialect)
            opened = node.children if node else {}
            for key, child in (opened or _sealed_children(value)).items():
                yield from walk(child, child_path(path, key), sealed or not opened)

    return walk(tree, "", False)


def _holds_objects(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _is_inexact(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "fc"
    return isinstance(value, float | complex)


def _sealed_children(value: Any) -> Mapping[Any, Any]:
    """Those of a container that cannot be built again around other arrays."""
    if _holds_objects(value):
        return dict(enumerate(value.flat))
    if isinstance(value, set | frozenset):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}
