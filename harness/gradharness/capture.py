"""From a framework's live arrays and modules to leaves."""

from gradharness.backends.protocol import Backend
from gradharness.dtypes import is_inexact
from gradharness.leaves import Leaf
from gradharness.observe import fetch
from gradharness.trees import Flat


def capture(flat: Flat, backend: Backend) -> list[Leaf]:
    """A leaf for each array, to be placed on the device wherever the array is now."""
    leaves = []
    for path, array in zip(flat.paths, flat.arrays, strict=True):
        if "sparse" in str(getattr(array, "layout", "")):
            raise ValueError(f"{path} is sparse: pass it dense, and make it sparse inside f")
        fetched, state = fetch(backend, path, array), path in flat.state
        dtype = fetched.info.dtype
        grad = is_inexact(dtype) and not state
        layout = backend.layout_of(array)
        leaves.append(Leaf(path, fetched.value, dtype, layout=layout, grad=grad, state=state))
    return leaves


def unmarked(flat: Flat) -> list[str]:
    """The floating-point tensors with no `requires_grad`, if it was set on others beside them.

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
