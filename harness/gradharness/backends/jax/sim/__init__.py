"""The simulated GPU: a device of a second CPU client, which can be made after JAX has started."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import jax

from gradharness.backends.jax import _private
from gradharness.core.once import once
from gradharness.core.trees import Array
from gradharness.hooking.patching import SharedPatch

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


def _listed(call: _private.Call, backend: Any) -> Any:
    devices = call()
    simulating = backend is None and len(devices) == 1 and jax.config.jax_default_device == device()
    return [device()] if simulating else devices


# `jax.devices()[0]` is how most code names the GPU. `pmap` and meshes ask `xla_bridge` instead.
listed_as_the_only_device = SharedPatch(
    lambda: [
        _private.hooked(module, name, _listed, "backend")
        for module in (jax, _private.xla_bridge)
        for name in ("devices", "local_devices")
    ]
)
