"""Tensors to and from plain data."""

import numpy as np
import torch

from gradharness.backends.torch import sim
from gradharness.backends.torch.sim.memory import on_device, on_host
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import ALIGNED, GAP, Leaf, View
from gradharness.core.names import Layout
from gradharness.core.results import ArrayInfo
from gradharness.core.trees import Array

_READABLE = {
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}


def describe(tensor: Array) -> ArrayInfo:
    """Takes anything with a tensor's `shape`, `dtype` and `device`."""
    device = "sim" if tensor.device.type == sim.DEVICE.type else str(tensor.device)
    return ArrayInfo(tuple(tensor.shape), _name(tensor.dtype), device)


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def layout_of(tensor: Array) -> Layout:
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return "contiguous"
    if any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        return "broadcast"
    if tensor.ndim >= 2 and tensor.mT.is_contiguous():
        return "transposed"
    if tensor.ndim >= 3 and tensor.movedim(1, -1).is_contiguous():
        return "channels_last"
    return "strided"


def view_of(tensor: Array) -> View:
    """The buffer is kept short, but the first element stays as badly aligned as it was."""
    offset = tensor.storage_offset()
    return View(min(offset, ALIGNED + offset % ALIGNED), tensor.is_conj())


def oddity(tensor: Array) -> str | None:
    kind = type(tensor)
    if unreadable := _unreadable(tensor):
        return unreadable
    if "sparse" in str(tensor.layout):
        return "sparse"
    has_slots = kind.__basicsize__ != torch.Tensor.__basicsize__
    if has_slots or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return f"a {kind.__name__}, which holds more than its values"
    return None


def _unreadable(tensor: Array) -> str | None:
    if tensor.is_nested:
        return "nested"
    return None if tensor.dtype in _READABLE else f"of dtype {_name(tensor.dtype)}"


def put(leaf: Leaf, device: object) -> Array:
    buffer, strides = leaf.memory()
    offset, conjugated = leaf.view.offset, leaf.view.conjugated
    if offset:
        buffer = np.concatenate([np.full(offset, GAP, buffer.dtype), buffer])
    memory = torch.from_numpy(buffer.conj() if conjugated else buffer)
    # To and from `sim` without its kernels, which would be a sixth of the cost of a fuzzed draw.
    simulated = device == sim.DEVICE
    memory = memory.to("cpu" if simulated else device, getattr(torch, leaf.dtype), copy=simulated)
    tensor = memory.as_strided(leaf.value.shape, strides, offset)
    tensor = on_device(tensor) if simulated else tensor
    # Detached, so that autograd takes it for a tensor of its own and not for a view.
    return (tensor.conj() if conjugated else tensor).detach()


def fetch(tensor: Array) -> HostArray:
    with torch._C.DisableTorchFunctionSubclass():
        if unreadable := _unreadable(tensor):
            raise Unsupported(
                f"a tensor that is {unreadable} cannot be compared: convert it before f returns it"
            )
        if tensor.device == sim.DEVICE:
            tensor = on_host(tensor)
        shared = tensor.is_cpu
        tensor = tensor.detach().cpu()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if tensor.dtype == torch.bfloat16:
            tensor = tensor.float()
        if tensor._is_zerotensor():  # Some derivatives are zeros with no memory behind them.
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
        return np.array(tensor.numpy(force=True), order="C", copy=shared or None)


def peek(tensor: Array) -> HostArray | None:
    try:
        return fetch(tensor)
    except RuntimeError:  # unreadable, or batched by `vmap`
        return None
