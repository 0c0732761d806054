"""The hooks that report guard events and hand-written rules, and their installation."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import jax

from gradharness.backends.jax import sim
from gradharness.backends.jax.devices import DevicePair, guarded
from gradharness.backends.jax.hooks import executions, indexing, rules, transfers
from gradharness.backends.jax.hooks.event_primitive import PERMIT
from gradharness.hooking.patching import SharedPatch, required
from gradharness.hooking.recorder import permit_scopes

# Part of the key of every cache in JAX. What was traced before a guard is traced again under it,
# and what is traced under a guard is never used outside one.
GUARDED = jax.make_user_context(False)


@contextmanager
def installed(pair: DevicePair) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_added(guarded, pair.device))
        stack.enter_context(_HOOKS)
        stack.callback(transfers.forget_last_call)
        if pair.device == "sim":
            # New arrays appear on the simulated device, as they would on a GPU.
            stack.enter_context(_in_every_thread(jax.default_device, pair.accelerator))
            stack.enter_context(sim.listed_as_the_only_device)
        yield


def _patches() -> Iterator[AbstractContextManager[object]]:
    yield from (*transfers.patches(), *executions.patches(), *indexing.patches(), rules.hooks)
    yield _in_every_thread(GUARDED, True)
    yield _added(permit_scopes, functools.partial(jax.named_scope, PERMIT))


_HOOKS = SharedPatch(_patches)  # The simulated device and a GPU may be guarded at once.


@contextmanager
def _in_every_thread(setting: Any, value: object) -> Iterator[None]:
    before = required(setting, "get_global")()
    setting.set_global(value)
    try:
        yield
    finally:
        setting.set_global(before)


@contextmanager
def _added(items: list[Any], item: object) -> Iterator[None]:
    items.append(item)
    try:
        yield
    finally:
        items.remove(item)
