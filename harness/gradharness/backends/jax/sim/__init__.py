"""The simulated GPU: a device of a second CPU client, which can be made after JAX has started."""

import functools
import sys
from collections.abc import Callable, Iterable
from traceback import walk_stack
from typing import Any
from weakref import WeakValueDictionary

import jax

from gradharness.backends.jax import _private
from gradharness.core.once import once
from gradharness.core.source_lines import is_users
from gradharness.core.trees import Array
from gradharness.hooking.patching import SharedPatch, patched

_HOOKS = _private.__name__
_GPU_NAMES = ("cuda", "gpu")
_made_on_host: WeakValueDictionary[int, Array] = WeakValueDictionary()  # by id


@once
def client_devices() -> list[Any]:
    return list(_private.xla_client.make_cpu_client(asynchronous=False, num_devices=2).devices())


def device() -> Any:
    """Return the client's second device, so that JAX's messages can tell it from the host."""
    return client_devices()[1]


def note_new_arrays(arrays: Iterable[Any], host: Any) -> None:
    """Remember arrays made under `jax.default_device(host)`, which JAX leaves uncommitted."""
    if jax.config.jax_default_device in (host, "cpu"):
        _made_on_host.update((id(a), a) for a in arrays if isinstance(a, jax.Array))


def would_be_on_gpu(array: Array) -> bool:
    """Return whether a host array counts as simulated, as one made with no device named does."""
    simulating = jax.config.jax_default_device == device()
    return simulating and not array.committed and id(array) not in _made_on_host


def _is_asked_by_user() -> bool:
    """Return whether the user's code called the hook, while the simulated device is the default."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(2)))
    caller = next((name for name in modules if not name.startswith(_HOOKS)), None)
    return jax.config.jax_default_device == device() and is_users(caller)


def _listed(call: _private.Call, backend: Any) -> Any:
    if backend in _GPU_NAMES and _is_asked_by_user():
        return [device()]
    devices = call()
    simulating = backend is None and len(devices) == 1 and jax.config.jax_default_device == device()
    return [device()] if simulating else devices


def _default_backend(call: _private.Call) -> Any:
    return "gpu" if _is_asked_by_user() else call()


def _platform(original: Any) -> property:
    def get(self: Any) -> Any:
        return "gpu" if self == device() and _is_asked_by_user() else original.__get__(self)

    return property(get)


def _branch_for_cuda(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def run(*args: Any, **branches: Any) -> Any:
        chosen = next(filter(None, map(branches.get, (*_GPU_NAMES, "default"))), None)
        return chosen(*args) if chosen and _is_asked_by_user() else original(*args, **branches)

    return run


# `jax.devices()[0]` is how most code names the GPU. `pmap` and meshes ask `xla_bridge` instead.
# Only the user's code is told that it is a GPU: JAX itself must go on compiling for the CPU.
listed_as_the_only_device = SharedPatch(
    lambda: [
        *(
            _private.hooked(module, name, _listed, "backend")
            for module in (jax, _private.xla_bridge)
            for name in ("devices", "local_devices")
        ),
        _private.hooked(jax, "default_backend", _default_backend),
        patched(jax.Device, "platform", _platform),
        patched(jax.lax, "platform_dependent", _branch_for_cuda),
    ]
)
