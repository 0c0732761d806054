"""Hooks for `host_read` and `transfer`: values that cross between the host and the device."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

import jax
from jax._src import debugging, dispatch, pjit, source_info_util
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla

from gradharness.backends.jax.callers import jax_frames, site_of
from gradharness.backends.jax.calls import gave, gave_host_values, operation_name
from gradharness.backends.jax.devices import Sides, is_numpy
from gradharness.backends.jax.marks import RuleReport, Sighting, mark_p
from gradharness.backends.jax.programs import CALLBACKS, news_in
from gradharness.guards.patching import patched
from gradharness.guards.recorder import listeners, quiet
from gradharness.names import GuardName
from gradharness.sites import Site
from gradharness.trees import Array

_DLPACK_CPU = 1


class _LastCall(threading.local):
    """JAX may cross several times in one call, which is one operation to the user."""

    key: tuple[FrameType, Sighting] | None = None
    depth = 0

    @contextmanager
    def as_one(self) -> Iterator[None]:
        """Not `quiet`, which would also blind the driver audit to what a program copies."""
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1


class Crossings:
    def __init__(self, sides: Callable[[], Sides]) -> None:
        self._sides = sides
        self._last = _LastCall()
        self._news: weakref.WeakKeyDictionary[Any, list[Sighting | RuleReport]]
        self._news = weakref.WeakKeyDictionary()

    def patches(self) -> Iterator[AbstractContextManager[None]]:
        yield patched(ArrayImpl, "_value", lambda value: property(self._read(value.fget)))
        yield patched(ArrayImpl, "__dlpack__", self._exported)
        yield patched(dispatch, "_batched_device_put_impl", self._put)
        yield patched(pxla, "batched_device_put", self._assembled)
        yield patched(mark_p, "impl", lambda _: self._marked)
        for primitive in (debugging.debug_callback_p, debugging.debug_print_p):
            yield patched(primitive, "impl", functools.partial(self._printed, primitive.name))
        yield patched(pjit, "_pjit_call_impl_python", self._executed)
        # Compiling reads the arrays that a function closes over, and the results of trial kernels.
        yield patched(pxla, "lower_sharding_computation", quiet())
        yield patched(pxla.MeshComputation, "compile", quiet())
        # Without this, C++ would remember each program and run it again unseen.
        yield patched(pjit, "_get_fastpath_data", lambda _: lambda *_args, **_kwargs: None)

    def _on_device(self, array: Any) -> bool:
        return isinstance(array, jax.Array) and self._sides().place_of(array) == "device"

    def _read(self, original: Callable[[Array], Any]) -> Callable[[Array], Any]:
        def hook(array: Array) -> Any:
            value = original(array)
            if array.size and self._on_device(array):
                self._tell("host_read")
            return value

        return hook

    def _exported(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(array: Array, **options: Any) -> Any:
            with quiet():
                capsule = original(array, **options)
            # Another GPU library takes the memory where it is; the host's libraries need a copy.
            wanted = options.get("dl_device") or array.__dlpack_device__()
            if wanted[0] == _DLPACK_CPU and self._on_device(array):
                Sighting("host_read", "from_dlpack(x)").tell()
            return capsule

        return hook

    def _marked(self, array: Array, *, news: Sighting | RuleReport) -> Array:
        if isinstance(news, RuleReport) or self._on_device(array):
            news.tell()
        return array

    def _printed(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*arrays: Array, **params: Any) -> Any:
            if any(map(self._on_device, arrays)):
                Sighting("host_read", CALLBACKS[name], _current_site()).tell()
            with quiet():
                return original(*arrays, **params)

        return hook

    def _put(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*arrays: Any, **params: Any) -> Any:
            with self._last.as_one():
                copies = original(*arrays, **params)
            self._sides().note_births(copies)
            if listeners():
                for array, copy in zip(arrays, copies, strict=True):
                    self._carried([array], self._on_device(copy))
            return copies

        return hook

    def _assembled(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(aval: Any, sharding: Any, shards: Any, *args: Any, **kwargs: Any) -> Any:
            with self._last.as_one():
                array = original(aval, sharding, shards, *args, **kwargs)
            self._carried(shards, self._on_device(array))
            return array

        return hook

    def _executed(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*arrays: Any, jaxpr: Any, **params: Any) -> Any:
            with self._last.as_one():
                returned = original(*arrays, jaxpr=jaxpr, **params)
            self._sides().note_births(returned[0])
            if listeners():
                self._ran(jaxpr, arrays, returned[0], returned[1])
            return returned

        return hook

    def _ran(self, jaxpr: Any, arrays: Sequence[Any], results: Sequence[Any], program: Any) -> None:
        witnesses = [a for a in results if isinstance(a, jax.Array)] or [
            a for a in arrays if isinstance(a, jax.Array)
        ]
        on_device = not witnesses or any(map(self._on_device, witnesses))
        used = [a for index, a in enumerate(arrays) if index in program._kept_var_idx]
        self._carried(used, on_device)
        if jaxpr not in self._news:
            self._news[jaxpr] = list(news_in(jaxpr))
        for news in self._news[jaxpr]:
            if isinstance(news, RuleReport):
                news.tell()
            elif on_device:
                replace(news, site=news.site or _current_site()).tell()

    def _carried(self, arrays: Sequence[Any], to_device: bool) -> None:
        """Tell of the arrays that had to cross to be used on this side."""
        for array in arrays:
            if not (isinstance(array, jax.Array) or is_numpy(array)) or not array.size:
                continue
            if self._on_device(array) == to_device or (to_device and not array.ndim):
                continue
            if is_numpy(array):
                if gave_host_values():
                    self._tell("transfer")
            else:
                # What JAX makes for its own use starts on the default device and follows the data.
                own = not array.committed and not gave(array)
                self._tell("transfer", note=own)

    def _tell(self, check: GuardName, *, note: bool = False) -> None:
        if self._last.depth or not listeners():
            return
        frames = list(jax_frames())
        site = _current_site() if check == "transfer" else None
        sighting = Sighting(check, operation_name(frames, check), site, note)
        key = (frames[-1], sighting) if frames else None
        if key is None or key != self._last.key:
            self._last.key = key
            sighting.tell()


def _current_site() -> Site | None:
    """In a backward pass, this is the line of the forward operation."""
    return site_of(source_info_util.current().traceback)
