"""The torch backend: torch's own autograd, on a real GPU, a simulated one or the host."""

import torch

from gradharness.backends.torch.backend import TorchBackend
from gradharness.backends.torch.module_copy import TorchDialect
from gradharness.core.names import Device

DIALECT = TorchDialect()


def has_gpu() -> bool:
    return bool(torch.cuda.is_available())


def create(device: Device) -> TorchBackend:
    return TorchBackend(device)
