"""Keeping a large problem's leaves on the GPU for as long as it is checked, if there is room."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from gradharness.backends.torch.tensor_array import copy_of, unobserved
from gradharness.core.dtypes import is_complex
from gradharness.core.leaves import Leaf

T = TypeVar("T")

# In elements. Below these, launching a kernel takes longer than NumPy's whole work.
_LARGE_PROBLEM, _LARGE_LEAF = 2**20, 2**15
_BYTES_PER_ELEMENT = 200  # twice what a check takes, which leaves room for f itself


def with_leaves_on_gpu(
    work: Callable[[Sequence[Leaf]], T], leaves: Sequence[Leaf], device: Any
) -> T:
    """Return `work` of the leaves. If the GPU runs out of memory, redo it with them on the host."""
    if _is_worthwhile(leaves, device):
        failures = _failed_allocations(device)
        try:
            with suppress(torch.OutOfMemoryError):
                result = work([_kept(leaf, device) for leaf in leaves])
                if _failed_allocations(device) == failures:  # Else f may have been blamed for it.
                    return result
        finally:
            _release()
    return work(leaves)


def _is_worthwhile(leaves: Sequence[Leaf], device: Any) -> bool:
    if any(leaf.sharding or is_complex(leaf.dtype) for leaf in leaves):
        return False
    elements = sum(leaf.value.size for leaf in filter(_is_large, leaves))
    return _LARGE_PROBLEM <= elements <= _free_bytes(device) / _BYTES_PER_ELEMENT


def _is_large(leaf: Leaf) -> bool:
    return leaf.value.dtype.kind == "f" and leaf.value.ndim > 0 and leaf.value.size >= _LARGE_LEAF


@unobserved
def _kept(leaf: Leaf, device: Any) -> Leaf:
    if not _is_large(leaf):
        return leaf
    values = torch.from_numpy(np.require(leaf.value, requirements=["C", "W"]))
    return replace(leaf, value=copy_of(values, device))


def _free_bytes(device: Any) -> int:
    if torch.cuda.get_allocator_backend() != "native":  # No other counts its failures.
        return 0
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def _failed_allocations(device: Any) -> int:
    return int(torch.cuda.memory_stats(device)["num_ooms"])


def _release() -> None:
    gc.collect()  # A trial's runs refer to each other, and hold the memory until then.
    with suppress(RuntimeError):  # A device-side assert in f has broken the context.
        torch.cuda.empty_cache()
