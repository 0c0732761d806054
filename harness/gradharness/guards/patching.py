"""Replacing an attribute for a while, and leaving no trace of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Set `owner.name` to `wrap(original)`. An inherited attribute is inherited again after."""
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, wrap(getattr(owner, name, None)))
    try:
        yield
    finally:
        if own is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
