"""Turning a framework's live arrays into leaves."""

from gradharness.backends.protocol import Backend
from gradharness.core.dtypes import is_inexact
from gradharness.core.leaves import Leaf
from gradharness.core.trees import Array, Flat
from gradharness.run.observe import fetch


def capture(flat: Flat, backend: Backend) -> list[Leaf]:
    """Return a leaf for each array, to be placed on the device wherever the array is now."""
    pairs = zip(flat.paths, flat.arrays, strict=True)
    return [_leaf(backend, path, array, state=path in flat.state) for path, array in pairs]


def _leaf(backend: Backend, path: str, array: Array, *, state: bool) -> Leaf:
    if reason := backend.unsupported_reason(array):
        raise ValueError(f"{path} is {reason}: pass a plain dense array, and convert it inside f")
    fetched = fetch(backend, path, array)
    dtype = fetched.info.dtype
    return Leaf(
        path,
        fetched.value,
        dtype,
        layout=backend.layout_of(array),
        grad=is_inexact(dtype) and not state and not backend.is_frozen(array),
        state=state,
        view=backend.view_of(array),
        sharding=fetched.sharding,
    )


def lacking_requires_grad(flat: Flat) -> list[str]:
    """Return the floating-point tensors with no `requires_grad`, if others beside them have it.

    A module's parameters have it by default, so theirs says nothing of what the caller wants.
    """
    tensors = {
        path: array.requires_grad
        for path, array in zip(flat.paths, flat.arrays, strict=True)
        if hasattr(array, "requires_grad")
        and path not in flat.state
        and is_inexact(str(array.dtype).rpartition(".")[2])
        and not any(kind.__name__ == "Parameter" for kind in type(array).__mro__)
    }
    return [path for path, marked in tensors.items() if not marked and any(tensors.values())]
