"""Putting arrays on the device or the host, in the same words on every backend."""

from typing import Any, TypeVar, cast

from gradharness.backends import backend_for, backend_named
from gradharness.core.names import Place
from gradharness.core.trees import flatten
from gradharness.hooking.recorder import report_sent_to_host

Tree = TypeVar("Tree")


def namespace(backend: str) -> Any:
    """Return the Array API namespace that a case sees as `xp`."""
    return backend_named(backend).xp


def accelerator(backend: str, device: str = "auto") -> Any:
    """Return the framework's handle on the GPU if there is one, else on the simulated device."""
    return backend_named(backend, device).accelerator


def device_of(x: Any) -> Any:
    """Return what `device=` takes to make an array beside `x`, also under JAX tracing."""
    backend = backend_for(x)
    if backend is None:
        raise TypeError(f"device_of needs an array, and a {type(x).__name__} holds none")
    return backend.device_of(flatten(x, backend).arrays[0])


def to_host(x: Tree) -> Tree:
    """Copy an array, or a container of them, to the host. The gradient goes back across."""
    report_sent_to_host()
    return _move(x, "host")


def to_device(x: Tree) -> Tree:
    """Copy an array, or a container of them, to the device. The gradient goes back across."""
    return _move(x, "device")


def _move(tree: Tree, place: Place) -> Tree:
    backend = backend_for(tree)
    if backend is None:
        return tree
    flat = flatten(tree, backend)
    return cast(Tree, flat.rebuild([backend.move(array, place) for array in flat.arrays]))
