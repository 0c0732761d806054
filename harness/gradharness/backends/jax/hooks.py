"""Installing every hook on JAX's private interfaces, for as long as some device is watched."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import jax
from jax._src.array import ArrayImpl

from gradharness.backends.jax import indexing, native_rules
from gradharness.backends.jax.buffers import without_buffer_protocol
from gradharness.backends.jax.crossings import Crossings
from gradharness.backends.jax.devices import Sides
from gradharness.backends.jax.marks import PERMIT
from gradharness.guards.recorder import permit_scopes

# Part of the key of every cache in JAX. What was traced before a guard is traced again under it,
# and what is traced under a guard is never used outside one.
_GUARDED = jax.make_user_context(False)

_lock = threading.RLock()
_watched: list[Sides] = []  # the simulated device and a GPU share one set of hooks
_installed = ExitStack()


@contextmanager
def hooks(sides: Sides) -> Iterator[None]:
    with _lock:
        if not _watched:
            _install()
        _watched.append(sides)
        _choose_default_device()
    try:
        yield
    finally:
        with _lock:
            _watched.remove(sides)
            if _watched:
                _choose_default_device()
            else:
                _installed.close()


def _install() -> None:
    with ExitStack() as stack:
        patches = chain(
            indexing.patches(), Crossings(_sides).patches(), native_rules.patches(_sides)
        )
        for patch in (*patches, without_buffer_protocol(ArrayImpl)):
            stack.enter_context(patch)
        _GUARDED.set_global(True)
        stack.callback(_GUARDED.set_global, False)
        permit_scopes.append(_permit)
        stack.callback(permit_scopes.remove, _permit)
        default = jax.default_device
        stack.callback(default.set_global, default.get_global())
        _installed.push(stack.pop_all())


def _choose_default_device() -> None:
    """New arrays appear on the simulated device, as they would on a GPU."""
    if _sides().device == "sim":
        jax.default_device.set_global(_sides().accelerator)


def _sides() -> Sides:
    return _watched[-1]


def _permit() -> Any:
    return jax.named_scope(PERMIT)
