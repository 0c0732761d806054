"""Converting between tensors and NumPy data, and describing tensors."""

from typing import get_args

import numpy as np
import torch

from gradharness.backends.torch import _private, sim
from gradharness.backends.torch.sim.memory import LAZY, on_device
from gradharness.backends.torch.tensor_array import TensorArray, copy_of, unobserved
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import ALIGNED, GAP, Leaf, View, nearest_layout
from gradharness.core.names import DType, Layout
from gradharness.core.results import ArrayInfo
from gradharness.core.trees import Array

_READABLE = {*get_args(DType), "int8", "int16", "uint8", "uint16", "uint32", "uint64"}


def describe(array: Array) -> ArrayInfo:
    """Describe a tensor, or anything with a tensor's `shape`, `dtype` and `device`."""
    device = str(array.device)
    if sim.is_simulated(device):
        device = f"sim:{index}" if (index := array.device.index) else "sim"
    return ArrayInfo(tuple(array.shape), _name(array.dtype), device)


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def layout_of(array: Array) -> Layout:
    if array.layout != torch.strided or array.is_contiguous():
        return "contiguous"
    return nearest_layout(array.shape, array.stride())


def view_of(array: Array) -> View:
    """Return the conjugate bit, and a short storage offset with the same misalignment."""
    offset = array.storage_offset()
    return View(min(offset, ALIGNED + offset % ALIGNED), array.is_conj())


def unsupported_reason(array: Array) -> str | None:
    kind = type(array)
    if unreadable := _unreadable(array):
        return unreadable
    if "sparse" in str(array.layout):
        return "sparse"
    has_slots = kind.__basicsize__ != torch.Tensor.__basicsize__
    if has_slots or _private.dispatch_keys(array).has(_private.DispatchKey.Python):
        return f"a {kind.__name__}, which holds more than its values"
    return None


def _unreadable(array: Array) -> str | None:
    if array.is_nested:
        return "nested"
    return None if (name := _name(array.dtype)) in _READABLE else f"of dtype {name}"


def put(leaf: Leaf, device: object) -> Array:
    if isinstance(leaf.value, TensorArray) and leaf.layout != "broadcast":
        return _laid_out(leaf, leaf.value.tensor, device)
    buffer, strides = leaf.memory(copy=getattr(device, "type", None) != "cuda")  # An upload copies.
    offset, conjugated = leaf.view.offset, leaf.view.conjugated
    if offset:
        buffer = np.concatenate([np.full(offset, GAP, buffer.dtype), buffer])
    memory = torch.from_numpy(buffer.conj() if conjugated else buffer)
    # Bypass the kernels of `lazy`, which would be a sixth of the cost of a fuzzed draw.
    simulated = device == LAZY
    memory = memory.to("cpu" if simulated else device, getattr(torch, leaf.dtype), copy=simulated)
    array = memory.as_strided(leaf.value.shape, strides, offset)
    array = on_device(array) if simulated else array
    # Detached, so that autograd does not treat it as a view.
    return (array.conj() if conjugated else array).detach()


@unobserved
def _laid_out(leaf: Leaf, values: Array, device: object) -> Array:
    (size, strides), offset = leaf.extent(), leaf.view.offset
    memory = torch.full((offset + size,), GAP, dtype=getattr(torch, leaf.dtype), device=device)
    return memory.as_strided(values.shape, strides, offset).copy_(values).detach()


def fetch_beside(array: Array, other: HostArray) -> HostArray:
    if isinstance(other, TensorArray) and _is_plain(array) and array.shape == other.shape:
        return copy_of(array, other.tensor.device)
    return fetch(array)


def _is_plain(array: Array) -> bool:
    if type(array) not in (torch.Tensor, torch.nn.Parameter) or unsupported_reason(array):
        return False
    return array.is_floating_point() and not _private.is_zero_tensor(array)


def fetch(array: Array) -> HostArray:
    with _private.DisableTorchFunctionSubclass():
        if unreadable := _unreadable(array):
            raise Unsupported(
                f"a tensor that is {unreadable} cannot be compared: convert it before f returns it"
            )
        if array.device == LAZY:
            array = sim.on_host(array)
        shared = array.is_cpu
        array = array.detach().cpu()
        if array.layout != torch.strided:
            array = array.to_dense()
        if array.dtype == torch.bfloat16:
            array = array.float()
        if _private.is_zero_tensor(array):  # Some derivatives are zeros with no memory.
            array = torch.zeros(array.shape, dtype=array.dtype, device="cpu")
        return np.array(array.numpy(force=True), order="C", copy=shared or None)


def peek(array: Array) -> HostArray | None:
    try:
        return fetch(array)
    except RuntimeError:  # unreadable, or batched by `vmap`
        return None
