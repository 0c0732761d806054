"""A simulated GPU: plain tensors whose operators run CPU kernels on host memory.

Its device type is `cuda` if that can be had, and otherwise `lazy`, which torch does not use.
"""

from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from gradharness.backends.torch.sim import cuda, lazy
from gradharness.backends.torch.sim.cuda.library import CannotSimulate
from gradharness.backends.torch.sim.limits import within_limits
from gradharness.backends.torch.sim.memory import HOST, is_simulated, on_host, simulated_types
from gradharness.core.once import once

__all__ = [
    "HOST",
    "count_launch",
    "devices",
    "install",
    "is_cuda",
    "is_simulated",
    "launches",
    "on_host",
    "simulating",
    "why_not_cuda",
    "within_limits",
]


@once
def why_not_cuda() -> str | None:
    """Register the device, and return the reason if its type had to be `lazy`."""
    try:
        cuda.install()
    except CannotSimulate as reason:
        lazy.install()
        return str(reason)
    return None


def install() -> ModuleType:
    """Register the device. This is permanent, since its tensors may outlive any scope."""
    return lazy if why_not_cuda() else cuda


def is_cuda() -> bool:
    """Return whether the device has been registered, and its type is `cuda`."""
    return "cuda" in simulated_types


def devices() -> list[Any]:
    return list(install().DEVICES)


def simulating() -> AbstractContextManager[None]:
    """Return the context in which torch answers as it does on a machine with a GPU."""
    context: AbstractContextManager[None] = install().simulating
    return context


def launches() -> int:
    """Return how many operations the device has run, in all threads."""
    return lazy.Kernel.launches + (cuda.launches() if is_cuda() else 0)


def count_launch() -> None:
    """Count an operation that works on the device's memory with no operator of torch's."""
    lazy.Kernel.launches += 1
