"""Hooks for `host_read` and `transfer`: values that are copied between host and device."""

import functools
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import jax

from gradharness.backends.jax import _private, sim, stack_frames
from gradharness.backends.jax._private import Call, hooked, wrapped
from gradharness.backends.jax.devices import guarded_pair, is_numpy
from gradharness.backends.jax.hooks.event_primitive import CALLBACKS, PendingEvent
from gradharness.backends.jax.stack_frames import current_site, jax_frames
from gradharness.core.names import GuardName
from gradharness.core.trees import Array
from gradharness.hooking.cpython import without_buffer_protocol
from gradharness.hooking.patching import patched
from gradharness.hooking.recorder import listeners, quiet

_DLPACK_CPU = 1


class _ThreadState(threading.local):
    muted = 0
    # JAX may copy several times in one call, which is one operation to the user.
    last_call: tuple[FrameType, PendingEvent] | None = None


_thread = _ThreadState()
_meant_for_host: WeakValueDictionary[int, Array] = WeakValueDictionary()  # by id


def patches() -> Iterator[AbstractContextManager[None]]:
    array = _private.ArrayImpl
    # NumPy would read a simulated array through its buffer, unseen. A GPU's array has none.
    yield without_buffer_protocol(array)
    yield patched(array, "_value", lambda value: property(wrapped(value.fget, _read, "self")))
    yield hooked(array, "copy_to_host_async", _read, "self")
    yield hooked(array, "__dlpack__", _exported, "self", "dl_device")
    yield hooked(_private.dispatch, "_batched_device_put_impl", _put, "xs")
    yield hooked(_private.pxla, "batched_device_put", _assembled, "xs")
    yield hooked(_private.lax, "full_like", _filled_like, "x")
    for primitive in (_private.debug_callback_p, _private.debug_print_p):
        yield hooked(primitive, "impl", functools.partial(_debugged, primitive.name), "args")


def on_device(array: Any) -> bool:
    return isinstance(array, jax.Array) and guarded_pair().place_of(array) == "device"


def muted(call: Call) -> Any:
    """Make a call with these hooks off. Unlike `quiet`, this leaves the driver audit on."""
    _thread.muted += 1
    try:
        return call()
    finally:
        _thread.muted -= 1


def record_transfers(arrays: Iterable[Any], *, to_device: bool) -> None:
    """Record the arrays that had to be copied to be used on the device, or on the host."""
    if _thread.muted or not listeners():
        return
    for array in arrays:
        if not (isinstance(array, jax.Array) or is_numpy(array)) or not array.size:
            continue
        if on_device(array) == to_device or (to_device and not array.ndim):
            continue
        if not is_numpy(array):
            # What JAX makes for its own use starts on the default device, and follows the data.
            users = array.committed or any(a is array for a in stack_frames.user_arguments())
            _record("transfer", note=id(array) in _meant_for_host or not users)
        elif stack_frames.user_passed_host_values():
            # A residual was either copied in the forward pass too, or is a compiled constant.
            _record("transfer", note=stack_frames.called_by_backward_pass())


def forget_last_call() -> None:
    """Release the frame of the last event, which keeps the caller's arrays alive."""
    _thread.last_call = None


def _record(check: GuardName, *, note: bool = False) -> None:
    frames = list(jax_frames())
    site = current_site() if check == "transfer" else None
    event = PendingEvent(check, stack_frames.operation_name(frames, check), site, note)
    call = (frames[-1], event) if frames else None
    if call is None or call != _thread.last_call:
        _thread.last_call = call
        event.record()


def _read(call: Call, array: Array) -> Any:
    value = call()
    if not _thread.muted and listeners() and array.size and on_device(array):
        _record("host_read")
    return value


def _exported(call: Call, array: Array, dl_device: Any) -> Any:
    capsule = muted(call)
    # If JAX is the importer it takes the memory where it is, as any GPU library would.
    to_host = (dl_device or array.__dlpack_device__())[0] == _DLPACK_CPU
    if to_host and on_device(array) and not any(jax_frames()):
        PendingEvent("host_read", "from_dlpack(x)").record()
    return capsule


def _debugged(name: str, call: Call, arrays: Iterable[Array]) -> Any:
    if any(map(on_device, arrays)):
        PendingEvent("host_read", CALLBACKS[name], current_site()).record()
    with quiet():
        return call()


def _put(call: Call, arrays: Iterable[Any]) -> Any:
    copies = muted(call)
    sim.note_new_arrays(copies, guarded_pair().host)
    for array, copy in zip(arrays, copies, strict=True):
        record_transfers([array], to_device=on_device(copy))
    return copies


def _assembled(call: Call, shards: Iterable[Any]) -> Array:
    array = muted(call)
    record_transfers(shards, to_device=on_device(array))
    return array


def _filled_like(call: Call, x: Any) -> Array:
    """Note `zeros_like` of a host array, which under differentiation lands on the device."""
    array = call()
    if isinstance(x, jax.core.Tracer) and guarded_pair().place_of(x) == "host":
        _meant_for_host[id(array)] = array
    return array
