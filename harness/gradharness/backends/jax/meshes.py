"""Several devices: real ones if the process has enough, and otherwise simulated ones."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from gradharness.backends.jax import _private
from gradharness.core.leaves import Leaf
from gradharness.core.trees import Array
from gradharness.hooking.patching import SharedPatch


@dataclass(frozen=True)
class Spread:
    """The `sharding` of a leaf whose function runs on several devices."""

    named: Any = None  # a `NamedSharding`; None leaves the array uncommitted, to follow the mesh
    listed: tuple[Any, ...] = ()  # what `jax.devices()` gives, if not the usual
    current: Any = None  # the mesh to set around f

    def with_axes(self, ndim: int) -> Any:
        """Return the sharding for this many axes: `vmap` adds some in front."""
        spec = self.named.spec
        axes = *[None] * (ndim - len(spec)), *spec
        return self.named.update(spec=spec.update(partitions=axes))


_in_use: ContextVar[tuple[Spread, ...]] = ContextVar("in_use", default=())
# Part of the key of every cache in JAX, since a trace, or `pmap`, may have asked for the devices.
_LISTED: Any = jax.make_user_context(()) if _private.IS_SUPPORTED else None


@functools.cache
def simulated_devices(count: int) -> tuple[Any, ...]:
    """Return the devices of a new CPU client. JAX's own cannot gain any once it has started."""
    client = _private.xla_client.make_cpu_client(asynchronous=False, num_devices=count)
    return tuple(client.devices())


def stands_for_gpus(sharding: Any, host: Any) -> bool:
    """Return whether CPU devices simulate GPUs here: all but the host do, and it does in a mesh."""
    devices = sharding.device_set
    if sharding.memory_kind != next(iter(devices)).default_memory().kind:
        return False  # It was offloaded.
    return devices != {host} or (isinstance(sharding, NamedSharding) and is_in_use())


def spread_of(array: Array) -> Spread | None:
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    spec = sharding.spec
    padded = spec.update(partitions=(*spec, *[None] * (array.ndim - len(spec))))
    return Spread(sharding.update(spec=padded))


def spread_of_type(aval: Any) -> Spread | None:
    """Return the sharding that an explicitly sharded type demands, if its mesh is in use."""
    known = (spread.current or getattr(spread.named, "mesh", None) for spread in _in_use.get())
    for mesh in filter(None, known) if aval.sharding.mesh.explicit_axes else ():
        if mesh.abstract_mesh == aval.sharding.mesh:
            return Spread(NamedSharding(mesh, aval.sharding.spec))
    return None


def in_use() -> tuple[Spread, ...]:
    return _in_use.get()


def is_in_use() -> bool:
    """Return whether the function that is being evaluated may run on a mesh."""
    return bool(_in_use.get()) or not jax.sharding.get_abstract_mesh().empty


def devices_needed(message: str) -> int | None:
    """Return how many devices f wants for a mesh of its own, going by JAX's error."""
    if not _private.IS_SUPPORTED:
        return None
    if _private.MESH_ELSEWHERE.search(message):
        return len(jax.devices())
    if found := _private.TOO_FEW_DEVICES.search(message):
        return math.prod(int(size) for size in found[found.lastindex or 0].split(",") if size)
    return None


def replicated(mesh: Any) -> Any:
    return NamedSharding(mesh, PartitionSpec())


@contextmanager
def on_mesh(leaves: Sequence[Leaf]) -> Iterator[None]:
    """List the devices and set the mesh that these leaves are meant for."""
    spreads = tuple(leaf.sharding for leaf in leaves if isinstance(leaf.sharding, Spread))
    with ExitStack() as stack:
        stack.callback(_in_use.reset, _in_use.set(spreads))
        if listed := next((spread.listed for spread in spreads if spread.listed), ()):
            stack.enter_context(_listing)
            stack.enter_context(_LISTED(listed))
        if mesh := next((spread.current for spread in spreads if spread.current), None):
            stack.enter_context(jax.set_mesh(mesh))
        yield


def _listed(call: _private.Call, backend: Any) -> Any:
    listed = _LISTED.value
    return list(listed) if listed and backend in (None, listed[0].client) else call()


def _counted(call: _private.Call, backend: Any) -> Any:
    return len(_listed(lambda: range(call()), backend))


_listing = SharedPatch(
    lambda: [
        _private.hooked(module, name, hook, "backend")
        for module in (jax, _private.xla_bridge)
        for hook, names in [
            (_listed, ("devices", "local_devices")),
            (_counted, ("device_count", "local_device_count")),
        ]
        for name in names
    ]
)
