"""The NumPy backend: the tape on a simulated device that behaves like CuPy, or on the host."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradharness.backends.numpy import array
from gradharness.backends.numpy.library import SIM
from gradharness.backends.protocol import Canary
from gradharness.backends.tape.backend import TapeBackend, TapeTreeAdapter, canary_that_reports
from gradharness.backends.tape.interop import shared_namespaces
from gradharness.backends.tape.libraries import HOST
from gradharness.core.names import Device

TREE_ADAPTER = TapeTreeAdapter((SIM, HOST))


class NumpyBackend(TapeBackend):
    name = "numpy"

    def __init__(self, device: Device) -> None:
        super().__init__(HOST if device == "cpu" else SIM)
        self.device = device

    def operations_run(self) -> int | None:
        return array.arrays_made if self.device == "sim" else None

    @contextmanager
    def hooks(self) -> Iterator[None]:
        with array.watched(), shared_namespaces:
            yield

    def canaries(self) -> Iterator[Canary]:
        yield from super().canaries()
        if self.device == "sim":
            x: Any = array.SimArray(np.zeros(2))
            yield canary_that_reports("NumPy's functions", "host_read", lambda: np.nonzero(x))


def has_gpu() -> bool:
    return False


def create(device: Device) -> NumpyBackend:
    return NumpyBackend(device)
