"""The host, the accelerator, and which of the two an array is on."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import product
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from gradharness.backends.jax.copies import await_blocking_copies
from gradharness.core.names import Device, Place
from gradharness.core.once import once
from gradharness.core.results import ArrayInfo
from gradharness.core.trees import Array
from gradharness.hooking.patching import SharedPatch, patched

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY_CHOICES = (_PREALLOCATE, "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


@dataclass(frozen=True)
class Sides:
    """Both ends of a transfer. On the device "cpu" they are one and the same."""

    device: Device
    accelerator: Any
    host: Any
    # By id, the uncommitted arrays that were put on the host on purpose, while that was watched.
    _born_on_host: WeakValueDictionary[int, Array] = field(
        default_factory=WeakValueDictionary, compare=False
    )

    def at(self, place: Place) -> Any:
        return self.host if place == "host" else self.accelerator

    def place_of(self, array: Array) -> Place | None:
        """None for a value that is only being traced."""
        name = self.describe(array).device
        return None if name is None else "host" if name == "cpu" else "device"

    def describe(self, array: Array) -> ArrayInfo:
        shape, dtype, value = tuple(array.shape), _dtype_name(array.dtype), concrete(array)
        if not isinstance(value, jax.Array):
            return ArrayInfo(shape, dtype, None if value is None else "cpu")
        committed = value.committed if hasattr(value, "committed") else value._committed  # < 0.4.35
        return ArrayInfo(shape, dtype, self._name(value), committed)

    def note_births(self, arrays: Iterable[Any]) -> None:
        if self.device == "sim" and jax.config.jax_default_device in (self.host, "cpu"):
            self._born_on_host.update((id(a), a) for a in arrays if isinstance(a, jax.Array))

    def _name(self, value: Array) -> str:
        name = _device_name(value.sharding, self.device != "cpu")
        return "sim" if name == "cpu" and self.device != "cpu" and self._adopts(value) else name

    def _adopts(self, value: Array) -> bool:
        """An array made earlier with no device in mind would have been made on the GPU."""
        simulating = jax.config.jax_default_device == _simulated()
        return simulating and not value.committed and id(value) not in self._born_on_host


_dtype_name: Callable[[Any], str] = functools.cache(str)


@functools.lru_cache(256)
def _device_name(sharding: Any, guarded: bool) -> str:
    device = min(sharding.device_set, key=lambda device: device.id)
    if "host" in (sharding.memory_kind or ""):
        return "cpu"
    if guarded and device == _simulated():  # A guard on the GPU watches it too.
        return "sim"
    return "cpu" if device.platform == "cpu" else f"cuda:{device.id}"


def concrete(array: Array) -> Array | None:
    """The value under the tracers of eager transformations; None while it is being compiled."""
    while isinstance(array, jax.core.Tracer):
        # Looked up on the class, as a tracer forwards unknown names to its abstract value.
        if hasattr(type(array), "primal"):
            array = array.primal
        else:
            array = array.val if hasattr(type(array), "batch_dim") else None
    return array


def is_numpy(value: object) -> bool:
    """Whether this is a NumPy array of numbers, which JAX accepts as an array on the host."""
    return isinstance(value, np.ndarray) and (
        jax.dtypes.issubdtype(value.dtype, np.number) or value.dtype == bool
    )


@functools.cache
def sides_of(device: Device) -> Sides:
    host = next(iter(_devices("cpu")), None) or _private_cpus()[0]
    if device == "cuda":
        gpus = _devices("cuda")
        for gpu in gpus:
            await_blocking_copies(gpu.local_hardware_id)
        return Sides(device, gpus[0], host)
    return Sides(device, _simulated() if device == "sim" else host, host)


watched: list[Sides] = []  # those whose hooks are in place


def watched_sides() -> Sides:
    """How hooks see arrays. The simulated device's view takes in a GPU too."""
    devices = {sides.device for sides in watched}
    return sides_of("sim" if "sim" in devices else "cuda" if devices else "cpu")


def has_gpu() -> bool:
    return bool(_devices("cuda"))


def _devices(platform: str) -> list[Any]:
    _start_jax()
    try:
        return list(jax.local_devices(backend=platform))
    except RuntimeError:
        return []


@functools.cache
def _start_jax() -> None:
    """Left alone, JAX would take most of the GPU's memory from the other frameworks."""
    if any(name in os.environ for name in _MEMORY_CHOICES):
        return
    os.environ[_PREALLOCATE] = "false"
    try:
        jax.devices()
    finally:
        del os.environ[_PREALLOCATE]


def _listed(original: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def hook(*args: Any, **kwargs: Any) -> list[Any]:
        devices, default = original(*args, **kwargs), jax.config.jax_default_device
        asks_for_default = all(value is None for value in (*args, *kwargs.values()))
        simulating = default == _simulated() and len(devices) == 1
        return [default] if asks_for_default and simulating else devices

    return hook


def _listings() -> Iterator[AbstractContextManager[None]]:
    """`jax.devices()[0]` is how most code names the GPU; `pmap` and meshes ask the bridge."""
    from jax._src import xla_bridge

    for module, name in product((jax, xla_bridge), ("devices", "local_devices")):
        yield patched(module, name, _listed)


listing_the_default_device = SharedPatch(_listings)


def _simulated() -> Any:
    """The second, so that JAX's messages do not give it the host's number."""
    return _private_cpus()[1]


@once
def _private_cpus() -> list[Any]:
    """The devices of a CPU client of our own, which can be had however late JAX's were fixed."""
    from jax._src.lib import xla_client

    return list(xla_client.make_cpu_client(asynchronous=False, num_devices=2).devices())
