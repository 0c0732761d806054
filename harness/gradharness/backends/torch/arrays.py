"""Tensors to and from plain data."""

import numpy as np
import torch

from gradharness.backends.torch import sim
from gradharness.dtypes import HostArray
from gradharness.leaves import Leaf
from gradharness.names import Layout
from gradharness.results import ArrayInfo
from gradharness.trees import Array


def describe(tensor: Array) -> ArrayInfo:
    """Takes anything with a tensor's `shape`, `dtype` and `device`."""
    device = "sim" if tensor.device.type == sim.DEVICE.type else str(tensor.device)
    return ArrayInfo(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), device)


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


def put(leaf: Leaf, device: object) -> Array:
    buffer, strides = leaf.memory()
    memory = torch.from_numpy(buffer).to(device, getattr(torch, leaf.dtype))
    # Detached, so that autograd takes it for a tensor of its own and not for a view.
    return memory.as_strided(leaf.value.shape, strides).detach()


def fetch(tensor: Array) -> HostArray:
    shared = tensor.is_cpu
    tensor = tensor.detach().cpu().to_dense()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if tensor._is_zerotensor():  # Some derivatives are zeros with no memory behind them.
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return np.array(tensor.numpy(force=True), order="C", copy=shared or None)
