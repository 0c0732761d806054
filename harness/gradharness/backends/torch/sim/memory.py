"""A simulated tensor and the host tensor behind it: two descriptions of the same memory.

The device storage points at a host storage's bytes, and keeps that alive as its attribute `host`.
"""

import functools
from typing import Any

import torch

from gradharness.core.trees import Array

DEVICE, _HOST = torch.device("lazy", 0), torch.device("cpu")

_C = torch._C
# These kernels touch only a tensor's description, so they work on any device.
_META_KEY, CPU_KEY = _C.DispatchKeySet(_C.DispatchKey.Meta), _C.DispatchKeySet(_C.DispatchKey.CPU)
_alias = torch.ops.aten.alias.default._handle.redispatch_boxed
_set = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed


def is_simulated(device: Any) -> bool:
    return str(device).partition(":")[0] == str(DEVICE.type)


def on_host(tensor: Array) -> Array:
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage()
    try:
        memory = storage.host
    except AttributeError:  # C++ has made a storage of its own around our pointer.
        memory = _C._construct_storage_from_data_pointer(
            storage.data_ptr(), _HOST, storage.nbytes()
        )
    host = _empty(tensor.dtype).new()
    return _with_flags(
        host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride()), tensor
    )


def on_device(host: Array, storage: Any = None) -> Array:
    """`storage` is the device storage over the same memory, if there is one already."""
    tensor = _alias(_META_KEY, _blank(host.dtype, torch.is_inference_mode_enabled()))
    point(tensor, host, storage)
    return _with_flags(tensor, host)


def point(tensor: Array, host: Array, storage: Any = None) -> None:
    """Make a device tensor describe what a host tensor does."""
    memory = host.untyped_storage()
    if storage is None or storage.nbytes() != memory.nbytes():
        storage = storage_over(memory)
    _set(CPU_KEY, tensor, storage, host.storage_offset(), host.shape, host.stride())


def storage_over(memory: Any) -> Any:
    storage = _C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host = memory
    return storage


def _with_flags(tensor: Array, like: Array) -> Array:
    if like.is_conj():
        _C._set_conj(tensor, True)
    if like.is_neg():
        _C._set_neg(tensor, True)
    return tensor


class _Blank(torch.Tensor):  # type: ignore[misc]
    """The one way to a tensor on a device with no allocator. An alias of it is a plain tensor."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_: object) -> Any:
        return NotImplemented


@functools.cache
def _blank(dtype: Any, inference: bool) -> Array:
    with torch.inference_mode(inference):
        return torch.Tensor._make_wrapper_subclass(_Blank, (0,), dtype=dtype, device=DEVICE)


@functools.cache
def _empty(dtype: Any) -> Array:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device="cpu")
