"""The simulated device as the device type `lazy`, in Python alone."""

from typing import Any

from gradharness.backends.torch.sim.lazy import kernels, questions, register_device
from gradharness.backends.torch.sim.lazy.kernels import Kernel
from gradharness.backends.torch.sim.memory import LAZY
from gradharness.hooking.patching import SharedPatch

__all__ = ["DEVICES", "Kernel", "install", "simulating"]

DEVICES = [LAZY]
simulating = SharedPatch(lambda: [*register_device.AUTOCAST_QUERIES, *questions.patches()])
_libraries: list[Any] = []


def install() -> None:
    register_device.register()
    _libraries.extend(kernels.register())
