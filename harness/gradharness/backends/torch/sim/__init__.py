"""A simulated GPU: plain tensors on torch's otherwise unused `lazy` device, run by CPU kernels."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradharness.backends.torch.sim import autocasting, limits, operators, register_device
from gradharness.backends.torch.sim.kernels import Kernel
from gradharness.backends.torch.sim.memory import DEVICE

__all__ = ["DEVICE", "Kernel", "install", "within_limits"]


@functools.cache
def install() -> list[Any]:
    """Register the device. This is permanent, since its tensors may outlive any scope."""
    register_device.register()
    autocasting.register()
    return operators.register()


@contextmanager
def within_limits() -> Iterator[None]:
    """Raise `Unsupported` if the code inside needs something that the device lacks."""
    try:
        with autocasting.refused_for_cuda:
            yield
    except Exception as error:
        limits.refuse_if_limit(error)
        raise
