"""A simulated GPU: plain tensors on torch's otherwise unused `lazy` device, run by CPU kernels."""

import functools
from typing import Any

from gradharness.backends.torch.sim import operators, surroundings
from gradharness.backends.torch.sim.kernels import Kernel
from gradharness.backends.torch.sim.memory import DEVICE

__all__ = ["DEVICE", "Kernel", "install"]


@functools.cache
def install() -> list[Any]:
    """Bring the device to life. It stays for good, since its tensors may outlive any scope."""
    surroundings.provide()
    return operators.register()
