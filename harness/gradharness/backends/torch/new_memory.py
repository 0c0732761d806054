"""Filling what `empty` and its kin return, whoever calls them: Python, TorchScript or C++."""

from typing import Any

import torch

from gradharness.backends.torch import _private, sim
from gradharness.backends.torch.dispatching import EnteringCustomOps
from gradharness.backends.torch.hooks.origins import current_phase
from gradharness.core.leaves import GAP
from gradharness.core.trees import Array
from gradharness.hooking.allocations import poison, wants_poison

ALLOCATORS = frozenset(
    _private.operator(name)
    for name in [
        *("empty.memory_format", "empty_like", "empty_strided", "empty_permuted"),
        *("new_empty", "new_empty_strided"),
    ]
)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class FillingNewMemory(EnteringCustomOps):
    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if op in ALLOCATORS and _has_memory(result):
            poisoned = wants_poison(current_phase() or "forward")
            if poisoned is not None:
                _fill(torch.view_as_real(result) if result.is_complex() else result, poisoned)
        return result


def _has_memory(tensor: Array) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return bool(plain and not (tensor.is_nested or tensor.is_quantized) and tensor.numel())


def _fill(tensor: Array, poisoned: bool) -> None:
    size, inexact = tensor.element_size(), tensor.is_floating_point()
    if inexact and not poisoned and size > 1:
        tensor.fill_(GAP)
        return
    # On a real GPU an index that is out of range would end all work in the process.
    on_gpu = tensor.is_cuda and not sim.is_simulated(tensor.device)
    harmless = tensor.dtype == torch.bool or (on_gpu and not inexact)
    tensor.view(_INTEGERS[size]).fill_(0 if not poisoned else 1 if harmless else poison(size))
