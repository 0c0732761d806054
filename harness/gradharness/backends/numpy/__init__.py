"""NumPy under the tape: on a simulated device with CuPy's rules, or on the plain host."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradharness.backends.numpy import simulated
from gradharness.backends.taped.backend import Dialect, TapeBackend
from gradharness.names import Device
from gradharness.tape.interop import shared_namespaces
from gradharness.tape.libraries import HOST

DIALECT = Dialect((simulated.SIM, HOST))


class NumpyBackend(TapeBackend):
    name = "numpy"

    def __init__(self, device: Device) -> None:
        super().__init__(HOST if device == "cpu" else simulated.SIM)
        self.device = device

    @contextmanager
    def hooks(self) -> Iterator[None]:
        with simulated.watched(), shared_namespaces():
            yield


def has_gpu() -> bool:
    return False


def create(device: Device) -> NumpyBackend:
    return NumpyBackend(device)
