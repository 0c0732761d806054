"""Installing every hook on JAX's private interfaces, for as long as some device is watched."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import jax
from jax._src.array import ArrayImpl

from gradharness.backends.jax import indexing, native_rules
from gradharness.backends.jax.buffers import without_buffer_protocol
from gradharness.backends.jax.crossings import Crossings
from gradharness.backends.jax.devices import Sides, listing_the_default_device, sides_of
from gradharness.backends.jax.executions import Executions
from gradharness.backends.jax.marks import PERMIT
from gradharness.backends.jax.sharing import Shared
from gradharness.guards.recorder import permit_scopes

# Part of the key of every cache in JAX. What was traced before a guard is traced again under it,
# and what is traced under a guard is never used outside one.
_GUARDED = jax.make_user_context(False)

_watched: list[Sides] = []


@contextmanager
def hooks(sides: Sides) -> Iterator[None]:
    with ExitStack() as stack:
        _watched.append(sides)
        stack.callback(_watched.remove, sides)
        stack.enter_context(_HOOKS)
        if sides.device == "sim":
            # New arrays appear on the simulated device, as they would on a GPU.
            stack.enter_context(_in_every_thread(jax.default_device, sides.accelerator))
            stack.enter_context(listing_the_default_device)
        yield


def _patches() -> Iterator[AbstractContextManager[object]]:
    crossings = Crossings(_sides)
    yield from crossings.patches()
    yield from Executions(crossings).patches()
    yield from indexing.patches()
    yield from native_rules.patches(_sides)
    yield without_buffer_protocol(ArrayImpl)
    yield _in_every_thread(_GUARDED, True)
    yield _permits_in_traces()


_HOOKS = Shared(_patches)  # The simulated device and a GPU may be watched at once.


def _sides() -> Sides:
    """The simulated device's view takes in a GPU too. A hook may outlive its guard."""
    devices = {sides.device for sides in _watched}
    return sides_of("cuda" if devices == {"cuda"} else "sim")


@contextmanager
def _in_every_thread(setting: Any, value: object) -> Iterator[None]:
    before = setting.get_global()
    setting.set_global(value)
    try:
        yield
    finally:
        setting.set_global(before)


@contextmanager
def _permits_in_traces() -> Iterator[None]:
    scope = functools.partial(jax.named_scope, PERMIT)
    permit_scopes.append(scope)
    try:
        yield
    finally:
        permit_scopes.remove(scope)
