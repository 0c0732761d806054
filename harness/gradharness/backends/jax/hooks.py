"""Installing every hook on JAX's private interfaces, for as long as some device is watched."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import jax
from jax._src.array import ArrayImpl

from gradharness.backends.jax import indexing, native_rules
from gradharness.backends.jax.crossings import Crossings
from gradharness.backends.jax.devices import Sides, listing_the_default_device, watched
from gradharness.backends.jax.executions import Executions
from gradharness.backends.jax.marks import PERMIT
from gradharness.hooking.cpython import without_buffer_protocol
from gradharness.hooking.patching import SharedPatch
from gradharness.hooking.recorder import permit_scopes

# Part of the key of every cache in JAX. What was traced before a guard is traced again under it,
# and what is traced under a guard is never used outside one.
_GUARDED = jax.make_user_context(False)


@contextmanager
def hooks(sides: Sides) -> Iterator[None]:
    with ExitStack() as stack:
        watched.append(sides)
        stack.callback(watched.remove, sides)
        stack.enter_context(_HOOKS)
        if sides.device == "sim":
            # New arrays appear on the simulated device, as they would on a GPU.
            stack.enter_context(_in_every_thread(jax.default_device, sides.accelerator))
            stack.enter_context(listing_the_default_device)
        yield


def _patches() -> Iterator[AbstractContextManager[object]]:
    crossings = Crossings()
    yield from crossings.patches()
    yield from Executions(crossings).patches()
    yield from indexing.patches()
    yield native_rules.watching_rules
    yield without_buffer_protocol(ArrayImpl)
    yield _in_every_thread(_GUARDED, True)
    yield _permits_in_traces()


_HOOKS = SharedPatch(_patches)  # The simulated device and a GPU may be watched at once.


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
