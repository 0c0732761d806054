"""Hooks for `host_read` and `transfer`: values that cross between the host and the device."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import jax
from jax._src import debugging, dispatch
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla
from jax._src.lax import lax

from gradharness.backends.jax.callers import jax_frames
from gradharness.backends.jax.calls import current_site, gave, gave_host_values, operation_name
from gradharness.backends.jax.devices import is_numpy, watched_sides
from gradharness.backends.jax.marks import Sighting
from gradharness.backends.jax.programs import CALLBACKS
from gradharness.core.names import GuardName
from gradharness.core.trees import Array
from gradharness.hooking.patching import patched
from gradharness.hooking.recorder import listeners, quiet

_DLPACK_CPU = 1


class _ThreadState(threading.local):
    depth = 0
    # JAX may cross several times in one call, which is one operation to the user.
    last: tuple[FrameType, Sighting] | None = None


class Crossings:
    def __init__(self) -> None:
        self._thread = _ThreadState()
        self._meant_for_host: WeakValueDictionary[int, Array] = WeakValueDictionary()

    def patches(self) -> Iterator[AbstractContextManager[None]]:
        yield patched(ArrayImpl, "_value", lambda value: property(self._read(value.fget)))
        yield patched(ArrayImpl, "copy_to_host_async", self._read)
        yield patched(ArrayImpl, "__dlpack__", self._exported)
        yield patched(dispatch, "_batched_device_put_impl", self._put)
        yield patched(pxla, "batched_device_put", self._assembled)
        yield patched(lax, "full_like", self._filled_like)
        for primitive in (debugging.debug_callback_p, debugging.debug_print_p):
            yield patched(primitive, "impl", functools.partial(self._printed, primitive.name))

    def on_device(self, array: Any) -> bool:
        return isinstance(array, jax.Array) and watched_sides().place_of(array) == "device"

    @contextmanager
    def as_one(self) -> Iterator[None]:
        """The caller tells what crosses inside. `quiet` would blind the driver audit as well."""
        self._thread.depth += 1
        try:
            yield
        finally:
            self._thread.depth -= 1

    def carried(self, arrays: Iterable[Any], *, to_device: bool) -> None:
        """Tell of the arrays that had to cross to be used on this side."""
        if self._thread.depth or not listeners():
            return
        for array in arrays:
            if not (isinstance(array, jax.Array) or is_numpy(array)) or not array.size:
                continue
            if self.on_device(array) == to_device or (to_device and not array.ndim):
                continue
            if not is_numpy(array):
                # What JAX makes for its own use starts on the default device, and follows the data.
                own = id(array) in self._meant_for_host or not (array.committed or gave(array))
                self._tell("transfer", note=own)
            elif gave_host_values():
                self._tell("transfer")

    def _read(self, original: Callable[[Array], Any]) -> Callable[[Array], Any]:
        def hook(array: Array) -> Any:
            value = original(array)
            if not self._thread.depth and listeners() and array.size and self.on_device(array):
                self._tell("host_read")
            return value

        return hook

    def _exported(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(array: Array, **options: Any) -> Any:
            with self.as_one():
                capsule = original(array, **options)
            # JAX itself, like any GPU library, would take the memory where it is.
            wanted = options.get("dl_device") or array.__dlpack_device__()
            if wanted[0] == _DLPACK_CPU and self.on_device(array) and not any(jax_frames()):
                Sighting("host_read", "from_dlpack(x)").tell()
            return capsule

        return hook

    def _printed(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*arrays: Array, **params: Any) -> Any:
            if any(map(self.on_device, arrays)):
                Sighting("host_read", CALLBACKS[name], current_site()).tell()
            with quiet():
                return original(*arrays, **params)

        return hook

    def _put(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*arrays: Any, **params: Any) -> Any:
            with self.as_one():
                copies = original(*arrays, **params)
            watched_sides().note_births(copies)
            for array, copy in zip(arrays, copies, strict=True):
                self.carried([array], to_device=self.on_device(copy))
            return copies

        return hook

    def _assembled(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(aval: Any, sharding: Any, shards: Any, *args: Any, **kwargs: Any) -> Any:
            with self.as_one():
                array = original(aval, sharding, shards, *args, **kwargs)
            self.carried(shards, to_device=self.on_device(array))
            return array

        return hook

    def _filled_like(self, original: Callable[..., Array]) -> Callable[..., Array]:
        """Under differentiation, `zeros_like` forgets that its argument is on the host."""

        def hook(x: Any, *args: Any, **kwargs: Any) -> Array:
            array = original(x, *args, **kwargs)
            if isinstance(x, jax.core.Tracer) and watched_sides().place_of(x) == "host":
                self._meant_for_host[id(array)] = array
            return array

        return hook

    def _tell(self, check: GuardName, *, note: bool = False) -> None:
        frames = list(jax_frames())
        site = current_site() if check == "transfer" else None
        sighting = Sighting(check, operation_name(frames, check), site, note)
        call = (frames[-1], sighting) if frames else None
        if call is None or call != self._thread.last:
            self._thread.last = call
            sighting.tell()
