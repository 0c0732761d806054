"""Looking up backends. A framework is imported only by its own package, on first use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

from gradharness.backends.protocol import Backend
from gradharness.core.errors import Unavailable
from gradharness.core.names import BACKENDS, DEVICE_CHOICES, BackendName, DeviceChoice
from gradharness.core.once import once
from gradharness.core.trees import flatten

# Each package has `has_gpu()`, `create(device)` and `TREE_ADAPTER`, a `trees.TreeAdapter` that
# recognises only that framework's own arrays: only NumPy's recognises a NumPy array.
_PACKAGE_OF: dict[BackendName, str] = {
    "torch": "gradharness.backends.torch",
    "jax": "gradharness.backends.jax",
    "cupy": "gradharness.backends.cupy",
    "numpy": "gradharness.backends.numpy",  # last: its arrays also serve the others as host arrays
}

_active: ContextVar[Backend | None] = ContextVar("backend", default=None)
_created: list[Backend] = []


def get_backend(name: str, device: str = "auto") -> Backend:
    """Return the backend for this framework and device, or raise `Unavailable` with the reason."""
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: expected one of {', '.join(BACKENDS)}")
    if device not in DEVICE_CHOICES:
        raise ValueError(f"unknown device {device!r}: expected one of {', '.join(DEVICE_CHOICES)}")
    return _resolve(name, device)


@once
def _resolve(name: BackendName, device: DeviceChoice) -> Backend:
    if sys.modules.get(name) is None and find_spec(name) is None:
        raise Unavailable(f"{name} is not installed: install the extra gradharness[{name}]")
    package = import_module(_PACKAGE_OF[name])
    if device == "auto" or (name, device) == ("numpy", "cuda"):
        return _resolve(name, "cuda" if package.has_gpu() else "sim")
    if device == "cuda" and not package.has_gpu():
        raise Unavailable(f"{name} sees no CUDA GPU")
    _created.append(backend := cast(Backend, package.create(device)))
    return backend


def created(name: str) -> list[Backend]:
    """Return this framework's backends, one for each device that has been asked for so far."""
    return [backend for backend in _created if backend.name == name]


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Make this the active backend, whose device `to_device` and similar functions use."""
    token = _active.set(backend)
    try:
        yield
    finally:
        _active.reset(token)


def backend_named(name: str, device: str = "auto") -> Backend:
    """Like `get_backend`, but "auto" means the active backend's device, if there is one."""
    active = _active.get()
    if device == "auto" and active is not None:
        return active if active.name == name else get_backend(name, _device_in_use(active))
    return get_backend(name, device)


def _device_in_use(active: Backend) -> DeviceChoice:
    # NumPy simulates even beside a GPU, so its "sim" says nothing of the other frameworks.
    return "auto" if (active.name, active.device) == ("numpy", "sim") else active.device


def backend_for(tree: Any, device: str = "auto") -> Backend | None:
    """Return the backend whose arrays are in `tree`, or None if it holds no array."""
    active = _active.get()
    if device == "auto" and active is not None and flatten(tree, active).arrays:
        return active
    for name, package in _PACKAGE_OF.items():
        if sys.modules.get(name) and flatten(tree, import_module(package).TREE_ADAPTER).arrays:
            return backend_named(name, device)
    return None
