"""A simulated GPU: plain tensors on torch's otherwise unused `lazy` device, run by CPU kernels."""

import functools
from typing import Any

from gradharness.backends.torch.sim import kernels, register_device
from gradharness.backends.torch.sim.kernels import Kernel
from gradharness.backends.torch.sim.limits import within_limits
from gradharness.backends.torch.sim.memory import DEVICE, HOST
from gradharness.backends.torch.sim.register_device import autocast_queries

__all__ = ["DEVICE", "HOST", "Kernel", "autocast_queries", "install", "within_limits"]


@functools.cache
def install() -> list[Any]:
    """Register the device. This is permanent, since its tensors may outlive any scope."""
    register_device.register()
    return kernels.register()
