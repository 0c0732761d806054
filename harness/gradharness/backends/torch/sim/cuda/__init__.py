"""The simulated device as the device type `cuda`, for a process that has no GPU."""

import torch

from gradharness.backends.torch.sim import memory
from gradharness.backends.torch.sim.cuda import kernels, library, torch_cuda
from gradharness.backends.torch.sim.cuda.library import DEVICE_COUNT, CannotSimulate
from gradharness.backends.torch.sim.cuda.torch_cuda import simulating

__all__ = ["DEVICES", "install", "launches", "simulating"]

DEVICES = [torch.device("cuda", index) for index in range(DEVICE_COUNT)]


def install() -> None:
    """Register the device, or raise `CannotSimulate` with nothing changed."""
    if torch.cuda.is_available():
        raise CannotSimulate("the process has a real GPU")
    if (built := torch.accelerator.current_accelerator()) and built.type != "cuda":
        raise CannotSimulate(f"torch is built for {built.type}, and allows only one accelerator")
    library.library()
    torch_cuda.start_autograd()
    kernels.register()
    memory.simulated_types.add("cuda")
    torch_cuda.register()


def launches() -> int:
    return int(library.library().get_launches())
