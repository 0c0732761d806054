"""A simulated tensor and the host tensor behind it: two views of the same memory.

A `lazy` storage points at a host storage's bytes, and keeps that alive as its attribute `host`.
For `cuda` the same is done in C++.
"""

import functools
from typing import Any

import torch

from gradharness.backends.torch import _private
from gradharness.core.trees import Array

LAZY, HOST = torch.device("lazy", 0), torch.device("cpu")
simulated_types = {LAZY.type}
# Their CPU kernels only change metadata or call other operators, and so serve any device.
PORTABLE = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
    "is_set_to",
)

_META_KEY = _private.DispatchKeySet(_private.DispatchKey.Meta)
CPU_KEY = _private.DispatchKeySet(_private.DispatchKey.CPU)
# These kernels touch only a tensor's metadata, so they work on any device.
_alias = _private.redispatcher_of(_private.operator("alias"))
_set = _private.redispatcher_of(_private.operator("set_.source_Storage_storage_offset"))


def is_simulated(device: Any) -> bool:
    return str(device).partition(":")[0] in simulated_types


def on_host(tensor: Array) -> Array:
    """Return a host tensor over the memory of a simulated one."""
    if _private.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage()
    try:
        memory = storage.host
    except AttributeError:  # C++ has made this storage.
        memory = _private.storage_from_pointer(storage.data_ptr(), HOST, storage.nbytes())
        memory.owner = storage
    host = _empty(tensor.dtype).new()
    host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _with_flags(host, tensor)


def on_device(host: Array, storage: Any = None) -> Array:
    """Return a `lazy` tensor over a host tensor's memory, reusing `storage` if it is given."""
    tensor = _alias(_META_KEY, _blank(host.dtype, torch.is_inference_mode_enabled()))
    point_at(tensor, host, storage)
    return _with_flags(tensor, host)


def point_at(tensor: Array, host: Array, storage: Any = None) -> None:
    """Give a simulated tensor the memory, shape and strides of a host tensor."""
    memory = host.untyped_storage()
    if storage is None or storage.nbytes() != memory.nbytes():
        storage = _private.storage_from_pointer(memory.data_ptr(), LAZY, memory.nbytes())
        storage.host = memory
    _set(CPU_KEY, tensor, storage, host.storage_offset(), host.shape, host.stride())


def _with_flags(tensor: Array, like: Array) -> Array:
    if like.is_conj():
        _private.set_conj(tensor, True)
    if like.is_neg():
        _private.set_neg(tensor, True)
    return tensor


class _Blank(torch.Tensor):  # type: ignore[misc]
    """The only kind of tensor that a device with no allocator can make. Its aliases are plain."""

    __torch_function__ = _private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, *_: object) -> Any:
        return NotImplemented


@functools.cache
def _blank(dtype: Any, inference: bool) -> Array:
    with torch.inference_mode(inference):
        return _private.make_wrapper_subclass(_Blank, (0,), dtype=dtype, device=LAZY)


@functools.cache
def _empty(dtype: Any) -> Array:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device="cpu")
