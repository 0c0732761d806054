"""A simulated GPU: plain tensors on torch's otherwise unused `lazy` device, run by CPU kernels."""

import functools
import sys
import types
from typing import Any

import torch

from gradharness.backends.torch.sim import operators
from gradharness.backends.torch.sim.kernels import Kernel
from gradharness.backends.torch.sim.memory import DEVICE

__all__ = ["DEVICE", "Kernel", "install"]


@functools.cache
def install() -> list[Any]:
    """Bring the device to life. It stays for good, since its tensors may outlive any scope."""
    module = types.ModuleType("torch.lazy")
    vars(module).update(_initialized=False)
    torch.lazy = sys.modules["torch.lazy"] = module
    return operators.register()
