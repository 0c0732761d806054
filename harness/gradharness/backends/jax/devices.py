"""The host, the accelerator, and which of the two an array is on."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradharness.backends.jax import _private, meshes, sim
from gradharness.backends.jax.cufft_race_workaround import await_blocking_copies
from gradharness.core.names import Device, Place
from gradharness.core.results import ArrayInfo
from gradharness.core.trees import Array

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY_CHOICES = (_PREALLOCATE, "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")

guarded: list[Device] = []  # the devices whose hooks are installed


@dataclass(frozen=True)
class DevicePair:
    """JAX's devices for the accelerator and the host. On "cpu" they are the same."""

    device: Device
    accelerator: Any
    host: Any

    def at(self, place: Place) -> Any:
        return self.host if place == "host" else self.accelerator

    def place_of(self, array: Array) -> Place | None:
        """Return where an array is, or None if it has no value, as under `jit`."""
        name = self.describe(array).device
        return None if name is None else "host" if name == "cpu" else "device"

    def describe(self, array: Array) -> ArrayInfo:
        shape, dtype, value = tuple(array.shape), _dtype_name(array.dtype), concrete(array)
        if not isinstance(value, jax.Array):
            return ArrayInfo(shape, dtype, None if value is None else "cpu")
        name = _device_name(value.sharding, self.device != "cpu")
        if name == "cpu" and self.device != "cpu" and self._is_simulated(value):
            name = "sim"
        return ArrayInfo(shape, dtype, name, _private.is_committed(value))

    def _is_simulated(self, array: Array) -> bool:
        if self.device == "sim" and meshes.stands_for_gpus(array.sharding, self.host):
            return True
        return sim.would_be_on_gpu(array)


_dtype_name: Callable[[Any], str] = functools.cache(str)


@functools.lru_cache(256)
def _device_name(sharding: Any, has_guards: bool) -> str:
    device = min(sharding.device_set, key=lambda device: device.id)
    if "host" in (sharding.memory_kind or ""):
        return "cpu"
    if has_guards and device == sim.device():  # A guard on "cuda" watches it too.
        return "sim"
    return "cpu" if device.platform == "cpu" else f"cuda:{device.id}"


def concrete(array: Array) -> Array | None:
    """Return the value inside the tracers of eager transformations, or None under `jit`."""
    while isinstance(array, jax.core.Tracer):
        # Looked up on the class, as a tracer forwards unknown names to its abstract value.
        if hasattr(type(array), "primal"):
            array = array.primal
        else:
            array = array.val if hasattr(type(array), "batch_dim") else None
    return array


def is_numpy(value: object) -> bool:
    """Return whether this is a NumPy array of numbers, which JAX accepts as a host array."""
    return isinstance(value, np.ndarray) and (
        jax.dtypes.issubdtype(value.dtype, np.number) or value.dtype == bool
    )


@functools.cache
def pair_for(device: Device) -> DevicePair:
    host = (devices_on("cpu") or sim.client_devices())[0]  # JAX_PLATFORMS may leave the CPU out.
    if device == "cuda":
        gpus = devices_on("cuda")
        for gpu in gpus:
            await_blocking_copies(gpu.local_hardware_id)
        return DevicePair(device, gpus[0], host)
    return DevicePair(device, sim.device() if device == "sim" else host, host)


def guarded_pair() -> DevicePair:
    """Return the pair by which hooks locate arrays. That of "sim" recognises a GPU too."""
    return pair_for("sim" if "sim" in guarded else "cuda" if guarded else "cpu")


def has_gpu() -> bool:
    return bool(devices_on("cuda"))


def devices_on(platform: str) -> list[Any]:
    _start_jax()
    try:
        return list(jax.local_devices(backend=platform))
    except RuntimeError:
        return []


@functools.cache
def _start_jax() -> None:
    """Start JAX without preallocation, which would leave other frameworks little GPU memory."""
    if any(name in os.environ for name in _MEMORY_CHOICES):
        return
    os.environ[_PREALLOCATE] = "false"
    try:
        jax.devices()
    finally:
        del os.environ[_PREALLOCATE]
